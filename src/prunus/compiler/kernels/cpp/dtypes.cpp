// Kernels compute in float32. These read and write tensors of half precision a row at a time.

namespace {

void check_floating(const Tensor& tensor) {
  const auto dtype = tensor.scalar_type();
  TORCH_CHECK(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf,
              "prunus has no kernel for ", dtype);
}

Tensor with_dense_rows(const Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
}

class Reader {
 public:
  explicit Reader(const Tensor& tensor) : data(tensor.const_data_ptr()), dtype(tensor.scalar_type()) {
    check_floating(tensor);
  }

  // The `count` values from `offset` on: where they lie, or else converted into `buffer`.
  INLINE const float* read(Int offset, Int count, float* buffer) const {
    if (dtype == at::kFloat) return static_cast<const float*>(data) + offset;
    if (dtype == at::kBFloat16)
      at::vec::convert(static_cast<const at::BFloat16*>(data) + offset, buffer, count);
    else
      at::vec::convert(static_cast<const at::Half*>(data) + offset, buffer, count);
    return buffer;
  }

  INLINE void prefetch(Int offset, Int count) const {
    const Int size = dtype == at::kFloat ? 4 : 2;
    for (Int at = offset * size; at < (offset + count) * size; at += LINE)
      __builtin_prefetch(static_cast<const char*>(data) + at);
  }

 private:
  const void* data;
  at::ScalarType dtype;
};

class Writer {
 public:
  explicit Writer(const Tensor& tensor)
      : data(tensor.mutable_data_ptr()), dtype(tensor.scalar_type()) {}

  // Where to compute the values from `offset` on, before they are given to `write`.
  INLINE float* place(Int offset, float* buffer) const {
    return dtype == at::kFloat ? static_cast<float*>(data) + offset : buffer;
  }

  INLINE void write(const float* values, Int offset, Int count) const {
    if (dtype == at::kBFloat16)
      at::vec::convert(values, static_cast<at::BFloat16*>(data) + offset, count);
    else if (dtype == at::kHalf)
      at::vec::convert(values, static_cast<at::Half*>(data) + offset, count);
  }

 private:
  void* data;
  at::ScalarType dtype;
};

constexpr Int GRAIN = 32768;  // fewer values than this are not worth waking another thread for

// The tensor as contiguous float32.
Tensor widened(const Tensor& given) {
  const Tensor tensor = given.contiguous();
  if (tensor.scalar_type() == at::kFloat) return tensor;
  Tensor result = new_result(tensor.sizes());
  const Reader from(tensor);
  float* to = result.mutable_data_ptr<float>();
  at::parallel_for(0, tensor.numel(), GRAIN,
                   [&](Int begin, Int end) { from.read(begin, end - begin, to + begin); });
  return result;
}

// A contiguous float32 tensor in the given dtype.
Tensor narrowed(const Tensor& tensor, at::ScalarType dtype) {
  if (dtype == at::kFloat) return tensor;
  Tensor result = new_result(tensor.sizes(), dtype);
  const Writer to(result);
  const float* from = tensor.const_data_ptr<float>();
  at::parallel_for(0, tensor.numel(), GRAIN,
                   [&](Int begin, Int end) { to.write(from + begin, begin, end - begin); });
  return result;
}

const float* floats_of(const std::optional<Tensor>& tensor) {
  return tensor ? tensor->const_data_ptr<float>() : nullptr;
}

INLINE float highest(Vec vector) {
#ifdef CPU_CAPABILITY_AVX512
  return _mm512_reduce_max_ps(vector);
#else
  __m128 top = _mm_max_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps(vector, 1));
  top = _mm_max_ps(top, _mm_movehl_ps(top, top));
  return _mm_cvtss_f32(_mm_max_ss(top, _mm_movehdup_ps(top)));
#endif
}

INLINE float total(Vec vector) {
#ifdef CPU_CAPABILITY_AVX512
  return _mm512_reduce_add_ps(vector);
#else
  __m128 sum = _mm_add_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps(vector, 1));
  sum = _mm_add_ps(sum, _mm_movehl_ps(sum, sum));
  return _mm_cvtss_f32(_mm_add_ss(sum, _mm_movehdup_ps(sum)));
#endif
}

}  // namespace
