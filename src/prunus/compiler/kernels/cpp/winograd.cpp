// 3 x 3 convolutions in 2.25 or 4 times fewer multiplications.

namespace {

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
  by_vectors(in.channels, channels);
}

template <int Size>
void winograd_output(const Problem& problem, Corner at, const float* from, Int plane) {
  constexpr int PATCH = Size + 2;
  const Int channels = problem.out.channels, stride = whole_vectors(channels);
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
  const Int patches = problem.in.batch * down * across, threads = free_threads();
  const Int in_stride = whole_vectors(depth), out_stride = panels * PANEL;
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
      winograd_input<Size>(problem, corner(index), zeros.data(), inputs + index * in_stride,
                           in_plane);
    });
    each(POINTS, [&](Int point) {
      std::array<const float*, MOST> rows;
      for (Int row = 0; row < count; ++row) rows[row] = inputs + point * in_plane + row * in_stride;
      for (Int panel = 0; panel < panels; ++panel) {
        const float* weights = problem.weights + (point * panels + panel) * depth * PANEL;
        const float* next = weights + depth * PANEL;
        float* sums = products + point * out_plane + panel * PANEL;
        const Int width = std::min(PANEL, problem.out.channels - panel * PANEL);
        multiply_rows({rows.data(), &stage, weights, next, 0, sums, out_stride, width}, count);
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

template <int Size>
Tensor pack_winograd(const Tensor& weight) {
  constexpr int PATCH = Size + 2;
  const Int panels = ceil_div(weight.size(0), PANEL), span = weight.size(1) * PANEL;
  Tensor packed = new_weight({PATCH * PATCH, panels, span});
  float* to = packed.mutable_data_ptr<float>();
  each(panels, [&](Int panel) {
    float* taps = scratch<0>((9 + PATCH * PATCH) * (span + 16));
    float* points = taps + 9 * span;
    pack_panel(weight, panel, taps);
    for (Int at = 0; at < span; at += LANES)
      transform<3, PATCH, Winograd<Size>::weight>(
          [&](int y, int x) { return Vec::loadu(taps + (y * 3 + x) * span + at); },
          [&](int y, int x, Vec value) {
            value.store(points + (y * PATCH + x) * (span + 16) + at);
          });
    for (Int point = 0; point < PATCH * PATCH; ++point)
      std::copy_n(points + point * (span + 16), span, to + (point * panels + panel) * span);
  });
  return packed;
}

}  // namespace
