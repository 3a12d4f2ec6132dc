// Direct convolutions of channels-last images. A linear layer is a 1 x 1 one.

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

  static Window of(at::IntArrayRef numbers) {
    Window window;
    std::memcpy(&window, numbers.slice(0, 8).data(), sizeof window);
    return window;
  }

  bool is_pointwise() const { return height * width * stride_y * stride_x == 1 && !pad_y && !pad_x; }
  Int reach_y() const { return (height - 1) * dilation_y + 1; }
  Int reach_x() const { return (width - 1) * dilation_x + 1; }
  // The output's height and width, from the input's.
  Int steps_y(Int size) const { return (size + 2 * pad_y - reach_y()) / stride_y + 1; }
  Int steps_x(Int size) const { return (size + 2 * pad_x - reach_x()) / stride_x + 1; }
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

// The copy is as large as the input, which is too much for a thread to keep as scratch.
Image padded(const Image& in, Int pad_y, Int pad_x, c10::DataPtr& memory) {
  const Int height = in.height + 2 * pad_y, width = in.width + 2 * pad_x,
            line = width * in.channels;
  memory = Pool::shared().allocate(in.batch * height * line * sizeof(float));
  float* data = static_cast<float*>(memory.get());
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

// One pixel only waits for memory, which delivers several streams faster than one.
template <int Streams>
void multiply_pixel(const Problem& problem, Int panel) {
  const Int depth = problem.in.channels, channel = panel * PANEL;
  const float* weights = problem.weights + channel * depth;
  Register sum[Streams * VECS] = {};
  for (Int k = 0; k < depth; ++k, weights += PANEL) {
    const Vec value(problem.in.data[k]);
    UNROLL for (int v = 0; v < Streams * VECS; ++v) {
      const Vec weight = Vec::loadu(weights + v / VECS * depth * PANEL + v % VECS * LANES);
      sum[v] = at::vec::fmadd(value, weight, Vec(sum[v]));
    }
  }
  float sums[Streams * PANEL];
  UNROLL for (int v = 0; v < Streams * VECS; ++v) Vec(sum[v]).store(sums + v * LANES);
  const Output& out = problem.out;
  out.finish(sums, 0, 0, 1, channel, std::min(Streams * PANEL, out.channels - channel));
}

void one_pixel(const Problem& problem) {
  static constexpr std::array by_streams = {multiply_pixel<1>, multiply_pixel<2>, multiply_pixel<3>,
                                            multiply_pixel<4>};
  const Int panels = ceil_div(problem.out.channels, PANEL);
  const Int enough = ceil_div(L2_FLOATS / 8, problem.in.channels * PANEL);
  at::parallel_for(0, panels, enough, [&](Int begin, Int end) {
    for (Int panel = begin; panel < end; panel += 4)
      by_streams[std::min<Int>(4, end - panel) - 1](problem, panel);
  });
}

// Weights are [panel, y, x, input channel, PANEL]. A task is some pixels by some panels.
void direct(const Problem& problem) {
  const Window& window = problem.window;
  const Output& out = problem.out;
  if (window.is_pointwise() && problem.in.batch * problem.height * problem.width == 1)
    return one_pixel(problem);
  const bool pad = window.pad_y || window.pad_x;
  c10::DataPtr memory;
  const Image in = pad ? padded(problem.in, window.pad_y, window.pad_x, memory) : problem.in;
  const std::vector<Stage> stages = stages_of(runs_of(window, in));
  const Int depth = stages.back().start + stages.back().depth;
  const Int pixels = in.batch * problem.height * problem.width;
  const Int panels = ceil_div(out.channels, PANEL), threads = free_threads();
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

}  // namespace
