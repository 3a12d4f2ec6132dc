// Applies the bias, a residual and an activation before a result leaves the cache.

namespace {

// In the order of ACTIVATIONS in layers.py.
enum Activation { NONE, RELU, RELU6, HARDSWISH, SILU, GELU, GELU_TANH, HARDSIGMOID, SIGMOID };

INLINE Vec times_sigmoid(Vec x, Vec of) {
  return x / (Vec(1.f) + power_of_two(at::vec::clamp(of * Vec(-LOG2_E), Vec(-127.f), Vec(128.f))));
}

// A minimax fit of the logarithm of the normal distribution's tail, good to 6e-7 in the result.
INLINE Vec gelu(Vec x) {
  const Vec size = at::vec::clamp_max(x.abs(), Vec(6.f));
  const Vec tail = power_of_two(polynomial(
      size, {-4.957317306e-4f, 7.253098386e-3f, -5.22813513e-2f, -0.4594598678f, -1.151047036f, -1}));
  return at::vec::fnmadd(size, tail, at::vec::clamp_min(x, Vec(0.f)));
}

template <Activation Kind>
INLINE Vec activate(Vec x) {
  const Vec zero(0.f), six(6.f);
  if (Kind == RELU) return at::vec::clamp_min(x, zero);
  if (Kind == RELU6) return at::vec::clamp(x, zero, six);
  if (Kind == HARDSWISH) return x * at::vec::clamp(x + Vec(3.f), zero, six) * Vec(1.f / 6);
  if (Kind == HARDSIGMOID) return at::vec::clamp(x + Vec(3.f), zero, six) * Vec(1.f / 6);
  if (Kind == SIGMOID) return times_sigmoid(Vec(1.f), x);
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
        &Output::finish_as<GELU_TANH>, &Output::finish_as<HARDSIGMOID>,
        &Output::finish_as<SIGMOID>};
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
      if (count == PANEL) {
        UNROLL for (int v = 0; v < VECS; ++v) step(v * LANES, LANES);
      } else {
        by_vectors(count, step);
      }
    }
  }

  // Whether the activation is simple enough to apply to a whole tile without leaving registers.
  bool is_light() const { return activation <= HARDSWISH; }

  template <int Rows, int Vecs>
  INLINE void finish_light(Register (&sum)[Rows][Vecs], Int pixel, Int channel) const {
    const auto [to, offset, extra, width, kind] = *this;
    const Int first = pixel * width + channel;
    const auto all = [&](const auto& change) __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int v = 0; v < Vecs; ++v) sum[r][v] = change(Vec(sum[r][v]), r, v * LANES);
    };
    if (offset) all([&](Vec x, int, Int c) { return x + Vec::loadu(offset + channel + c); });
    if (extra)
      all([&](Vec x, int r, Int c) { return x + Vec::loadu(extra + first + r * width + c); });
    if (kind == RELU) all([](Vec x, int, Int) { return activate<RELU>(x); });
    if (kind == RELU6) all([](Vec x, int, Int) { return activate<RELU6>(x); });
    if (kind == HARDSWISH) all([](Vec x, int, Int) { return activate<HARDSWISH>(x); });
    all([&](Vec x, int r, Int c) { return x.store(to + first + r * width + c), x; });
  }

  // The processor does not foresee visits that are a whole row apart.
  INLINE void prefetch(Int pixel, Int channel) const {
    UNROLL for (Int at = 0; at < ROWS * PANEL; at += 16) {
      const Int place = (pixel + at / PANEL) * channels + channel + at % PANEL;
      __builtin_prefetch(data + place, 1);
      if (residual) __builtin_prefetch(residual + place);
    }
  }
};

}  // namespace
