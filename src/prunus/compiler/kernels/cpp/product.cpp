// The inner loop of every matrix product: a few rows by one panel of packed weights.

namespace {

// A stretch of consecutive input values, placed relative to the start of a pixel's window.
struct Run {
  Int offset, length;
};

// The runs that one visit to a tile sums over, and how many values come before them.
struct Stage {
  std::vector<Run> runs;
  Int start = 0, depth = 0;
};

struct Tile {
  const float* const* rows;
  const Stage* stage;
  const float* weights;
  const float* upcoming;  // weights to fetch from memory meanwhile, `pace` values for each step
  Int pace;
  float* sums;
  Int stride;
  Int width = PANEL;            // how many of the panel's columns are wanted
  const Output* out = nullptr;  // where finished sums go, if not to `sums`
  Int pixel = 0, channel = 0;
};

template <int Rows, int Vecs>
INLINE void multiply_tile(const Tile& tile, Int row, const float* upcoming) {
  Register sum[Rows][Vecs] = {};
  float* sums = tile.sums + row * tile.stride;
  const Int stride = tile.stride, pace = tile.pace;
  if (tile.stage->start > 0)
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < Vecs; ++v) sum[r][v] = Vec::loadu(sums + r * stride + v * LANES);
  const float *weights = tile.weights, *rows[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) rows[r] = tile.rows[row + r];
  for (const Run& run : tile.stage->runs) {
    _Pragma("GCC unroll 4")
    for (Int k = run.offset, end = k + run.length; k < end; ++k) {
      Vec weight[Vecs];
      UNROLL for (int v = 0; v < Vecs; ++v) weight[v] = Vec::loadu(weights + v * LANES);
      __builtin_prefetch(upcoming, 0, 2);
      weights += PANEL;
      upcoming += pace;
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec value(rows[r][k]);
        UNROLL for (int v = 0; v < Vecs; ++v)
          sum[r][v] = at::vec::fmadd(value, weight[v], Vec(sum[r][v]));
      }
    }
  }
  const Output* out = tile.out;
  if (out && out->is_light() && tile.width == Vecs * LANES)
    return out->finish_light(sum, tile.pixel + row, tile.channel);
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vecs; ++v) Vec(sum[r][v]).store(sums + r * stride + v * LANES);
  if (out) out->finish(sums, stride, tile.pixel + row, Rows, tile.channel, tile.width);
}

template <int Rows, int Vecs>
void multiply_tiles(const Tile& tile, Int first, Int count, Int index) {
  for (Int row = first; row < first + count * Rows; row += Rows, ++index) {
    if (tile.out) tile.out->prefetch(tile.pixel + row, tile.channel + PANEL);
    multiply_tile<Rows, Vecs>(tile, row, tile.upcoming + index * tile.pace * tile.stage->depth);
  }
}

template <int Vecs>
constexpr std::array BY_HEIGHT = {multiply_tiles<1, Vecs>, multiply_tiles<2, Vecs>,
                                  multiply_tiles<3, Vecs>, multiply_tiles<4, Vecs>,
                                  multiply_tiles<5, Vecs>, multiply_tiles<6, Vecs>};

// Multiplies `count` rows by one stage of one panel, in tiles of nearly equal height.
void multiply_rows(Tile tile, int count) {
  static constexpr std::array by_width = {BY_HEIGHT<1>, BY_HEIGHT<2>, BY_HEIGHT<std::min(3, VECS)>,
                                          BY_HEIGHT<VECS>};
  const auto& by_height = by_width[(tile.width - 1) / LANES];
  const int tiles = ceil_div(count, ROWS), least = count / tiles, taller = count % tiles;
  tile.pace = ceil_div(PANEL, tiles);
  if (taller) by_height[least](tile, 0, taller, 0);
  by_height[least - 1](tile, taller * (least + 1), tiles - taller, taller);
}

// Cuts the runs into stages of about equal depth, none deeper than DEPTH.
std::vector<Stage> stages_of(const std::vector<Run>& runs) {
  Int total = 0;
  for (const Run& run : runs) total += run.length;
  const Int depth = ceil_div(total, ceil_div(total, DEPTH));
  std::vector<Stage> stages(1);
  for (Run run : runs)
    while (run.length > 0) {
      if (stages.back().depth == depth) stages.push_back({{}, stages.back().start + depth, 0});
      const Int length = std::min(run.length, depth - stages.back().depth);
      stages.back().runs.push_back({run.offset, length});
      stages.back().depth += length;
      run = {run.offset + length, run.length - length};
    }
  return stages;
}

}  // namespace
