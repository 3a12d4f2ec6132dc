// Weights of 8 or 4 bits: how they are packed, and unpacked in registers for float activations.
// A panel ends with a Trailer.

#include <numeric>

namespace {

struct Trailer {
  float scales[PANEL];
  int32_t sums[PANEL];
};

const Trailer& trailer_of(const Product& product, const char* panel) {
  return *reinterpret_cast<const Trailer*>(panel + product.panel_bytes - sizeof(Trailer));
}

INLINE Vec to_float(Bits integers) { return Vec(__builtin_convertvector(integers, Register)); }

// Applies each output's scale to what `Units` gives.
template <class Units>
struct Scaled {
  template <int Rows>
  static INLINE void multiply(const Product& product, const char* panel, Register (&sum)[Rows][VECS]) {
    Units::multiply(product, panel, sum);
    const float* scales = trailer_of(product, panel).scales;
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < VECS; ++v) sum[r][v] = Vec(sum[r][v]) * Vec::loadu(scales + v * LANES);
  }

  static void convert(const Product& product, const char* panel, float* to) {
    Units::convert(product, panel, to);
    const float* scales = trailer_of(product, panel).scales;
    for (Int at = 0; at < product.depth * PANEL; at += PANEL)
      UNROLL for (Int c = 0; c < PANEL; c += LANES)
        (Vec::loadu(to + at + c) * Vec::loadu(scales + c)).store(to + at + c);
  }
};

struct Int8 : Unscaled<Int8> {
  static constexpr Int STEP = 4, BYTES = PANEL * 4;
  static INLINE Vec get(const char* unit, int v, int k) {
    return to_float(load_bits(unit + v * sizeof(Register)) << (24 - 8 * k) >> 24);
  }
};

// A block has four units of eight numbers for each output, and then their scales in bfloat16.
struct Int4 {
  static constexpr Int STEP = 8, UNIT = PANEL * 4, BLOCK = 32, BYTES = 4 * UNIT + PANEL * 2;

  static INLINE Vec get(const char* unit, int v, int k) {
    const Bits numbers = load_bits(unit + v * sizeof(Register));
#ifdef CPU_CAPABILITY_AVX512
    const Register table = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    return _mm512_permutexvar_ps((__m512i)(numbers >> 4 * k), table);
#else
    return to_float(numbers << (28 - 4 * k) >> 28);
#endif
  }

  static INLINE Vec scale(const char* block, int v) {
    const Bits pairs = load_bits(block + 4 * UNIT + v / 2 * sizeof(Register));
    return Vec((Register)(v % 2 ? pairs & int32_t(0xffff0000) : pairs << 16));
  }

  template <int Rows>
  static INLINE void multiply(const Product& product, const char* panel, Register (&sum)[Rows][VECS]) {
    const Int depth = product.depth;
    stream<BYTES>(panel, depth / BLOCK, [&](Int index) __attribute__((always_inline)) {
      const char* block = panel + index * BYTES;
      const float* x = product.x + index * BLOCK;
      Register part[Rows][VECS] = {};
      for (int unit = 0; unit < 4; ++unit)
        multiply_unit(Int4(), block + unit * UNIT, x + unit * STEP, depth, part);
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int v = 0; v < VECS; ++v)
          sum[r][v] = at::vec::fmadd(Vec(part[r][v]), scale(block, v), Vec(sum[r][v]));
    });
  }

  static void convert(const Product& product, const char* panel, float* to) {
    for (Int at = 0; at < product.depth; at += STEP) {
      const char* block = panel + at / BLOCK * BYTES;
      UNROLL for (int k = 0; k < STEP; ++k)
        UNROLL for (int v = 0; v < VECS; ++v)
          (get(block + at % BLOCK / STEP * UNIT, v, k) * scale(block, v))
              .store(to + (at + k) * PANEL + v * LANES);
    }
  }
};

Int depth_of(Int columns, Int bits) {
  const Int multiple = bits == 8 ? TILE_BYTES : Int4::BLOCK;
  return ceil_div(columns, multiple) * multiple;
}

void pack_block(const int8_t* numbers, float scale, Int output, char* block) {
  auto* units = reinterpret_cast<uint32_t*>(block);
  for (Int k = 0; k < Int4::BLOCK; ++k)
    units[k / 8 * PANEL + output] |= uint32_t(numbers[k] & 15) << k % 8 * 4;
  const Int v = output / LANES;
  auto* scales = reinterpret_cast<at::BFloat16*>(block + 4 * Int4::UNIT);
  scales[(v / 2 * LANES + output % LANES) * 2 + v % 2] = scale;
}

// Takes int8 [output, column], float32 scales [output, group] and a float32 factor for each output.
// A `group` of 0 means 8 bits. Gives bytes, [panel, a panel's bytes].
Tensor pack_quantized(const Tensor& given, const Tensor& by_group, const Tensor& by_output,
                      int64_t group) {
  const Int outputs = given.size(0), depth = depth_of(given.size(1), group ? 4 : 8);
  const Tensor integers = with_columns(given, depth);
  const Tensor scales = by_group.contiguous(), factors = by_output.contiguous();
  const Int bytes = (group ? depth / Int4::BLOCK * Int4::BYTES : depth * PANEL) + sizeof(Trailer);
  Tensor packed = new_weight({ceil_div(outputs, PANEL), bytes}, at::kByte);
  const int8_t* numbers = integers.const_data_ptr<int8_t>();
  char* all = static_cast<char*>(packed.mutable_data_ptr());
  each(packed.size(0), [&](Int index) {
    char* panel = all + index * bytes;
    std::memset(panel, 0, bytes);
    auto& trailer = *reinterpret_cast<Trailer*>(panel + bytes - sizeof(Trailer));
    if (!group)
      interleave_panel(reinterpret_cast<const uint32_t*>(numbers), outputs, depth / 4, index,
                       reinterpret_cast<uint32_t*>(panel));
    for (Int c = 0, output = index * PANEL; c < PANEL && output < outputs; ++c, ++output) {
      const int8_t* row = numbers + output * depth;
      const float* own = scales.const_data_ptr<float>() + output * scales.size(1);
      trailer.scales[c] = factors.const_data_ptr<float>()[output] * (group ? 1 : own[0]);
      trailer.sums[c] = std::accumulate(row, row + depth, 0);
      for (Int at = 0; group && at < depth; at += Int4::BLOCK)
        pack_block(row + at, own[at / group], c, panel + at / Int4::BLOCK * Int4::BYTES);
    }
  });
  return packed;
}

}  // namespace
