// Integer products on AVX2 without VNNI, summed in 16 bits for as long as that is sure to hold.
//
// There a dot takes two multiplications, of which the second only widens the sums. Weights whose
// magnitudes add up to at most 255 need it once: the sum of weight * (byte - 128) fits in 16 bits.

#if defined(CPU_CAPABILITY_AVX2) && !defined(__AVXVNNI__)
#define HAS_SPANS 1
#else
#define HAS_SPANS 0
#endif

#if HAS_SPANS
namespace {

constexpr Int FEWEST_SPAN_ROWS = 16;  // fewer do not pay for finding the spans
constexpr Int SHORTEST_SPAN = 2;      // on average, in units, for them to pay

// Some units in a row. `start` is -128 times the sum of their weights, so the sums may wrap around.
struct Span {
  Shorts start[VECS];
  Int begin, end;  // in the input's row
};

struct Spans {
  const Span *begin, *end;
  Bits start[VECS];  // takes the spans' starts out again
};

INLINE Shorts pair_sums(__m256i unsigned_bytes, __m256i weights) {
  return (Shorts)_mm256_maddubs_epi16(unsigned_bytes, weights);
}

INLINE Bits widened_sums(Shorts sums) { return (Bits)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

Spans find_spans(const std::vector<Run>& runs, Int units, const char* unit) {
  const __m256i ones = _mm256_set1_epi8(1);
  Span* span = reinterpret_cast<Span*>(scratch<3>(units * sizeof(Span) / sizeof(float)));
  Spans found = {span, span, {}};
  for (const Run& run : runs)
    for (Int at = run.offset, end = at + run.length; at < end; ++span) {
      Shorts sizes[VECS] = {}, sums[VECS] = {};
      for (span->begin = at; at < end; at += 4, unit += PANEL * 4) {
        __m256i weights[VECS];
        UNROLL for (int v = 0; v < VECS; ++v) {
          weights[v] = (__m256i)load_bits(unit + v * sizeof(Bits));
          sizes[v] += pair_sums(ones, _mm256_abs_epi8(weights[v]));
        }
        if (!_mm256_testz_si256((__m256i)(sizes[0] | sizes[1]), _mm256_set1_epi16(~255))) break;
        UNROLL for (int v = 0; v < VECS; ++v) sums[v] += pair_sums(ones, weights[v]);
      }
      span->end = at;
      UNROLL for (int v = 0; v < VECS; ++v) {
        span->start[v] = sums[v] * int16_t(-128);
        found.start[v] -= widened_sums(span->start[v]);
      }
    }
  found.end = span;
  return found;
}

// As dot_tile. The wide sums stay in memory, which leaves the registers to the short ones.
template <int Rows>
void span_tile(const char* const* starts, const Spans& spans, const char* unit, const char* upcoming,
               Int pace, float* sums) {
  Bits* wide = reinterpret_cast<Bits*>(sums);
  const char* rows[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) {
    rows[r] = starts[r];
    UNROLL for (int v = 0; v < VECS; ++v) wide[r * VECS + v] = spans.start[v];
  }
  for (const Span *span = spans.begin, *last = spans.end; span < last; ++span) {
    Shorts sum[Rows][VECS];
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < VECS; ++v) sum[r][v] = span->start[v];
    Int at = span->begin;
    do {
      __m256i weights[VECS];
      UNROLL for (int v = 0; v < VECS; ++v) weights[v] = (__m256i)load_bits(unit + v * sizeof(Bits));
      UNROLL for (int r = 0; r < Rows; ++r) {
        const __m256i four = _mm256_set1_epi32(*reinterpret_cast<const int32_t*>(rows[r] + at));
        UNROLL for (int v = 0; v < VECS; ++v) {
          __m256i product;
          asm("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0"
              : "+x"(sum[r][v]), "=&x"(product) : "x"(four), "x"(weights[v]));
        }
      }
      __builtin_prefetch(upcoming, 0, 2);
      unit += PANEL * 4;
      upcoming += 2 * pace;
    } while ((at += 4) < span->end);
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < VECS; ++v) wide[r * VECS + v] += widened_sums(sum[r][v]);
    asm("" ::: "memory");
  }
}

constexpr std::array SPAN_TILES = {span_tile<1>, span_tile<2>, span_tile<3>,
                                   span_tile<4>, span_tile<5>, span_tile<6>};

}  // namespace
#endif
