// Float32 convolutions and matrix products on channels-last tensors, with the bias, a residual
// and an activation applied before a result leaves the cache. All share one inner product.

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/cpu/vec/vec.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <vector>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace {

using at::Tensor;
using Vec = at::vec::Vectorized<float>;
using Int = int64_t;

// A tile of ROWS x VECS accumulators fills the vector registers: 12 of 16, or 24 of 32.
constexpr Int LANES = Vec::size();
constexpr int ROWS = 6;
constexpr int VECS = LANES == 16 ? 4 : 2;
constexpr Int PANEL = VECS * LANES;
constexpr Int DEPTH = 512;       // products summed in one visit to a tile
constexpr Int L2_FLOATS = 65536;  // how much of the input is kept hot while the weights pass by

// Vec may alias any memory, which makes compilers spill an array of them at every load.
using Register = float __attribute__((vector_size(LANES * sizeof(float))));

Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }

INLINE Vec load(const float* from, Int count) {
  return count >= LANES ? Vec::loadu(from) : Vec::loadu(from, count);
}

INLINE void store(Vec value, float* to, Int count) {
  count >= LANES ? value.store(to) : value.store(to, count);
}

// Memory that outlives the call, since fresh pages cost more than the arithmetic on them.
template <int Use>
float* scratch(Int count) {
  static thread_local std::vector<Vec> memory;
  if (Int(memory.size()) * LANES < count + LANES) {
    memory = {};
    memory.resize(count / LANES + 2);
  }
  return reinterpret_cast<float*>(memory.data());
}

template <class Work>
void each(Int count, const Work& work) {
  at::parallel_for(0, count, 1, [&](Int begin, Int end) {
    for (Int index = begin; index < end; ++index) work(index);
  });
}

// ------------------------------------------------------------------------------------ epilogue

// In the order of ACTIVATIONS in native.py.
enum Activation { NONE, RELU, RELU6, HARDSWISH, SILU, GELU, GELU_TANH };

INLINE Vec times_sigmoid(Vec x, Vec of) { return x / (Vec(1.f) + of.neg().exp_u20()); }

