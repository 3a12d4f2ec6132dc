// Products by dot instructions, whose lanes each multiply four bytes of a row with four of a unit:
// four 8-bit integers, or two numbers in bfloat16.

#if defined(CPU_CAPABILITY_AVX512) && defined(__AVX512BF16__)
#define HAS_BFLOAT16_DOTS 1
#else
#define HAS_BFLOAT16_DOTS 0
#endif

#if (defined(CPU_CAPABILITY_AVX512) && defined(__AVX512VNNI__)) || (defined(CPU_CAPABILITY_AVX2) && defined(__AVXVNNI__))
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

namespace {

constexpr Int DOT_BYTES = 4, DOT_UNIT = PANEL * DOT_BYTES;
constexpr int DOT_ROWS = LANES == 16 ? 6 : 5;  // AVX2 needs two registers for its 16-bit sums
constexpr Int MOST_DOT_ROWS = 64 * DOT_ROWS;

// Integers are unsigned in `x`. Without VNNI, pairs of products are added in 16 bits, which holds
// because such weights keep within 63. With intrinsics, GCC would copy each sum at every step.
template <bool Integers>
INLINE void add_dots(Bits& sum, Bits x, Bits weights) {
  if constexpr (!Integers) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weights));
  } else {
#if defined(CPU_CAPABILITY_AVX512) && defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weights));
#elif defined(CPU_CAPABILITY_AVX512)
    sum += (Bits)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)x, (__m512i)weights), _mm512_set1_epi16(1));
#elif defined(__AVXVNNI__)
    sum = (Bits)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)x, (__m256i)weights);
#else
    sum += (Bits)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)x, (__m256i)weights), _mm256_set1_epi16(1));
    asm("" : "+x"(sum));  // or GCC makes all the products first, and spills them
#endif
  }
}

// The input's rows, which are a matrix's or the windows of images. All distances are in bytes.
struct ByteRows {
  const char* data;
  std::vector<Run> runs;  // what a row consists of
  Int step_x, width = std::numeric_limits<Int>::max();
  Int step_y = 0, height = 1, step_image = 0;

  void locate(Int first, Int count, const char** starts) const {
    Int x = first % width, y = first / width % height, n = first / width / height;
    for (Int row = 0; row < count; ++row) {
      starts[row] = data + n * step_image + y * step_y + x * step_x;
      if (++x == width) x = 0, ++y;
      if (y == height) y = 0, ++n;
    }
  }

  Int units() const {
    Int bytes = 0;
    for (const Run& run : runs) bytes += run.length;
    return bytes / DOT_BYTES;
  }
};

template <bool Integers, int Rows, int Vecs>
INLINE void add_unit(Bits (&sum)[Rows][Vecs], const char* const (&rows)[Rows], Int at, const char* unit) {
  Bits weights[Vecs];
  UNROLL for (int v = 0; v < Vecs; ++v) weights[v] = load_bits(unit + v * sizeof(Bits));
  UNROLL for (int r = 0; r < Rows; ++r) {
    const Bits four = Bits{} + *reinterpret_cast<const int32_t*>(rows[r] + at);
    UNROLL for (int v = 0; v < Vecs; ++v) add_dots<Integers>(sum[r][v], four, weights[v]);
  }
}

template <int Rows, int Vecs>
INLINE void store_sums(Bits (&sum)[Rows][Vecs], float* sums) {
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vecs; ++v) *reinterpret_cast<Bits*>(sums + r * PANEL + v * LANES) = sum[r][v];
}

// Meanwhile it fetches 2 * `pace` bytes from `upcoming` for each unit.
template <bool Integers, int Rows, int Vecs>
void dot_tile(const char* const* starts, const std::vector<Run>& runs, const char* unit,
              const char* upcoming, Int pace, float* sums) {
  Bits sum[Rows][Vecs];
  const char* rows[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) {
    rows[r] = starts[r];
    UNROLL for (int v = 0; v < Vecs; ++v) sum[r][v] = Bits{};
  }
  for (const Run& run : runs)
    for (Int at = run.offset, end = at + run.length; at < end; at += DOT_BYTES) {
      add_unit<Integers>(sum, rows, at, unit);
      __builtin_prefetch(upcoming, 0, 2);
      __builtin_prefetch(upcoming + pace, 0, 2);
      unit += DOT_UNIT;
      upcoming += 2 * pace;
    }
  store_sums(sum, sums);
}

