// Products on AMX's tile registers, for formats whose units hold four bytes for each output.

#if defined(CPU_CAPABILITY_AVX512) && defined(__AMX_INT8__) && defined(__AMX_BF16__)
#define HAS_TILES 1
#include <sys/syscall.h>
#include <unistd.h>
#else
#define HAS_TILES 0
#endif

namespace {

constexpr Int TILE_BYTES = 64;  // of a row of the input that one instruction takes
constexpr Int TILE_ROWS = 32;   // two tiles of the input meet two of the weights

#if HAS_TILES

// Linux gives a process the tile registers only when it asks.
bool has_tiles() {
  constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  static const bool granted = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
  return granted;
}

// GCC does not know that tile instructions touch memory.
INLINE void fence() { asm volatile("" ::: "memory"); }

struct TileRegisters {
  TileRegisters() {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } static const shapes;
    _tile_loadconfig(&shapes);
  }
  ~TileRegisters() { _tile_release(); }
};

#define MULTIPLY_TILE(sum, x, weight) \
  if constexpr (Integers) _tile_dpbusd(sum, x, weight); else _tile_dpbf16ps(sum, x, weight)

// Multiplies 16 or 32 rows of `bytes` each by a panel, into rows of PANEL sums. Meanwhile it
// fetches `lines` cache lines from `upcoming`.
template <bool Integers>
void multiply_in_tiles(const char* x, Int bytes, bool both, const char* panel, Int width,
                       float* sums, const char* upcoming, Int lines) {
  constexpr Int UNIT = PANEL * 4;
  const Int pace = ceil_div(lines, bytes / TILE_BYTES * ceil_div(width, 32));
  fence();
  for (Int column = 0; column < width; column += 32) {
    _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    const char* weights = panel + column * 4;
    for (Int at = 0; at < bytes; at += TILE_BYTES, weights += 16 * UNIT) {
      _tile_loadd(4, x + at, bytes);
      _tile_loadd(6, weights, UNIT);
      MULTIPLY_TILE(0, 4, 6);
      _tile_loadd(7, weights + 64, UNIT);
      MULTIPLY_TILE(1, 4, 7);
      for (Int line = 0; line < pace; ++line, upcoming += LINE) __builtin_prefetch(upcoming, 0, 2);
      if (!both) continue;
      _tile_loadd(5, x + 16 * bytes + at, bytes);
      MULTIPLY_TILE(2, 5, 6);
      MULTIPLY_TILE(3, 5, 7);
    }
    _tile_stored(0, sums + column, UNIT);
    _tile_stored(1, sums + column + 16, UNIT);
    if (!both) continue;
    _tile_stored(2, sums + 16 * PANEL + column, UNIT);
    _tile_stored(3, sums + 16 * PANEL + column + 16, UNIT);
  }
  fence();
}

// `x` has room for whole tiles of rows. Calls `finish(sums, first row, rows, panel)` for each block.
template <bool Integers, class Finish>
void multiply_all_in_tiles(const Product& product, const char* x, Int bytes, const Finish& finish) {
  // As many rows as stay in the cache while the weights pass by.
  const Int most = std::max<Int>((512 << 10) / bytes / TILE_ROWS, 1) * TILE_ROWS;
  const Int blocks = ceil_div(product.rows, most), panels = product.panels();
  const Int block = ceil_div(ceil_div(product.rows, blocks), TILE_ROWS) * TILE_ROWS;
  at::parallel_for(0, blocks * panels, 1, [&](Int begin, Int end) {
    const TileRegisters registers;
    alignas(64) float sums[TILE_ROWS * PANEL];
    for (Int task = begin; task < end; ++task) {
      const Int index = task % panels, first = task / panels * block;
      const Int last = std::min(first + block, product.rows);
      const Int lines = ceil_div(product.panel_bytes / LINE, block / TILE_ROWS);
      const char* upcoming = product.panel((index + 1) % panels);
      for (Int row = first; row < last; row += TILE_ROWS, upcoming += lines * LINE) {
        const Int count = std::min(TILE_ROWS, last - row);
        multiply_in_tiles<Integers>(x + row * bytes, bytes, count > 16, product.panel(index),
                                    product.width(index), sums, upcoming, lines);
        finish(sums, row, count, index);
      }
    }
  });
}

#endif

}  // namespace
