// Convolutions in which each channel has a filter of its own.

namespace {

// Weights are [y, x, channel], with the channels filled up to whole vectors.
Tensor pack_depthwise(const Tensor& weight) {
  const Int channels = weight.size(0), taps = weight.size(2) * weight.size(3);
  const Int stride = whole_vectors(channels);
  Tensor packed = new_weight({taps, stride});
  const float* from = weight.const_data_ptr<float>();
  float* to = packed.mutable_data_ptr<float>();
  for (Int tap = 0; tap < taps; ++tap)
    for (Int c = 0; c < stride; ++c) *to++ = c < channels ? from[c * taps + tap] : 0.f;
  return packed;
}

// Some taps of one row of the filter, and the evenly spaced pixels that they slide over.
struct Line {
  const float *pixels, *weights;
  uint32_t inside;  // a bit for each pixel: the others are padding
};

// Sums `Pixels` neighbouring outputs. Each input is loaded once for all the taps that use it.
template <int Taps, int Stride, int Pixels>
void slide(const Line* lines, const Line* end, Int step, const Output& out, Int pixel, Int count) {
  const Int stride = whole_vectors(out.channels);
  by_vectors(out.channels, [&](Int c, Int left) __attribute__((always_inline)) {
    Register sum[Pixels][1] = {};
    for (const Line* line = lines; line != end; ++line) {
      Register weight[Taps];
      UNROLL for (int t = 0; t < Taps; ++t) weight[t] = Vec::loadu(line->weights + t * stride + c);
      const float* from = line->pixels + c;
      const uint32_t inside = line->inside;
      UNROLL for (int x = 0; x < (Pixels - 1) * Stride + Taps; ++x, from += step) {
        if (__builtin_expect(!(inside >> x & 1), 0)) continue;
        const Vec value = load(from, left);
        UNROLL for (int p = 0; p < Pixels; ++p)
          if (const int t = x - p * Stride; t >= 0 && t < Taps)
            sum[p][0] = at::vec::fmadd(value, Vec(weight[t]), Vec(sum[p][0]));
      }
    }
    if (count == Pixels && left == LANES && out.is_light()) return out.finish_light(sum, pixel, c);
    float sums[Pixels * LANES];
    UNROLL for (int p = 0; p < Pixels; ++p) Vec(sum[p][0]).store(sums + p * LANES);
    out.finish(sums, LANES, pixel, count, c, left);
  });
}

// With one tap to a line, this serves any window.
template <int Taps, int Stride, int Pixels>
void depthwise_rows(const Problem& problem) {
  constexpr int SPAN = (Pixels - 1) * Stride + Taps;
  const Image& in = problem.in;
  const Window& window = problem.window;
  const Int gap = window.stride_x / Stride, stride = whole_vectors(in.channels);
  at::parallel_for(0, in.batch * problem.height, 1, [&](Int begin, Int end) {
    std::vector<Line> lines(window.height * window.width);
    for (Int row = begin; row < end; ++row) {
      const Int n = row / problem.height, top = row % problem.height * window.stride_y;
      for (Int x = 0; x < problem.width; x += Pixels) {
        Line* next = lines.data();
        for (Int tap = 0; tap < window.width; tap += Taps) {
          const Int left = x * window.stride_x - window.pad_x + tap * window.dilation_x;
          uint32_t inside = -1;
          if (left < 0 || left + (SPAN - 1) * gap >= in.width)
            for (int i = 0; i < SPAN; ++i) inside ^= uint32_t(!in.has(0, left + i * gap)) << i;
          for (Int k = 0; k < window.height; ++k)
            if (const Int y = top - window.pad_y + k * window.dilation_y; in.has(y, 0))
              *next++ = {in.at(n, y, left), problem.weights + (k * window.width + tap) * stride,
                         inside};
        }
        slide<Taps, Stride, Pixels>(lines.data(), next, gap * in.channels, problem.out,
                                    row * problem.width + x,
                                    std::min<Int>(Pixels, problem.width - x));
      }
    }
  });
}

template <int Pixels>
void depthwise_by(const Problem& problem) {
  const Window& window = problem.window;
  const auto is = [&](Int taps, Int stride) {
    return window.width == taps && window.stride_x == stride && window.dilation_x == 1;
  };
  if (is(3, 1)) return depthwise_rows<3, 1, Pixels>(problem);
  if (is(3, 2)) return depthwise_rows<3, 2, Pixels>(problem);
  if (is(5, 1)) return depthwise_rows<5, 1, Pixels>(problem);
  if (is(5, 2)) return depthwise_rows<5, 2, Pixels>(problem);
  if (is(7, 1)) return depthwise_rows<7, 1, Pixels>(problem);
  depthwise_rows<1, 1, Pixels>(problem);
}

void depthwise(const Problem& problem) {
  const bool sevens_fit = ceil_div(problem.width, 7) * 7 < ceil_div(problem.width, 8) * 8;
  sevens_fit ? depthwise_by<7>(problem) : depthwise_by<8>(problem);
}

}  // namespace
