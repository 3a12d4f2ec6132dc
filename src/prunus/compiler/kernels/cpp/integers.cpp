// Products of 8-bit weights and 8-bit activations. Activations are moved up by 128, as the
// instructions want them unsigned, and the sums in a panel's trailer take that out again.

namespace {

// Rounds values to bytes, a panel's width at a time, and notices NaN.
class Rounder {
 public:
  Rounder(float scale, int32_t zero) : inverse(Vec(1 / scale)), zero(zero) {}

  INLINE void write(const Register (&values)[VECS], char* to, Int count) {
    Register scaled[VECS];
    UNROLL for (int v = 0; v < VECS; ++v)  // beyond int32, the conversion would change the sign
      scaled[v] = at::vec::clamp_max(Vec(values[v] * inverse), Vec(1024.f));
#ifdef CPU_CAPABILITY_AVX512
    const auto pair = [&](int v) __attribute__((always_inline)) {
      unordered |= _mm512_cmp_ps_mask(scaled[v], scaled[v + 1], _CMP_UNORD_Q);
      const __m512i halves = _mm512_packs_epi32(_mm512_cvtps_epi32(scaled[v]), _mm512_cvtps_epi32(scaled[v + 1]));
      return _mm512_adds_epi16(halves, _mm512_set1_epi16(zero));
    };
    const Bits order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    const __m512i bytes = _mm512_permutexvar_epi32((__m512i)order, _mm512_packus_epi16(pair(0), pair(2)));
    if (count >= PANEL)
      _mm512_storeu_si512(to, bytes);
    else
      _mm512_mask_storeu_epi8(to, (1ull << count) - 1, bytes);
#else
    unordered |= _mm256_movemask_ps(_mm256_cmp_ps(scaled[0], scaled[1], _CMP_UNORD_Q));
    __m256i halves = _mm256_packs_epi32(_mm256_cvtps_epi32(scaled[0]), _mm256_cvtps_epi32(scaled[1]));
    halves = _mm256_permute4x64_epi64(_mm256_adds_epi16(halves, _mm256_set1_epi16(zero)), 0b11011000);
    const __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    if (count >= PANEL)
      std::memcpy(to, &bytes, PANEL);
    else
      std::memcpy(to, &bytes, count);
#endif
  }

  INLINE void write(const float* from, Int count, char* to) {
    const auto step = [&](Int at, Int left) __attribute__((always_inline)) {
      Register values[VECS];
      UNROLL for (int v = 0; v < VECS; ++v)
        values[v] = v * LANES < left ? load(from + at + v * LANES, left - v * LANES) : Vec(0.f);
      write(values, to + at, left);
    };
    Int at = 0;
    for (; at + PANEL <= count; at += PANEL) step(at, PANEL);
    if (at < count) step(at, count - at);
  }

  // Bytes cannot hold NaN, so the scale that goes with them does.
  INLINE void pass_on_nan(float& scale) {
    if (std::exchange(unordered, 0)) scale = NAN;
  }

