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
struct Scaled : Units {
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

// Adds, in each lane, the products of two pairs of 16-bit numbers.
INLINE void add_pairs(Bits& sum, Bits left, Bits right) {
#ifdef CPU_CAPABILITY_AVX512
  sum += (Bits)_mm512_madd_epi16((__m512i)left, (__m512i)right);
#else
  sum += (Bits)_mm256_madd_epi16((__m256i)left, (__m256i)right);
#endif
  asm volatile("" : "+v"(sum));  // or GCC makes all the products first, and spills them
}

// A block has four units of eight numbers for each output, and then their scales in bfloat16.
// Each number is stored plus 8. Neighbours lie 16 bits apart, so that one mask gives a pair.
struct Int4 {
  static constexpr Int STEP = 8, UNIT = PANEL * 4, BLOCK = 32, BYTES = 4 * UNIT + PANEL * 2;

  // What `multiply` takes in the place of a block of floats: them in 16 bits, good to 2e-5 of the
  // largest. That takes under half the instructions, so a few rows keep up with memory.
  struct Inputs {
    int16_t numbers[BLOCK];
    float scale;
    int32_t start;  // takes the weights' 8 out again
  };

  static constexpr int place(int k) { return k % 2 * 16 + k / 2 * 4; }

  static void round_block(const float* from, Inputs& to) {
    using Half = int16_t __attribute__((vector_size(sizeof(Bits) / 2)));
    Vec top(1e-33f), zeros(0.f);
    UNROLL for (Int at = 0; at < BLOCK; at += LANES) {
      top = at::vec::clamp_min(Vec::loadu(from + at).abs(), top);
      zeros += Vec::loadu(from + at) * Vec(0.f);  // NaN, unless all are finite
    }
    const float scale = highest(top) / 32767;
    Vec sums(0.f);
    UNROLL for (Int at = 0; at < BLOCK; at += LANES) {
      const Register whole = (Vec::loadu(from + at) * Vec(1 / scale)).round();
      const Half numbers = __builtin_convertvector(__builtin_convertvector(whole, Bits), Half);
      std::memcpy(to.numbers + at, &numbers, sizeof numbers);
      sums += Vec(whole);
    }
    to.scale = scale + total(zeros);
    to.start = std::isnan(to.scale) ? 0 : -8 * int32_t(total(sums));
  }

  static INLINE Vec get(const char* unit, int v, int k) {
    const Bits numbers = load_bits(unit + v * sizeof(Register));
#ifdef CPU_CAPABILITY_AVX512
    const Register table = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    return _mm512_permutexvar_ps((__m512i)(numbers >> place(k)), table);
#else
    return to_float((numbers ^ int32_t(0x88888888)) << (28 - place(k)) >> 28);
#endif
  }

  static INLINE Vec scale(const char* block, int v) {
    const Bits pairs = load_bits(block + 4 * UNIT + v / 2 * sizeof(Register));
    return Vec((Register)(v % 2 ? pairs & int32_t(0xffff0000) : pairs << 16));
  }

  template <int Rows>
  static INLINE void multiply(const Product& product, const char* panel, Register (&sum)[Rows][VECS]) {
    const Int blocks = product.depth / BLOCK;
    stream<BYTES>(panel, blocks, [&](Int index) __attribute__((always_inline)) {
      const char* block = panel + index * BYTES;
      const Inputs* x = reinterpret_cast<const Inputs*>(product.x) + index;
      Bits part[Rows][VECS];
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int v = 0; v < VECS; ++v) part[r][v] = Bits{} + x[r * blocks].start;
      UNROLL for (int k = 0; k < BLOCK; k += 2) {
        Bits weights[VECS];
        UNROLL for (int v = 0; v < VECS; ++v)
          weights[v] = load_bits(block + k / STEP * UNIT + v * sizeof(Bits)) >> place(k % STEP) & 0x000f000f;
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Bits pair = Bits{} + *reinterpret_cast<const int32_t*>(x[r * blocks].numbers + k);
          UNROLL for (int v = 0; v < VECS; ++v) add_pairs(part[r][v], weights[v], pair);
        }
      }
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int v = 0; v < VECS; ++v)
          sum[r][v] = at::vec::fmadd(to_float(part[r][v]) * Vec(x[r * blocks].scale), scale(block, v), Vec(sum[r][v]));
    });
  }

  static const float* prepared(const Product& product) {
    const Int blocks = product.rows * product.depth / BLOCK;
    float* room = scratch<2>(blocks * sizeof(Inputs) / sizeof(float));
    for (Int index = 0; index < blocks; ++index)
      round_block(product.x + index * BLOCK, reinterpret_cast<Inputs*>(room)[index]);
    return room;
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
    units[k / 8 * PANEL + output] |= uint32_t(numbers[k] + 8) << Int4::place(k % 8);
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
