// What a transformer does between its products: norms, rotary positions, and growing its cache.

namespace {

// Layer norm along the last dimension, or RMS norm if it is not `centered`.
Tensor normalize(const Tensor& given, const std::optional<Tensor>& weight,
                 const std::optional<Tensor>& bias, double eps, bool centered) {
  const Tensor x = given.contiguous();
  const Int width = x.size(-1);
  Tensor result = new_result(x.sizes(), x.scalar_type());
  const Reader from(x);
  const Writer to(result);
  const float *factors = floats_of(weight), *shifts = floats_of(bias);
  at::parallel_for(0, x.numel() / width, ceil_div(GRAIN, width), [&](Int begin, Int end) {
    float* buffer = scratch<0>(width);
    for (Int at = begin * width; at < end * width; at += width) {
      const float* row = from.read(at, width, buffer);
      Vec sum(0.f), squares(0.f);
      if (centered)
        by_vectors(width, [&](Int c, Int left) __attribute__((always_inline)) {
          sum += load(row + c, left);
        });
      const Vec mean(total(sum) / width);
      by_vectors(width, [&](Int c, Int left) __attribute__((always_inline)) {
        Vec distance = load(row + c, left) - mean;
        if (left < LANES) distance = Vec::set(Vec(0.f), distance, left);
        squares = at::vec::fmadd(distance, distance, squares);
      });
      const Vec inverse(1 / std::sqrt(total(squares) / width + float(eps)));
      float* out = to.place(at, buffer);
      by_vectors(width, [&](Int c, Int left) __attribute__((always_inline)) {
        Vec value = (load(row + c, left) - mean) * inverse;
        if (factors) value *= load(factors + c, left);
        if (shifts) value += load(shifts + c, left);
        store(value, out + c, left);
      });
      to.write(out, at, width);
    }
  });
  return result;
}

// Where each row of a [batch, head, position, feature] tensor starts, with sizes of 1 broadcast.
struct RowOffsets {
  explicit RowOffsets(const Tensor& tensor) {
    for (int dim = 0; dim < 3; ++dim) strides[dim] = tensor.size(dim) == 1 ? 0 : tensor.stride(dim);
  }
  Int operator()(Int n, Int head, Int position) const {
    return n * strides[0] + head * strides[1] + position * strides[2];
  }
  Int strides[3];
};

// x * cos + cat(-second half of x, first half of x) * sin
Tensor rotate(const Tensor& given, const Tensor& cosines, const Tensor& sines) {
  const Tensor x = with_dense_rows(given), cos = with_dense_rows(cosines), sin = with_dense_rows(sines);
  const Int heads = x.size(1), length = x.size(2), width = x.size(3), half = width / 2;
  Tensor result = new_result(x.sizes(), x.scalar_type());
  const Reader x_rows(x), cos_rows(cos), sin_rows(sin);
  const RowOffsets in_x(x), in_cos(cos), in_sin(sin);
  const Writer to(result);
  at::parallel_for(0, x.numel() / width, ceil_div(GRAIN, width), [&](Int begin, Int end) {
    float* buffers = scratch<0>(4 * width);
    for (Int row = begin; row < end; ++row) {
      const Int n = row / length / heads, head = row / length % heads, position = row % length;
      const float* values = x_rows.read(in_x(n, head, position), width, buffers);
      const float* c = cos_rows.read(in_cos(n, head, position), width, buffers + width);
      const float* s = sin_rows.read(in_sin(n, head, position), width, buffers + 2 * width);
      float* out = to.place(row * width, buffers + 3 * width);
      by_vectors(half, [&](Int low, Int left) __attribute__((always_inline)) {
        const Int high = low + half;
        const Vec first = load(values + low, left), second = load(values + high, left);
        store(first * load(c + low, left) - second * load(s + low, left), out + low, left);
        store(second * load(c + high, left) + first * load(s + high, left), out + high, left);
      });
      to.write(out, row * width, width);
    }
  });
  return result;
}

// The memory of a [batch, head, position, feature] tensor, with room for more positions. Tensors
// are views of its first positions, and only the longest of them may grow in place.
struct Growing {
  static void free(void* self) { delete static_cast<Growing*>(self); }
  ~Growing() { std::free(data); }

  void* data;
  Int batch, heads, capacity, width;
  at::ScalarType dtype;
  std::atomic<Int> used;
};

bool claim_positions(const Tensor& past, Int length) {
  auto* memory = past.storage().data_ptr().cast_context<Growing>(Growing::free);
  if (!memory || length > memory->capacity || past.scalar_type() != memory->dtype) return false;
  Int used = past.size(2);
  const Int plane = memory->capacity * memory->width;
  return past.storage_offset() == 0 &&
         past.sizes() == at::IntArrayRef{memory->batch, memory->heads, used, memory->width} &&
         past.strides() == at::IntArrayRef{memory->heads * plane, plane, memory->width, 1} &&
         memory->used.compare_exchange_strong(used, length);
}

c10::Storage new_growing(const Tensor& like, Int length, Int capacity) {
  const Int batch = like.size(0), heads = like.size(1), width = like.size(3);
  const size_t bytes = batch * heads * capacity * width * like.element_size();
  void* data = std::calloc(std::max<size_t>(bytes, 1), 1);
  TORCH_CHECK_WITH(OutOfMemoryError, data, "there is no memory for ", bytes, " more bytes");
  auto* memory = new Growing{data, batch, heads, capacity, width, like.scalar_type(), length};
  return {c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(data, memory, Growing::free, c10::kCPU)};
}

void copy_positions(const Tensor& given, const Tensor& result, Int first) {
  const Tensor from = with_dense_rows(given);
  const Int size = from.element_size(), row = from.size(3) * size, length = from.size(2);
  const Int together = from.stride(2) == from.size(3) ? length : 1;
  const RowOffsets source(from), target(result);
  char* to = static_cast<char*>(result.mutable_data_ptr());
  for (Int n = 0; n < from.size(0); ++n)
    for (Int head = 0; head < from.size(1); ++head)
      for (Int at = 0; at < length; at += together)
        std::memcpy(to + target(n, head, first + at) * size,
                    bytes_of(from) + source(n, head, at) * size, together * row);
}

// cat([past, fresh], 2), which copies `past` only once in a while. It never changes past's values.
Tensor append(const std::optional<Tensor>& past, const Tensor& fresh) {
  const Int before = past ? past->size(2) : 0, length = before + fresh.size(2);
  const Int batch = fresh.size(0), heads = fresh.size(1), width = fresh.size(3);
  TORCH_CHECK(!past || past->sizes() == at::IntArrayRef({batch, heads, before, width}),
              "the cache has another shape");
  const bool in_place = past && claim_positions(*past, length);
  const Int capacity = in_place ? past->stride(1) / width : length + 32 + length / 4;
  c10::Storage storage = in_place ? past->storage() : new_growing(fresh, length, capacity);
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), fresh.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(
      at::IntArrayRef{batch, heads, length, width},
      at::IntArrayRef{heads * capacity * width, capacity * width, width, 1});
  if (past && !in_place) copy_positions(*past, result, 0);
  copy_positions(fresh, result, before);
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(prunus, CPU, library) {
  library.impl("normalize", normalize);
  library.impl("rotate", rotate);
  library.impl("append", append);
}