 private:
  Register inverse;
  int16_t zero;
  uint16_t unordered = 0;
};

// As round_activation in base/quantized.py does with no stored scale. Returns the row's scale.
float round_row(const float* from, Int count, char* to, float least_scale = std::numeric_limits<float>::epsilon()) {
  Vec top(0.f);
  by_vectors(count, [&](Int at, Int left) __attribute__((always_inline)) {
    top = at::vec::clamp_min(load(from + at, left).abs(), top);
  });
  const float peak = highest(top);
  float scale = std::max(peak / 127.5f, least_scale);
  Rounder rounder(scale, 128);
  rounder.write(from, count, to);
  rounder.pass_on_nan(scale);
  return scale;
}

// Rounds a row, and then what that left of it. Returns both scales.
std::pair<float, float> round_row_twice(const float* from, Int count, char* coarse, char* fine) {
  constexpr float LEAST = std::numeric_limits<float>::min();
  const float scale = round_row(from, count, coarse, LEAST);
  float* rest = scratch<0>(count);
  _Pragma("omp simd")
  for (Int at = 0; at < count; ++at) rest[at] = from[at] - scale * (uint8_t(coarse[at]) - 128);
  return {scale, round_row(rest, count, fine, LEAST)};
}

// A static rounding: a value is scale * (byte - zero).
struct Grid {
  float scale = 1;
  int32_t zero = 128;
};

struct IntegerProduct : Product {
  ByteRows input;
  const float* scales;  // of the input
  Int rows_with_one_scale;
  int32_t zero;
  // The result may also, or only, be wanted as the next layer's input, with as many scales.
  char* next_bytes = nullptr;
  float* next_scales = nullptr;
  Grid next_grid;
};

// Turns rows of integer sums into the layer's results.
template <Activation Kind>
void finish_integers(const IntegerProduct& product, const float* sums, Int first, Int count, Int index) {
  const Trailer& trailer = trailer_of(product, product.panel(index));
  const auto [to, bias, residual, channels, _] = product.out;
  char* const next_bytes = product.next_bytes;
  const Int shared = product.rows_with_one_scale;
  const auto finish = [&](Int width) __attribute__((always_inline)) {
    Bits offsets[VECS];
    Register factors[VECS], shifts[VECS];
    UNROLL for (int v = 0, c = 0; v < VECS; ++v, c += LANES) {
      offsets[v] = load_bits(reinterpret_cast<const char*>(trailer.sums + c)) * product.zero;
      factors[v] = Vec::loadu(trailer.scales + c);
      shifts[v] = bias && c < width ? load(bias + index * PANEL + c, width - c) : Vec(0.f);
    }
    Rounder rounder(product.next_grid.scale, product.next_grid.zero);
    Int owner = first / shared, left = shared - first % shared, at = first * channels + index * PANEL;
    for (Int row = 0; row < count; ++row, sums += PANEL, at += channels) {
      const Vec scale(product.scales[owner]);
      Register values[VECS];
      UNROLL for (int v = 0, c = 0; v < VECS; ++v, c += LANES) {
        values[v] = Register{};
        if (c >= width) continue;
        const Vec sum = to_float(load_bits(reinterpret_cast<const char*>(sums + c)) - offsets[v]);
        Vec value = at::vec::fmadd(sum * scale, Vec(factors[v]), Vec(shifts[v]));
        if (residual) value += load(residual + at + c, width - c);
        values[v] = activate<Kind>(value);
        if (to) store(values[v], to + at + c, width - c);
      }
      if (next_bytes) rounder.write(values, next_bytes + at, width);
      if (next_bytes && (left == 1 || row == count - 1)) rounder.pass_on_nan(product.next_scales[owner]);
      if (--left == 0) ++owner, left = shared;
    }
  };
  product.width(index) == PANEL ? finish(PANEL) : finish(product.width(index));
}

// Bytes of this shape. Products may read up to a tile of rows beyond the last.
Tensor new_bytes(at::IntArrayRef shape) {
  Tensor bytes = new_result({c10::multiply_integers(shape) + 16 * shape.back()}, at::kByte);
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return bytes;
}

char* writable_bytes(const Tensor& tensor) { return static_cast<char*>(tensor.mutable_data_ptr()); }

#if HAS_TILES
// Tile registers load only rows that are evenly spaced, and of one run each.
Tensor gathered(const ByteRows& x, Int rows, Int depth) {
  constexpr Int BLOCK = 64;
  Tensor matrix = new_bytes({rows, depth});
  char* all = writable_bytes(matrix);
  each(ceil_div(rows, BLOCK), [&](Int block) {
    const char* starts[BLOCK];
    const Int count = std::min(BLOCK, rows - block * BLOCK);
    x.locate(block * BLOCK, count, starts);
    for (Int row = 0; row < count; ++row) {
      char* to = all + (block * BLOCK + row) * depth;
      for (const Run& run : x.runs) to = std::copy_n(starts[row] + run.offset, run.length, to);
    }
  });
  return matrix;
}
#endif

void multiply_integers(const IntegerProduct& product) {
  static constexpr std::array by_activation = {
      finish_integers<NONE>, finish_integers<RELU>, finish_integers<RELU6>,
      finish_integers<HARDSWISH>, finish_integers<SILU>, finish_integers<GELU>,
      finish_integers<GELU_TANH>, finish_integers<HARDSIGMOID>, finish_integers<SIGMOID>};
  const auto finish = [&](const float* sums, Int first, Int count, Int index) {
    by_activation[product.out.activation](product, sums, first, count, index);
  };
  const ByteRows& x = product.input;
#if HAS_TILES
  if (product.rows > 4 && has_tiles()) {
    const bool is_matrix = x.step_y == 0 && x.step_x == product.depth;
    const Tensor copy = is_matrix ? Tensor() : gathered(x, product.rows, product.depth);
    return multiply_all_in_tiles<true>(product, is_matrix ? x.data : bytes_of(copy), product.depth, finish);
  }
#endif
  multiply_dots<true>(product, x, finish);
}

}  // namespace
