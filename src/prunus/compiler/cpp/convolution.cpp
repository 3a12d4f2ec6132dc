// Direct and depthwise convolutions of channels-last images. A linear layer is a 1 x 1 one.

namespace {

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

// Walks over the output's pixels, and gives the start of each one's window in a padded image.
struct Cursor {
  const Problem& problem;
  const Image& in;
  Int n, y, x;

  Cursor(const Problem& problem, const Image& in, Int pixel)
      : problem(problem), in(in), n(pixel / problem.width / problem.height),
        y(pixel / problem.width % problem.height), x(pixel % problem.width) {}

  INLINE const float* next() {
    const float* start = in.at(n, y * problem.window.stride_y, x * problem.window.stride_x);
    if (++x == problem.width) x = 0, ++y;
    if (y == problem.height) y = 0, ++n;
    return start;
  }
};

// Copies row `y` of an image with zeros on both sides, or only zeros if there is no such row.
void pad_row(const Image& in, Int n, Int y, Int pad_x, float* to) {
  const Int margin = pad_x * in.channels, length = in.width * in.channels;
  if (!in.has(y, 0)) return void(std::fill_n(to, length + 2 * margin, 0.f));
  std::fill_n(to, margin, 0.f);
  std::copy_n(in.at(n, y, 0), length, to + margin);
  std::fill_n(to + margin + length, margin, 0.f);
}

Image padded(const Image& in, Int pad_y, Int pad_x) {
  const Int height = in.height + 2 * pad_y, width = in.width + 2 * pad_x,
            line = width * in.channels;
  float* data = scratch<0>(in.batch * height * line);
  each(in.batch * height, [&](Int row) {
    pad_row(in, row / height, row % height - pad_y, pad_x, data + row * line);
  });
  return {data, in.batch, height, width, in.channels};
}

// Interleaves PANEL filters, from [filter, channel, tap] to [tap, channel, PANEL].
void pack_panel(const Tensor& weight, Int panel, float* to) {
  const Int channels = weight.size(1), taps = weight.size(2) * weight.size(3),
            depth = channels * taps;
  const Int count = std::min(PANEL, weight.size(0) - panel * PANEL);
  const float* from = weight.const_data_ptr<float>() + panel * PANEL * depth;
  if (count < PANEL) std::fill_n(to, depth * PANEL, 0.f);
  for (Int channel = 0; channel < channels; ++channel)
    for (Int tap = 0; tap < taps; ++tap, ++from)
      for (Int filter = 0; filter < count; ++filter)
        to[(tap * channels + channel) * PANEL + filter] = from[filter * depth];
}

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
  const bool pad = window.pad_y || window.pad_x;
  const Image in = pad ? padded(problem.in, window.pad_y, window.pad_x) : problem.in;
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
    const Int part = task / blocks, begin = panels * part / parts,
              end = panels * (part + 1) / parts;
    std::array<const float*, 33 * ROWS> rows;
    Cursor cursor(problem, in, first);
    for (Int row = 0; row < count; ++row) rows[row] = cursor.next();
    const Int spacing = stages.size() > 1 ? count * PANEL : 0;
    float* sums = scratch<1>((end - begin) * spacing + count * PANEL);
    for (const Stage& stage : stages)
      for (Int panel = begin; panel < end; ++panel) {
        const bool last = &stage == &stages.back();
        const float* weights = problem.weights + (panel * depth + stage.start) * PANEL;
        const Int restart = begin * depth + (last ? 0 : stage.start + stage.depth);
        const float* next =
            panel + 1 < end ? weights + depth * PANEL : problem.weights + restart * PANEL;
        const Int channel = panel * PANEL, width = std::min(PANEL, out.channels - channel);
        multiply_rows({rows.data(), &stage, weights, next, 0, sums + (panel - begin) * spacing,
                       PANEL, width, last ? &out : nullptr, first, channel},
                      count);
      }
  });
}

Tensor pack_depthwise(const Tensor& weight) {
  const Int channels = weight.size(0), taps = weight.size(2) * weight.size(3);
  const Int stride = whole_vectors(channels);
  Tensor packed = at::empty({taps, stride}, weight.options());
  const float* from = weight.const_data_ptr<float>();
  float* to = packed.mutable_data_ptr<float>();
  for (Int tap = 0; tap < taps; ++tap)
    for (Int c = 0; c < stride; ++c) *to++ = c < channels ? from[c * taps + tap] : 0.f;
  return packed;
}

// Weights are [y, x, channel], with the channels filled up to whole vectors.
void depthwise_band(const Problem& problem, const Image& in, Int pixel, Int count) {
  constexpr int PIXELS = 8;
  const Window& window = problem.window;
  const Output out = problem.out;
  const Int channels = in.channels, stride = whole_vectors(channels);
  std::vector<Int> taps;
  for (Int y = 0; y < window.height; ++y)
    for (Int x = 0; x < window.width; ++x)
      taps.push_back((y * window.dilation_y * in.width + x * window.dilation_x) * channels);
  Cursor cursor(problem, in, 0);
  for (const Int end = pixel + count; pixel < end; pixel += PIXELS) {
    const Int pixels = std::min<Int>(PIXELS, end - pixel);
    const float* from[PIXELS];
    UNROLL for (int p = 0; p < PIXELS; ++p) from[p] = p < pixels ? cursor.next() : from[0];
    // The tail reads past the last channel: into the next pixel, or the scratch memory's margin.
    for (Int c = 0; c < channels; c += LANES) {
      Register sum[PIXELS][1] = {};
      const float* weights = problem.weights + c;
      for (const Int tap : taps) {
        const Vec weight = Vec::loadu(weights);
        weights += stride;
        UNROLL for (int p = 0; p < PIXELS; ++p)
          sum[p][0] = at::vec::fmadd(Vec::loadu(from[p] + tap + c), weight, Vec(sum[p][0]));
      }
      if (pixels == PIXELS && c + LANES <= channels && out.is_light()) {
        out.finish_light(sum, pixel, c);
      } else {
        float sums[PIXELS * LANES];
        UNROLL for (int p = 0; p < PIXELS; ++p) Vec(sum[p][0]).store(sums + p * LANES);
        problem.out.finish(sums, LANES, pixel, pixels, c, std::min(LANES, channels - c));
      }
    }
  }
}

// Pads a band of rows at a time, so that the padded copy never leaves the cache.
void depthwise(const Problem& problem) {
  const Image& in = problem.in;
  const Window& window = problem.window;
  const Int width = in.width + 2 * window.pad_x, line = width * in.channels;
  const Int rows = std::max(L2_FLOATS / 2 / line / window.stride_y, 2 * window.height);
  const Int share = ceil_div(at::get_num_threads(), in.batch);
  const Int bands = std::min(ceil_div(problem.height, rows * share) * share, problem.height);
  each(in.batch * bands, [&](Int task) {
    const Int n = task / bands, first = problem.height * (task % bands) / bands;
    const Int count = problem.height * (task % bands + 1) / bands - first;
    const Int height = (count - 1) * window.stride_y + (window.height - 1) * window.dilation_y + 1;
    float* band = scratch<0>(height * line);
    for (Int y = 0; y < height; ++y)
      pad_row(in, n, first * window.stride_y - window.pad_y + y, window.pad_x, band + y * line);
    depthwise_band(problem, {band, 1, height, width, in.channels},
                   (n * problem.height + first) * problem.width, count * problem.width);
  });
}

}  // namespace
