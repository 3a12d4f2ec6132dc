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
};

template <int Rows>
void multiply_tile(const Tile& tile) {
  Register sum[Rows][VECS];
  const bool resume = tile.stage->start > 0;
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < VECS; ++v)
      sum[r][v] = resume ? Vec::loadu(tile.sums + r * tile.stride + v * LANES) : Vec(0.f);
  const float* weights = tile.weights;
  const float* upcoming = tile.upcoming;
  const Int pace = tile.pace;
  const float* rows[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) rows[r] = tile.rows[r];
  for (const Run& run : tile.stage->runs) {
    _Pragma("GCC unroll 4")
    for (Int k = run.offset, end = k + run.length; k < end; ++k) {
      Vec weight[VECS];
      UNROLL for (int v = 0; v < VECS; ++v) weight[v] = Vec::loadu(weights + v * LANES);
      __builtin_prefetch(upcoming, 0, 2);
      weights += PANEL;
      upcoming += pace;
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec value(rows[r][k]);
        UNROLL for (int v = 0; v < VECS; ++v)
          sum[r][v] = at::vec::fmadd(value, weight[v], Vec(sum[r][v]));
      }
    }
  }
  float* sums = tile.sums;
  const Int stride = tile.stride;
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < VECS; ++v) Vec(sum[r][v]).store(sums + r * stride + v * LANES);
}

// Multiplies `count` rows by one stage of one panel, in tiles of nearly equal height.
template <class Done>
INLINE void multiply_rows(Tile tile, Int count, const Done& done) {
  static constexpr std::array by_height = {multiply_tile<1>, multiply_tile<2>, multiply_tile<3>,
                                           multiply_tile<4>, multiply_tile<5>, multiply_tile<6>};
  const int tiles = ceil_div(count, ROWS), least = int(count) / tiles, taller = int(count) % tiles;
  tile.pace = ceil_div(PANEL, tiles);
  for (Int index = 0, row = 0; index < tiles; ++index) {
    const Int height = least + (index < taller);
    by_height[height - 1](tile);
    done(tile.sums, row, height);
    row += height;
    tile.rows += height;
    tile.sums += height * tile.stride;
    tile.upcoming += tile.pace * tile.stage->depth;
  }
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
