// Linear layers whose weights are float32, float16 or bfloat16. The sums are float32.

namespace {

struct Float32 : Unscaled<Float32, 1> {
  static constexpr Int BYTES = PANEL * 4;
  static INLINE Vec get(const char* unit, int v, int) {
    return Vec::loadu(unit + v * sizeof(Register));
  }
};

struct Float16 : Unscaled<Float16, 1> {
  static constexpr Int BYTES = PANEL * 2;
  static INLINE Vec get(const char* unit, int v, int) {
#ifdef CPU_CAPABILITY_AVX512
    return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(unit) + v));
#else
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(unit) + v));
#endif
  }
};

// A bfloat16 is the upper half of a float32, so any processor unpacks it in one instruction.
struct BFloat16 : Unscaled<BFloat16, 2> {
  static constexpr Int BYTES = PANEL * 4;
  static INLINE Vec get(const char* unit, int v, int k) {
    const Bits pairs = load_bits(unit + v * sizeof(Register));
    return Vec((Register)(k == 0 ? pairs << 16 : pairs & int32_t(0xffff0000)));
  }
};

template <class Unit>
void interleave_all(const Tensor& weight, Tensor& packed) {
  const Int units = weight.size(1) * weight.element_size() / sizeof(Unit);
  const auto* from = static_cast<const Unit*>(weight.const_data_ptr());
  auto* to = static_cast<Unit*>(packed.mutable_data_ptr());
  each(packed.size(0), [&](Int panel) {
    interleave_panel(from, weight.size(0), units, panel, to + panel * units * PANEL);
  });
}

// Gives [panel, depth * PANEL], in the weight's dtype.
Tensor pack_linear(const Tensor& given) {
  check_floating(given);
  const auto dtype = given.scalar_type();
  const Int multiple = dtype == at::kBFloat16 ? TILE_BYTES / 2 : 1;
  const Tensor weight = with_columns(given, ceil_div(given.size(1), multiple) * multiple);
  Tensor packed = new_weight({ceil_div(weight.size(0), PANEL), weight.size(1) * PANEL}, dtype);
  if (dtype == at::kHalf)
    interleave_all<uint16_t>(weight, packed);
  else
    interleave_all<uint32_t>(weight, packed);
  return packed;
}

#if HAS_TILES
void multiply_bfloat16_in_tiles(const Product& product, const Tensor& x) {
  const Int bytes = product.depth * 2, room = ceil_div(product.rows, 16) * 16 * bytes;
  char* rows = reinterpret_cast<char*>(scratch<2>(room / sizeof(float)));
  std::memcpy(rows, x.const_data_ptr(), product.rows * bytes);
  multiply_all_in_tiles<false>(product, rows, bytes, [&](float* sums, Int row, Int count, Int index) {
    product.out.finish(sums, PANEL, row, count, index * PANEL, product.width(index));
  });
}
#endif

Tensor linear(const Tensor& given, const Tensor& packed, const std::optional<Tensor>& bias,
              const std::optional<Tensor>& residual, int64_t activation, int64_t features) {
  const auto dtype = given.scalar_type();
  TORCH_CHECK(dtype == packed.scalar_type(), "the weight has another dtype than the input");
  const LinearCall call(given, bias, residual, activation, features);
  const Int depth = packed.size(1) / PANEL, panel_bytes = packed.size(1) * packed.element_size();
  if (call.rows == 0) return narrowed(call.result, dtype);
  const Tensor x = rows_of(given, depth);
  Product product = {nullptr, call.rows, depth, bytes_of(packed), panel_bytes, call.out};
#if HAS_TILES
  if (dtype == at::kBFloat16 && call.rows > 2 && has_tiles()) {
    multiply_bfloat16_in_tiles(product, x);
    return narrowed(call.result, dtype);
  }
#endif
#if HAS_BFLOAT16_DOTS
  if (dtype == at::kBFloat16) {
    const ByteRows rows = {bytes_of(x), {{0, depth * 2}}, depth * 2};
    multiply_dots<false>(product, rows, [&](float* sums, Int row, Int count, Int index) {
      product.out.finish(sums, PANEL, row, count, index * PANEL, product.width(index));
    });
    return narrowed(call.result, dtype);
  }
#endif
  const Tensor wide = widened(x);
  product.x = wide.const_data_ptr<float>();
  if (dtype == at::kBFloat16) {
    multiply<BFloat16>(product);
  } else if (dtype == at::kHalf) {
    multiply<Float16>(product);
  } else if (call.rows <= 4) {
    multiply<Float32>(product);
  } else {
    const Image in = {product.x, 1, 1, call.rows, depth};
    direct({in, packed.const_data_ptr<float>(), {1, 1, 1, 1, 0, 0, 1, 1}, 1, call.rows, call.out});
  }
  return narrowed(call.result, dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(prunus, CPU, library) {
  library.impl("pack_linear", pack_linear);
  library.impl("linear", linear);
}
