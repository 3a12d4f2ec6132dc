// Linear layers and convolutions whose weights have 8 or 4 bits.
//
// A panel ends with a Trailer. With float activations, weights are unpacked in registers. With int8
// ones, the products are integers: activations are moved up by 128, as the instructions want them
// unsigned, and the trailer's sums take that out again.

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

// Rows of activations, where a value is scale * (byte - zero).
struct RoundedRows {
  const char* data;
  const float* scales;
  Int rows_with_one_scale;
  int32_t zero;
};

// Rounds `count` values to bytes. Returns 0, or NaN if one of them is NaN.
float round_values(const float* from, Int count, float scale, float zero_point, char* to) {
  const Vec inverse(1 / scale), shift(zero_point + 128);
  Bits has_nan = {};
  by_vectors(count, [&](Int at, Int left) __attribute__((always_inline)) {
    const Register value = load(from + at, left);
    has_nan |= value != value;
    const Register byte = at::vec::clamp((Vec(value) * inverse).round() + shift, Vec(0.f), Vec(255.f));
#ifdef CPU_CAPABILITY_AVX512
    const __m128i bytes = _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(byte));
#else
    const __m256i whole = _mm256_cvtps_epi32(byte);
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    const __m128i bytes = _mm_packus_epi16(halves, halves);
#endif
    if (left >= LANES)
      std::memcpy(to + at, &bytes, LANES);
    else
      std::memcpy(to + at, &bytes, left);
  });
  return total(to_float(has_nan)) ? NAN : 0;
}

// As round_activation in base/quantized.py does with no stored scale. Returns the row's scale.
float round_row(const float* from, Int count, char* to) {
  Vec top(0.f);
  by_vectors(count, [&](Int at, Int left) __attribute__((always_inline)) {
    top = at::vec::clamp_min(load(from + at, left).abs(), top);
  });
  const float peak = reduce(top, [](float a, float b) { return std::max(a, b); });
  const float scale = std::max(peak / 127.5f, std::numeric_limits<float>::epsilon());
  return scale + round_values(from, count, scale, 0, to) + peak * 0;  // infinity gives NaN too
}

// Adds four products of unsigned and signed bytes to each lane. Without VNNI, pairs of them are
// added in 16 bits, which holds because such weights keep within 63.
INLINE Bits add_products(Bits sum, Bits x, Bits weights) {
#if defined(CPU_CAPABILITY_AVX512) && defined(__AVX512VNNI__)
  return (Bits)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)weights);
#elif defined(CPU_CAPABILITY_AVX512)
  return sum + (Bits)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)x, (__m512i)weights), _mm512_set1_epi16(1));
#elif defined(__AVXVNNI__)
  return (Bits)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)x, (__m256i)weights);
#else
  return sum + (Bits)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)x, (__m256i)weights), _mm256_set1_epi16(1));
#endif
}

// Turns rows of integer sums into floats, and finishes them.
void finish_integers(const Product& product, const RoundedRows& x, float* sums, Int first, Int count,
                     Int index) {
  const Trailer& trailer = trailer_of(product, product.panel(index));
  Bits offsets[VECS];
  Register scales[VECS];
  UNROLL for (int v = 0; v < VECS; ++v) {
    offsets[v] = load_bits(reinterpret_cast<const char*>(trailer.sums + v * LANES)) * x.zero;
    scales[v] = Vec::loadu(trailer.scales + v * LANES);
  }
  Int owner = first / x.rows_with_one_scale, left = x.rows_with_one_scale - first % x.rows_with_one_scale;
  for (Int row = 0; row < count; ++row) {
    const Vec scale(x.scales[owner]);
    if (--left == 0) ++owner, left = x.rows_with_one_scale;
    UNROLL for (int v = 0; v < VECS; ++v) {
      float* sum = sums + row * PANEL + v * LANES;
      (to_float(load_bits(reinterpret_cast<char*>(sum)) - offsets[v]) * scale * Vec(scales[v])).store(sum);
    }
  }
  product.out.finish(sums, PANEL, first, count, index * PANEL, product.width(index));
}