// Abramowitz and Stegun 7.1.26, which is also how torch computes erf on vectors.
INLINE Vec gelu(Vec x) {
  const Vec z = x.abs() * Vec(0.70710678f);
  const Vec t = Vec(1.f) / at::vec::fmadd(z, Vec(0.3275911f), Vec(1.f));
  Vec sum(1.061405429f);
  for (float factor : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    sum = at::vec::fmadd(sum, t, Vec(factor));
  const Vec tail = sum * t * Vec(0.5f) * (z * z).neg().exp_u20();
  return x * Vec::blendv(Vec(1.f) - tail, tail, x < Vec(0.f));
}

template <Activation Kind>
INLINE Vec activate(Vec x) {
  const Vec zero(0.f), six(6.f);
  if (Kind == RELU) return at::vec::clamp_min(x, zero);
  if (Kind == RELU6) return at::vec::clamp(x, zero, six);
  if (Kind == HARDSWISH) return x * at::vec::clamp(x + Vec(3.f), zero, six) * Vec(1.f / 6);
  if (Kind == SILU) return times_sigmoid(x, x);
  if (Kind == GELU) return gelu(x);
  if (Kind == GELU_TANH)
    return times_sigmoid(x, x * at::vec::fmadd(x * x, Vec(0.071354816f), Vec(1.5957691f)));
  return x;
}

// The output, as rows of pixels and columns of channels.
struct Output {
  float* data;
  const float* bias;
  const float* residual;
  Int channels;
  Activation activation;

  // Completes and stores `rows` x `count` sums, starting at the given pixel and channel.
  void finish(const float* sums, Int stride, Int pixel, Int rows, Int channel, Int count) const {
    static constexpr std::array by_activation = {
        &Output::finish_as<NONE>, &Output::finish_as<RELU>, &Output::finish_as<RELU6>,
        &Output::finish_as<HARDSWISH>, &Output::finish_as<SILU>, &Output::finish_as<GELU>,
        &Output::finish_as<GELU_TANH>};
    (this->*by_activation[activation])(sums, stride, pixel, rows, channel, count);
  }

  template <Activation Kind>
  void finish_as(const float* sums, Int stride, Int pixel, Int rows, Int channel, Int count) const {
    const auto [to, offset, extra, width, _] = *this;
    for (Int row = 0; row < rows; ++row, sums += stride) {
      const Int at = (pixel + row) * width + channel;
      const auto step = [&](Int c, Int left) __attribute__((always_inline)) {
        Vec value = Vec::loadu(sums + c);
        if (offset) value += load(offset + channel + c, left);
        if (extra) value += load(extra + at + c, left);
        store(activate<Kind>(value), to + at + c, left);
      };
      Int c = 0;
      for (; c + LANES <= count; c += LANES) step(c, LANES);
      if (c < count) step(c, count - c);
    }
  }
};

// ------------------------------------------------------------------------------- inner product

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
  const char* upcoming;  // weights to fetch from memory meanwhile, `pace` bytes for each step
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
  const char* upcoming = tile.upcoming;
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
  tile.pace = ceil_div(PANEL * sizeof(float), tiles);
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

// Cuts the runs into stages of about equal depth, none much deeper than DEPTH.
std::vector<Stage> stages_of(const std::vector<Run>& runs) {
  Int total = 0;
  for (const Run& run : runs) total += run.length;
  const Int depth = ceil_div(total, ceil_div(total, DEPTH + DEPTH / 2));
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

// ------------------------------------------------------------------------------------ geometry

struct Image {
  const float* data;
  Int batch, height, width, channels;

  const float* at(Int n, Int y, Int x) const {
    return data + ((n * height + y) * width + x) * channels;
  }
  bool has(Int y, Int x) const { return y >= 0 && y < height && x >= 0 && x < width; }
};

struct Window {
  Int height, width, stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x;
};

struct Problem {
  Image in;
  const float* weights;
  Window window;
  Int height, width;
  Output out;
};

Image padded(const Image& in, Int pad_y, Int pad_x) {
  if (pad_y == 0 && pad_x == 0) return in;
  const Int height = in.height + 2 * pad_y, width = in.width + 2 * pad_x, line = width * in.channels;
  float* data = scratch<0>(in.batch * height * line);
  each(in.batch * height, [&](Int index) {
    const Int y = index % height - pad_y, margin = pad_x * in.channels;
    float* to = data + index * line;
    if (!in.has(y, 0)) return void(std::fill_n(to, line, 0.f));
    std::fill_n(to, margin, 0.f);
    std::copy_n(in.at(index / height, y, 0), line - 2 * margin, to + margin);
    std::fill_n(to + line - margin, margin, 0.f);
  });
  return {data, in.batch, height, width, in.channels};
}

// --------------------------------------------------------------------------------------- direct

std::vector<Run> runs_of(const Window& window, const Image& in) {
  std::vector<Run> runs;
  for (Int y = 0; y < window.height; ++y)
    for (Int x = 0; x < window.width; ++x) {
      const Int offset = (y * window.dilation_y * in.width + x * window.dilation_x) * in.channels;
      if (!runs.empty() && runs.back().offset + runs.back().length == offset)
        runs.back().length += in.channels;
      else
        runs.push_back({offset, in.channels});
    }
  return runs;
}

// Weights are [panel, y, x, input channel, PANEL]. A task is some pixels by some panels.
void direct(const Problem& problem) {
  const Window& window = problem.window;
  const Output& out = problem.out;
  const Image in = padded(problem.in, window.pad_y, window.pad_x);
  const std::vector<Stage> stages = stages_of(runs_of(window, in));
  const Int depth = stages.back().start + stages.back().depth;
  const Int pixels = in.batch * problem.height * problem.width;
  const Int panels = ceil_div(out.channels, PANEL), threads = at::get_num_threads();
  Int blocks = ceil_div(pixels, std::min<Int>(L2_FLOATS / stages[0].depth, 32 * ROWS)), parts = 1;
  // Threads divide whichever is larger, the input or the weights, so that it is read once.
  if (pixels >= out.channels || panels < threads)
    blocks = ceil_div(blocks, threads) * threads;
  else
    parts = threads;
  const Int block = ceil_div(ceil_div(pixels, blocks), ROWS) * ROWS;
  blocks = ceil_div(pixels, block);

  each(parts * blocks, [&](Int task) {
    const Int first = task % blocks * block, count = std::min(block, pixels - first);
    const Int part = task / blocks, begin = panels * part / parts, end = panels * (part + 1) / parts;
    std::array<const float*, 33 * ROWS> rows;
    Int x = first % problem.width, y = first / problem.width % problem.height;
    for (Int row = 0, n = first / problem.width / problem.height; row < count; ++row) {
      rows[row] = in.at(n, y * window.stride_y, x * window.stride_x);
      if (++x == problem.width) x = 0, ++y;
      if (y == problem.height) y = 0, ++n;
    }
    const Int spacing = stages.size() > 1 ? count * PANEL : 0;
    float* sums = scratch<1>((end - begin) * spacing + count * PANEL);
    for (const Stage& stage : stages)
      for (Int panel = begin; panel < end; ++panel) {
        const bool last = &stage == &stages.back();
        const float* weights = problem.weights + (panel * depth + stage.start) * PANEL;
        const Int restart = begin * depth + (last ? 0 : stage.start + stage.depth);
        const float* next = panel + 1 < end ? weights + depth * PANEL : problem.weights + restart * PANEL;
        const Int channel = panel * PANEL, width = std::min(PANEL, out.channels - channel);
        const Tile tile = {rows.data(), &stage, weights, reinterpret_cast<const char*>(next), 0,
                           sums + (panel - begin) * spacing, PANEL};
        multiply_rows(tile, count, [&](const float* done, Int row, Int height) {
          if (last) out.finish(done, PANEL, first + row, height, channel, width);
        });
      }
  });
}

// ------------------------------------------------------------------------------------ depthwise

// Weights are [y, x, channel], with the channels filled up to whole vectors.
template <int Pixels>
INLINE void depthwise_pixels(const Problem& problem, Int n, Int y, Int x, float* sums, Int stride) {
  const Image& in = problem.in;
  const Window& window = problem.window;
  const Int top = y * window.stride_y - window.pad_y, left = x * window.stride_x - window.pad_x;
  const Int step = window.stride_x * in.channels;
  const auto channels = [&](Int c, Int count) __attribute__((always_inline)) {
    Register sum[Pixels];
    UNROLL for (int p = 0; p < Pixels; ++p) sum[p] = Vec(0.f);
    for (Int dy = 0; dy < window.height; ++dy) {
      const Int row = top + dy * window.dilation_y;
      if (!in.has(row, 0)) continue;
      for (Int dx = 0; dx < window.width; ++dx) {
        const Int column = left + dx * window.dilation_x;
        const Vec weight = Vec::loadu(problem.weights + (dy * window.width + dx) * stride + c);
        const float* from = in.at(n, row, column) + c;
        if (column >= 0 && column + (Pixels - 1) * window.stride_x < in.width) {
          UNROLL for (int p = 0; p < Pixels; ++p)
            sum[p] = at::vec::fmadd(load(from + p * step, count), weight, Vec(sum[p]));
        } else {
          UNROLL for (int p = 0; p < Pixels; ++p)
            if (uint64_t(column + p * window.stride_x) < uint64_t(in.width))
              sum[p] = at::vec::fmadd(load(from + p * step, count), weight, Vec(sum[p]));
        }
      }
    }
    UNROLL for (int p = 0; p < Pixels; ++p) Vec(sum[p]).store(sums + p * stride + c);
  };
  Int c = 0;
  for (; c + LANES <= in.channels; c += LANES) channels(c, LANES);
  if (c < in.channels) channels(c, in.channels - c);
}

void depthwise(const Problem& problem) {
  constexpr int PIXELS = 7;
  const Int channels = problem.in.channels, stride = ceil_div(channels, LANES) * LANES;
  each(problem.in.batch * problem.height, [&](Int line) {
    float* sums = scratch<1>(PIXELS * stride);
    for (Int x = 0; x < problem.width; x += PIXELS) {
      depthwise_pixels<PIXELS>(problem, line / problem.height, line % problem.height, x, sums, stride);
      const Int count = std::min<Int>(PIXELS, problem.width - x);
      problem.out.finish(sums, stride, line * problem.width + x, count, 0, channels);
    }
  });
}

// ------------------------------------------------------------------------------------- Winograd

// F(Size x Size, 3 x 3), from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
// Each function is one side of a transform: it reads and writes vectors that are `step` apart.
template <int Size>
struct Winograd;

template <>
struct Winograd<2> {
  static INLINE void weight(const Vec* g, Vec* to, int step) {
    const Vec half(0.5f), ends = g[0] + g[2];
    to[0] = g[0], to[step] = (ends + g[1]) * half;
    to[2 * step] = (ends - g[1]) * half, to[3 * step] = g[2];
  }
  static INLINE void input(const Vec* d, Vec* to, int step) {
    to[0] = d[0] - d[2], to[step] = d[1] + d[2];
    to[2 * step] = d[2] - d[1], to[3 * step] = d[1] - d[3];
  }
  static INLINE void output(const Vec* m, Vec* to, int step) {
    to[0] = m[0] + m[1] + m[2], to[step] = m[1] - m[2] - m[3];
  }
};

template <>
struct Winograd<4> {
  static INLINE Vec scaled(float factor, Vec x, Vec plus) {
    return at::vec::fmadd(Vec(factor), x, plus);
  }
  static INLINE void weight(const Vec* g, Vec* to, int step) {
    const Vec ends = g[0] + g[2], far = scaled(4, g[2], g[0]);
    to[0] = g[0] * Vec(0.25f), to[5 * step] = g[2];
    to[step] = (ends + g[1]) * Vec(-1.f / 6), to[2 * step] = (ends - g[1]) * Vec(-1.f / 6);
    to[3 * step] = scaled(2, g[1], far) * Vec(1.f / 24);
    to[4 * step] = scaled(-2, g[1], far) * Vec(1.f / 24);
  }
  static INLINE void input(const Vec* d, Vec* to, int step) {
    const Vec even = scaled(-4, d[2], d[4]), odd = scaled(-4, d[1], d[3]);
    const Vec even2 = d[4] - d[2], odd2 = d[3] - d[1];
    to[0] = scaled(4, d[0], even - d[2]), to[5 * step] = scaled(-4, odd2, d[5] - d[3]);
    to[step] = even + odd, to[2 * step] = even - odd;
    to[3 * step] = scaled(2, odd2, even2), to[4 * step] = scaled(-2, odd2, even2);
  }
  static INLINE void output(const Vec* m, Vec* to, int step) {
    const Vec sum = m[1] + m[2], gap = m[1] - m[2], sum2 = m[3] + m[4], gap2 = m[3] - m[4];
    to[0] = m[0] + sum + sum2, to[step] = scaled(2, gap2, gap);
    to[2 * step] = scaled(4, sum2, sum), to[3 * step] = scaled(8, gap2, gap + m[5]);
  }
};

// Applies one side of a transform to the rows of an In x In patch, and then to its columns.
template <int In, int Out, auto Side, class Read, class Write>
INLINE void transform(const Read& read, const Write& write) {
  Vec half[Out * In], line[In], result[Out];
  UNROLL for (int y = 0; y < In; ++y) {
    UNROLL for (int x = 0; x < In; ++x) line[x] = read(y, x);
    Side(line, half + y, In);
  }
  UNROLL for (int x = 0; x < Out; ++x) {
    Side(half + x * In, result, 1);
    UNROLL for (int y = 0; y < Out; ++y) write(y, x, result[y]);
  }
}

struct Corner {
  Int n, y, x;
};

template <int Size>
void winograd_input(const Problem& problem, Corner at, const float* zeros, float* to, Int plane) {
  constexpr int PATCH = Size + 2;
  const Image& in = problem.in;
  const float* from[PATCH][PATCH];
  for (int y = 0; y < PATCH; ++y)
    for (int x = 0; x < PATCH; ++x) {
      const Int row = at.y + y - problem.window.pad_y, column = at.x + x - problem.window.pad_x;
      from[y][x] = in.has(row, column) ? in.at(at.n, row, column) : zeros;
    }
  const auto channels = [&](Int c, Int count) __attribute__((always_inline)) {
    transform<PATCH, PATCH, Winograd<Size>::input>(
        [&](int y, int x) { return load(from[y][x] + c, count); },
        [&](int y, int x, Vec value) { value.store(to + (y * PATCH + x) * plane + c); });
  };
  Int c = 0;
  for (; c + LANES <= in.channels; c += LANES) channels(c, LANES);
  if (c < in.channels) channels(c, in.channels - c);
}

template <int Size>
void winograd_output(const Problem& problem, Corner at, const float* from, Int plane) {
  constexpr int PATCH = Size + 2;
  const Int channels = problem.out.channels, stride = ceil_div(channels, LANES) * LANES;
  float* sums = scratch<1>(Size * Size * stride);
  for (Int c = 0; c < channels; c += LANES)
    transform<PATCH, Size, Winograd<Size>::output>(
        [&](int y, int x) { return Vec::loadu(from + (y * PATCH + x) * plane + c); },
        [&](int y, int x, Vec value) { value.store(sums + (y * Size + x) * stride + c); });
  const Int count = std::min<Int>(Size, problem.width - at.x);
  for (Int y = 0; y < Size && at.y + y < problem.height; ++y) {
    const Int pixel = (at.n * problem.height + at.y + y) * problem.width + at.x;
    problem.out.finish(sums + y * Size * stride, stride, pixel, count, 0, channels);
  }
}

// Weights are [point, panel, input channel, PANEL]: one matrix product for each point of a patch.
template <int Size>
void winograd(const Problem& problem) {
  constexpr Int POINTS = (Size + 2) * (Size + 2), MOST = 16 * ROWS;
  const Int depth = problem.in.channels, panels = ceil_div(problem.out.channels, PANEL);
  const Int down = ceil_div(problem.height, Size), across = ceil_div(problem.width, Size);
  const Int patches = problem.in.batch * down * across, threads = at::get_num_threads();
  const Int in_stride = ceil_div(depth, LANES) * LANES, out_stride = panels * PANEL;
  const Stage stage = {{{0, depth}}, 0, depth};
  const std::vector<float> zeros(in_stride);
  // Larger weights come from farther away, and so need more patches for each trip.
  const Int wanted = std::clamp<Int>(depth * out_stride / 512, 4 * ROWS, MOST);
  Int blocks = ceil_div(patches, wanted);
  const bool by_block = blocks >= 2 * threads || blocks % threads == 0;
  if (by_block) blocks = std::min(ceil_div(blocks, threads) * threads, patches);

  const auto convolve = [&](Int block) {
    const Int first = patches * block / blocks, count = patches * (block + 1) / blocks - first;
    // An odd number of cache lines between planes spreads a patch over the cache's sets.
    const Int in_plane = (ceil_div(count * in_stride, 16) | 1) * 16;
    const Int out_plane = (ceil_div(count * out_stride, 16) | 1) * 16;
    float* inputs = scratch<0>(POINTS * (in_plane + out_plane));
    float* products = inputs + POINTS * in_plane;
    const auto corner = [&](Int index) {
      const Int patch = first + index;
      return Corner{patch / across / down, patch / across % down * Size, patch % across * Size};
    };
    each(count, [&](Int index) {
      winograd_input<Size>(problem, corner(index), zeros.data(), inputs + index * in_stride, in_plane);
    });
    each(POINTS, [&](Int point) {
      std::array<const float*, MOST> rows;
      for (Int row = 0; row < count; ++row) rows[row] = inputs + point * in_plane + row * in_stride;
      for (Int panel = 0; panel < panels; ++panel) {
        const float* weights = problem.weights + (point * panels + panel) * depth * PANEL;
        const char* next = reinterpret_cast<const char*>(weights + depth * PANEL);
        float* sums = products + point * out_plane + panel * PANEL;
        multiply_rows({rows.data(), &stage, weights, next, 0, sums, out_stride}, count, [](auto...) {});
      }
    });
    each(count, [&](Int index) {
      winograd_output<Size>(problem, corner(index), products + index * out_stride, out_plane);
    });
  };
  // Inside a parallel region, `each` is a plain loop.
  if (by_block)
    each(blocks, convolve);
  else
    for (Int block = 0; block < blocks; ++block) convolve(block);
}

// -------------------------------------------------------------------------------------- packing

// In the order of ALGORITHMS in native.py.
enum Algorithm { DIRECT, DEPTHWISE, WINOGRAD2, WINOGRAD4 };

// Interleaves PANEL filters, from [filter, channel, tap] to [tap, channel, PANEL].
void pack_panel(const Tensor& weight, Int panel, float* to) {
  const Int channels = weight.size(1), taps = weight.size(2) * weight.size(3), depth = channels * taps;
  const Int count = std::min(PANEL, weight.size(0) - panel * PANEL);
  const float* from = weight.const_data_ptr<float>() + panel * PANEL * depth;
  if (count < PANEL) std::fill_n(to, depth * PANEL, 0.f);
  for (Int channel = 0; channel < channels; ++channel)
    for (Int tap = 0; tap < taps; ++tap, ++from)
      for (Int filter = 0; filter < count; ++filter)
        to[(tap * channels + channel) * PANEL + filter] = from[filter * depth];
}

template <int Size>
Tensor pack_winograd(const Tensor& weight) {
  constexpr int PATCH = Size + 2;
  const Int panels = ceil_div(weight.size(0), PANEL), span = weight.size(1) * PANEL;
  Tensor packed = at::empty({PATCH * PATCH, panels, span}, weight.options());
  float* to = packed.mutable_data_ptr<float>();
  each(panels, [&](Int panel) {
    float* taps = scratch<0>((9 + PATCH * PATCH) * (span + 16));
    float* points = taps + 9 * span;
    pack_panel(weight, panel, taps);
    for (Int at = 0; at < span; at += LANES)
      transform<3, PATCH, Winograd<Size>::weight>(
          [&](int y, int x) { return Vec::loadu(taps + (y * 3 + x) * span + at); },
          [&](int y, int x, Vec value) { value.store(points + (y * PATCH + x) * (span + 16) + at); });
    for (Int point = 0; point < PATCH * PATCH; ++point)
      std::copy_n(points + point * (span + 16), span, to + (point * panels + panel) * span);
  });
  return packed;
}

Tensor pack_depthwise(const Tensor& weight) {
  const Int channels = weight.size(0), taps = weight.size(2) * weight.size(3);
  const Int stride = ceil_div(channels, LANES) * LANES;
  Tensor packed = at::empty({taps, stride}, weight.options());
  const float* from = weight.const_data_ptr<float>();
  float* to = packed.mutable_data_ptr<float>();
  for (Int tap = 0; tap < taps; ++tap)
    for (Int c = 0; c < stride; ++c) *to++ = c < channels ? from[c * taps + tap] : 0.f;
  return packed;
}

Tensor pack(const Tensor& given, int64_t algorithm) {
  const Tensor weight = (given.dim() == 2 ? given.unsqueeze(2).unsqueeze(3) : given).contiguous();
  if (algorithm == DEPTHWISE) return pack_depthwise(weight);
  if (algorithm == WINOGRAD2) return pack_winograd<2>(weight);
  if (algorithm == WINOGRAD4) return pack_winograd<4>(weight);
  const Int panels = ceil_div(weight.size(0), PANEL), span = weight.numel() / weight.size(0) * PANEL;
  Tensor packed = at::empty({panels, span}, weight.options());
  float* to = packed.mutable_data_ptr<float>();
  each(panels, [&](Int panel) { pack_panel(weight, panel, to + panel * span); });
  return packed;
}

// ---------------------------------------------------------------------------------- entry point

Tensor run(const Image& in, const Tensor& packed, const std::optional<Tensor>& bias,
           const std::optional<Tensor>& residual, Algorithm algorithm, Activation activation,
           const Window& window, Int height, Int width, at::IntArrayRef shape) {
  Tensor result = at::empty(shape, packed.options());
  const Tensor extra = residual ? residual->contiguous() : Tensor();
  TORCH_CHECK(!residual || extra.numel() == result.numel(), "the residual has another size");
  if (result.numel() == 0) return result;
  const Output out = {result.mutable_data_ptr<float>(),
                      bias ? bias->const_data_ptr<float>() : nullptr,
                      residual ? extra.const_data_ptr<float>() : nullptr, shape.back(), activation};
  static constexpr std::array by_algorithm = {direct, depthwise, winograd<2>, winograd<4>};
  by_algorithm.at(algorithm)({in, packed.const_data_ptr<float>(), window, height, width, out});
  return result;
}

// `settings` holds the algorithm, the activation, the output channels, and then the Window.
Tensor convolve(const Tensor& given, const Tensor& packed, const std::optional<Tensor>& bias,
                const std::optional<Tensor>& residual, at::IntArrayRef settings) {
  const Tensor x = given.contiguous();
  const Image in = {x.const_data_ptr<float>(), x.size(0), x.size(1), x.size(2), x.size(3)};
  Window w;
  std::memcpy(&w, settings.slice(3, 8).data(), sizeof w);
  const Int height = (in.height + 2 * w.pad_y - w.dilation_y * (w.height - 1) - 1) / w.stride_y + 1;
  const Int width = (in.width + 2 * w.pad_x - w.dilation_x * (w.width - 1) - 1) / w.stride_x + 1;
  return run(in, packed, bias, residual, Algorithm(settings[0]), Activation(settings[1]), w, height,
             width, {in.batch, height, width, settings[2]});
}

Tensor linear(const Tensor& given, const Tensor& packed, const std::optional<Tensor>& bias,
              const std::optional<Tensor>& residual, int64_t activation, int64_t features) {
  const Tensor x = given.contiguous();
  const Image in = {x.const_data_ptr<float>(), 1, 1, x.numel() / x.size(-1), x.size(-1)};
  at::DimVector shape(x.sizes());
  shape.back() = features;
  return run(in, packed, bias, residual, DIRECT, Activation(activation), {1, 1, 1, 1, 0, 0, 1, 1}, 1,
             in.width, shape);
}

}  // namespace

TORCH_LIBRARY_IMPL(prunus, CPU, library) {
  library.impl("pack", pack);
  library.impl("convolve", convolve);
  library.impl("linear", linear);
}