template <bool Integers, int Rows, class Finish>
void stream_dots(const Product& product, const ByteRows& x, const Finish& finish) {
  const char* rows[Rows];
  x.locate(0, Rows, rows);
  const auto add = [&](const char* panel, Int unit, auto& sum) __attribute__((always_inline)) {
    add_unit<Integers>(sum, rows, unit * DOT_BYTES, panel + unit * DOT_UNIT);
  };
  stream_panels<Bits, Rows, DOT_UNIT>(product, x.units(), add, [&](Int index, auto& sum) __attribute__((always_inline)) {
    alignas(64) float sums[Rows * PANEL];
    store_sums(sum, sums);
    finish(sums, 0, Rows, index);
  });
}

template <bool Integers, int Vecs>
constexpr std::array DOT_TILES = {dot_tile<Integers, 1, Vecs>, dot_tile<Integers, 2, Vecs>,
                                  dot_tile<Integers, 3, Vecs>, dot_tile<Integers, 4, Vecs>,
                                  dot_tile<Integers, 5, Vecs>, dot_tile<Integers, DOT_ROWS, Vecs>};

// Calls `finish(sums, first row, rows, panel)` for each tile. A row of sums is PANEL long.
template <bool Integers, class Finish>
void multiply_dots(const Product& product, const ByteRows& x, const Finish& finish) {
  static constexpr std::array by_width = {DOT_TILES<Integers, 1>, DOT_TILES<Integers, 2>,
                                          DOT_TILES<Integers, std::min(3, VECS)>, DOT_TILES<Integers, VECS>};
  static constexpr std::array streams = {
      stream_dots<Integers, 1, Finish>, stream_dots<Integers, 2, Finish>, stream_dots<Integers, 3, Finish>,
      stream_dots<Integers, 4, Finish>, stream_dots<Integers, 5, Finish>, stream_dots<Integers, DOT_ROWS, Finish>};
  if (product.rows <= DOT_ROWS && x.runs.size() == 1) return streams[product.rows - 1](product, x, finish);
  const Int units = x.units(), panels = product.panels(), threads = free_threads();
  // As many rows as stay in the cache while the weights pass by, and enough to pay for reading them.
  const Int most = std::clamp<Int>(L2_FLOATS * 2 / units, MOST_DOT_ROWS / 4, MOST_DOT_ROWS);
  Int blocks = ceil_div(product.rows, most);
  if (blocks > 1 || panels < threads) blocks = ceil_div(blocks, threads) * threads;
  const Int block = ceil_div(ceil_div(product.rows, blocks), DOT_ROWS) * DOT_ROWS;
  const Int grain = ceil_div(GRAIN, product.panel_bytes * std::min(block, product.rows));
  at::parallel_for(0, ceil_div(product.rows, block) * panels, grain, [&](Int begin, Int end) {
    alignas(64) float sums[ROWS * PANEL];
    const char* starts[MOST_DOT_ROWS];
    for (Int task = begin; task < end; ++task) {
      const Int index = task % panels, first = task / panels * block;
      const Int count = std::min(block, product.rows - first);
      if (task == begin || index == 0) x.locate(first, count, starts);
      const char *panel = product.panel(index), *upcoming = product.panel((index + 1) % panels);
      const auto in_tiles = [&](const auto& by_height, Int tallest, const auto& row_parts) {
        const Int tiles = ceil_div(count, tallest), least = count / tiles, taller = count % tiles;
        const Int pace = ceil_div(DOT_UNIT, 2 * tiles);
        for (Int tile = 0, row = 0; tile < tiles; ++tile, upcoming += 2 * pace * units) {
          const Int height = least + (tile < taller);
          if (product.out.data) product.out.prefetch(first + row + height, index * PANEL);
          by_height[height - 1](starts + row, row_parts, panel, upcoming, pace, sums);
          finish(sums, first + row, height, index);
          row += height;
        }
      };
#if HAS_SPANS
      if (Integers && count >= FEWEST_SPAN_ROWS && product.width(index) > LANES) {
        const Spans spans = find_spans(x.runs, units, panel);
        if ((spans.end - spans.begin) * SHORTEST_SPAN <= units) {
          in_tiles(SPAN_TILES, ROWS, spans);
          continue;
        }
      }
#endif
      in_tiles(by_width[(product.width(index) - 1) / LANES], DOT_ROWS, x.runs);
    }
  });
}

}  // namespace