template <int Rows>
void multiply_integer_rows(const Product& product, const RoundedRows& x, Int first, Int index) {
  const char *panel = product.panel(index), *rows = x.data + first * product.depth;
  const Int depth = product.depth;
  Bits sum[Rows][VECS] = {};
  const auto visit = [&](Int unit) __attribute__((always_inline)) {
    Bits weights[VECS];
    UNROLL for (int v = 0; v < VECS; ++v)
      weights[v] = load_bits(panel + unit * Int8::BYTES + v * sizeof(Register));
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Bits four = Bits{} + *reinterpret_cast<const int32_t*>(rows + r * depth + unit * 4);
      UNROLL for (int v = 0; v < VECS; ++v) sum[r][v] = add_products(sum[r][v], four, weights[v]);
    }
  };
  if (first == 0) {
    stream<Int8::BYTES>(panel, depth / 4, visit);
  } else {
    _Pragma("GCC unroll 2") for (Int unit = 0; unit < depth / 4; ++unit) visit(unit);
  }
  alignas(64) float sums[Rows * PANEL];
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < VECS; ++v) Vec((Register)sum[r][v]).store(sums + r * PANEL + v * LANES);
  finish_integers(product, x, sums, first, Rows, index);
}

void multiply_integers(const Product& product, const RoundedRows& x) {
  static constexpr std::array by_rows = {multiply_integer_rows<1>, multiply_integer_rows<2>,
                                         multiply_integer_rows<3>, multiply_integer_rows<4>};
  constexpr Int MOST = by_rows.size();
#if HAS_TILES
  if (product.rows > MOST && has_tiles())
    return multiply_all_in_tiles<true>(product, x.data, product.depth, [&](float* sums, auto... place) {
      finish_integers(product, x, sums, place...);
    });
#endif
  const Int block = std::max<Int>(L2_FLOATS * 2 / product.depth / MOST, 1) * MOST;
  const Int panels = product.panels(), grain = ceil_div(GRAIN, product.panel_bytes * product.rows);
  at::parallel_for(0, ceil_div(product.rows, block) * panels, grain, [&](Int begin, Int end) {
    for (Int task = begin; task < end; ++task) {
      const Int first = task / panels * block, last = std::min(first + block, product.rows);
      for (Int row = first; row < last; row += MOST)
        by_rows[std::min(MOST, last - row) - 1](product, x, row, task % panels);
    }
  });
}

// Room for rows of bytes, and for the rest of their last tile.
Tensor new_rows(Int rows, Int depth) { return new_result({rows + 16, depth}, at::kByte); }

char* writable_bytes(const Tensor& tensor) { return static_cast<char*>(tensor.mutable_data_ptr()); }

// A LoRA cannot be added into integers. `down` is [column, rank] and `up` is [rank, output].
std::optional<Tensor> with_low_rank(const std::optional<Tensor>& residual, const Tensor& x,
                                    const Tensor& down, const Tensor& up) {
  if (down.size(1) == 0) return residual;
  const Tensor update = x.matmul(down).matmul(up);
  return residual ? update.add(*residual) : update;
}

Tensor linear_quantized(const Tensor& given, const Tensor& packed, const std::optional<Tensor>& bias,
                        const std::optional<Tensor>& residual, const Tensor& down, const Tensor& up,
                        int64_t activation, int64_t features, int64_t bits, bool rounds_input) {
  const Tensor x = widened(given);
  const LinearCall call(x, bias, with_low_rank(residual, x, down, up), activation, features);
  const Int columns = x.size(-1), depth = depth_of(columns, bits);
  Product product = {nullptr, call.rows, depth, bytes_of(packed), packed.size(1), call.out};
  if (call.rows > 0 && rounds_input) {
    const Tensor rounded = new_rows(call.rows, depth);
    std::vector<float> scales(call.rows);
    char* to = writable_bytes(rounded);
    const float* from = x.const_data_ptr<float>();
    at::parallel_for(0, call.rows, ceil_div(GRAIN, columns), [&](Int begin, Int end) {
      for (Int row = begin; row < end; ++row)
        scales[row] = round_row(from + row * columns, columns, to + row * depth);
    });
    multiply_integers(product, {to, scales.data(), 1, 128});
  } else if (call.rows > 0) {
    const Tensor rows = rows_of(x, depth);
    product.x = rows.const_data_ptr<float>();
    (bits == 8 ? multiply<Scaled<Int8>> : multiply<Scaled<Int4>>)(product);
  }
  return narrowed(call.result, given.scalar_type());
}

