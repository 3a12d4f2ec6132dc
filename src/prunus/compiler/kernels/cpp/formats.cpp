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

// Adds, in each lane, the products of two pairs of 16-bit numbers.
INLINE void add_pairs(Bits& sum, Bits left, Bits right) {
#if defined(CPU_CAPABILITY_AVX512) && HAS_VNNI
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#elif defined(CPU_CAPABILITY_AVX512)
  sum += (Bits)_mm512_madd_epi16((__m512i)left, (__m512i)right);
#else
  sum += (Bits)_mm256_madd_epi16((__m256i)left, (__m256i)right);
#endif
  asm volatile("" : "+v"(sum));  // or GCC makes all the products first, and spills them
}

constexpr Int BLOCK = 32;

// A block of floats in 16 bits, good to 2e-5 of the largest. Products with these take under half the
// instructions of unpacking weights to floats, and fewer than float32 products even for many rows.
struct ShortBlock {
  int16_t numbers[BLOCK];
  float scale;
  int32_t sum;

  // The pairs are (0, 2) and (1, 3) of each four, as a weight's bytes lie in halves of a lane.
  static constexpr int place(int k) { return k / 4 * 4 + k % 2 * 2 + k / 2 % 2; }

  explicit ShortBlock(const float* from) {
    using Half = int16_t __attribute__((vector_size(sizeof(Bits) / 2)));
    Vec top(1e-33f), zeros(0.f), sums(0.f);
    UNROLL for (Int at = 0; at < BLOCK; at += LANES) {
      top = at::vec::clamp_min(Vec::loadu(from + at).abs(), top);
      zeros += Vec::loadu(from + at) * Vec(0.f);  // NaN, unless all are finite
    }
    scale = highest(top) / 32767 + total(zeros);
    UNROLL for (Int at = 0; at < BLOCK; at += LANES) {
      const Register whole = (Vec::loadu(from + at) * Vec(1 / scale)).round();
      Register paired;
      UNROLL for (int k = 0; k < LANES; ++k) paired[place(k)] = whole[k];
      const Half shorts = __builtin_convertvector(__builtin_convertvector(paired, Bits), Half);
      std::memcpy(numbers + at, &shorts, sizeof shorts);
      sums += Vec(whole);
    }
    sum = std::isnan(scale) ? 0 : int32_t(total(sums));
  }
};

// Weights in blocks. For a vector of outputs, `Format::pairs` gives two input features' weights in 16
// bits and plus OFFSET, and `scale` gives the block's own factors. Pairs are taken in the order of
// `pair_at`. Each comes `spare_bits` too high, which the sum so far sheds when they get fewer.
template <class Format>
struct Blocks {
  static constexpr Int COLUMNS = BLOCK;

  // What `add` takes in the place of the floats.
  static const float* prepared(const Product& product) {
    const Int blocks = product.rows * product.depth / BLOCK;
    float* room = scratch<2>(blocks * sizeof(ShortBlock) / sizeof(float));
    at::parallel_for(0, blocks, GRAIN / BLOCK, [&](Int begin, Int end) {
      for (Int index = begin; index < end; ++index)
        new (reinterpret_cast<ShortBlock*>(room) + index) ShortBlock(product.x + index * BLOCK);
    });
    return room;
  }

  static Int prepared_floats(Int depth) { return depth / BLOCK * sizeof(ShortBlock) / sizeof(float); }