// Copies each output pixel's window of a rounded image into a row. `zero` stands for the padding.
void gather_windows(const char* image, const Image& in, const Window& window, Int height, Int width,
                    char zero, Int depth, char* rows) {
  const Int channels = in.channels;
  each(in.batch * height, [&](Int line) {
    for (Int x = 0; x < width; ++x) {
      char* to = rows + (line * width + x) * depth;
      const Int left = x * window.stride_x - window.pad_x;
      for (Int k = 0; k < window.height; ++k, to += window.width * channels) {
        const Int y = line % height * window.stride_y - window.pad_y + k * window.dilation_y;
        const char* from = image + ((line / height * in.height + y) * in.width + left) * channels;
        if (window.dilation_x == 1 && in.has(y, left) && in.has(y, left + window.width - 1)) {
          std::memcpy(to, from, window.width * channels);
          continue;
        }
        for (Int tap = 0; tap < window.width; ++tap)
          if (in.has(y, left + tap * window.dilation_x))
            std::memcpy(to + tap * channels, from + tap * window.dilation_x * channels, channels);
          else
            std::memset(to + tap * channels, zero, channels);
      }
    }
  });
}

// Takes and gives channels-last float32. `grid` is the input's scale and zero point, and `settings`
// are those of `convolve`. The weight's columns are in the order [y, x, channel].
Tensor convolve_quantized(const Tensor& given, const Tensor& packed, const std::optional<Tensor>& bias,
                          const std::optional<Tensor>& residual, const Tensor& grid,
                          at::IntArrayRef settings) {
  const Tensor x = given.contiguous();
  const Image in = {x.const_data_ptr<float>(), x.size(0), x.size(1), x.size(2), x.size(3)};
  Window window;
  std::memcpy(&window, settings.slice(3, 8).data(), sizeof window);
  const Int height = (in.height + 2 * window.pad_y - window.reach_y()) / window.stride_y + 1;
  const Int width = (in.width + 2 * window.pad_x - window.reach_x()) / window.stride_x + 1;
  Tensor result = new_result({in.batch, height, width, settings[2]});
  if (result.numel() == 0) return result;
  const std::optional<Tensor> extra = residual ? std::optional(residual->contiguous()) : std::nullopt;
  TORCH_CHECK(!extra || extra->numel() == result.numel(), "the residual has another size");

  const float scale = grid.const_data_ptr<float>()[0], zero_point = grid.const_data_ptr<float>()[1];
  const Int line = in.width * in.channels, pixels = in.batch * height * width;
  Tensor rows = new_rows(in.batch * in.height * in.width, in.channels);
  char* image = writable_bytes(rows);
  std::vector<float> poison(in.batch * in.height), scales(in.batch, scale);
  each(poison.size(), [&](Int y) {
    poison[y] = round_values(in.data + y * line, line, scale, zero_point, image + y * line);
  });
  for (size_t y = 0; y < poison.size(); ++y) scales[y / in.height] += poison[y];

  const int32_t zero = zero_point + 128;
  const Int depth = depth_of(window.height * window.width * in.channels, 8);
  if (!window.is_pointwise() || depth != in.channels) {
    const Tensor windows = new_rows(pixels, depth);
    gather_windows(image, in, window, height, width, zero, depth, writable_bytes(windows));
    rows = windows;
  }
  const Output out = {result.mutable_data_ptr<float>(), floats_of(bias), floats_of(extra),
                      settings[2], Activation(settings[1])};
  multiply_integers({nullptr, pixels, depth, bytes_of(packed), packed.size(1), out},
                    {bytes_of(rows), scales.data(), height * width, zero});
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(prunus, CPU, library) {
  library.impl("pack_quantized", pack_quantized);
  library.impl("linear_quantized", linear_quantized);
  library.impl("convolve_quantized", convolve_quantized);
}