  template <int Rows>
  static INLINE void add(const char* block, Int index, const float* inputs, Int depth, Register (&sum)[Rows][VECS]) {
    const Int blocks = size_t(depth) / BLOCK;
    const ShortBlock* x = reinterpret_cast<const ShortBlock*>(inputs) + index;
    Bits part[Rows][VECS] = {};
    UNROLL for (int step = 0; step < BLOCK / 2; ++step) {
      const int pair = Format::pair_at(step);
      const int shed = step ? Format::spare_bits(Format::pair_at(step - 1)) - Format::spare_bits(pair) : 0;
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int v = 0; v < VECS; ++v) part[r][v] >>= shed;
      Bits weights[VECS];
      UNROLL for (int v = 0; v < VECS; ++v) weights[v] = Format::pairs(block, v, pair);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Bits two = Bits{} + reinterpret_cast<const int32_t*>(x[r * blocks].numbers)[pair];
        UNROLL for (int v = 0; v < VECS; ++v) add_pairs(part[r][v], weights[v], two);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < VECS; ++v) {
        const Vec factor = Format::scale(block, v) * Vec(x[r * blocks].scale);
        const Bits centred = part[r][v] - Format::OFFSET * x[r * blocks].sum;
        sum[r][v] = at::vec::fmadd(to_float(centred), factor, Vec(sum[r][v]));
      }
    asm("" ::: "memory");  // or GCC keeps the inputs for the next panel, and spills them
  }

  template <int Rows>
  static INLINE void rescale(const Product& product, const char* panel, Register (&sum)[Rows][VECS]) {
    const float* scales = trailer_of(product, panel).scales;
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < VECS; ++v) sum[r][v] = Vec(sum[r][v]) * Vec::loadu(scales + v * LANES);
  }
};

// A unit has four bytes for each output.
INLINE Bits unit_of(const char* block, int unit, int v) {
  return load_bits(block + (unit * VECS + v) * sizeof(Bits));
}

struct Int8 : Blocks<Int8> {
  static constexpr int BYTES = PANEL * BLOCK, OFFSET = 0;

  static constexpr int pair_at(int step) { return step; }
  static constexpr int spare_bits(int) { return 0; }

  static INLINE Bits pairs(const char* block, int v, int pair) {
    return (Bits)((Shorts)unit_of(block, pair / 2, v) << (8 - pair % 2 * 8) >> 8);
  }

  static INLINE Vec scale(const char*, int) { return Vec(1.f); }
};

// A block has four units of eight numbers for each output, and then their scales in bfloat16.
struct Int4 : Blocks<Int4> {
  static constexpr int UNIT = PANEL * 4, BYTES = 4 * UNIT + PANEL * 2, OFFSET = 8;

  // A pair's numbers lie 16 bits apart, so that one mask gives both.
  static constexpr int first_bit(int k) { return ShortBlock::place(k) % 2 * 16 + ShortBlock::place(k) % 8 / 2 * 4; }

  // Three of four pairs are masked where they lie, which saves shifting each. Their sums fit in 31 bits.
  static constexpr int pair_at(int step) { return step % 4 * 4 + (6 - step / 4) % 4; }
  static constexpr int spare_bits(int pair) { return pair % 4 == 3 ? 0 : pair % 4 * 4; }

  static INLINE Bits pairs(const char* block, int v, int pair) {
    using Halves = uint16_t __attribute__((vector_size(sizeof(Bits))));
    const Bits numbers = unit_of(block, pair / 4, v);
    return pair % 4 == 3 ? (Bits)((Halves)numbers >> 12) : numbers & 0x000f000f << spare_bits(pair);
  }

  static INLINE Vec scale(const char* block, int v) {
    const Bits both = unit_of(block, 4, v / 2);
    return Vec((Register)(v % 2 ? both & int32_t(0xffff0000) : both << 16));
  }
};

Int depth_of(Int columns, Int bits) {
  const Int multiple = bits == 8 ? TILE_BYTES : BLOCK;
  return ceil_div(columns, multiple) * multiple;
}

void pack_block(const int8_t* numbers, float scale, Int output, char* block) {
  auto* units = reinterpret_cast<uint32_t*>(block);
  for (Int k = 0; k < BLOCK; ++k)
    units[k / 8 * PANEL + output] |= uint32_t(numbers[k] + Int4::OFFSET) << Int4::first_bit(k);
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
  const Int bytes = (group ? depth / BLOCK * Int4::BYTES : depth * PANEL) + sizeof(Trailer);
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
      for (Int at = 0; group && at < depth; at += BLOCK)
        pack_block(row + at, own[at / group], c, panel + at / BLOCK * Int4::BYTES);
    }
  });
  return packed;
}

}  // namespace
