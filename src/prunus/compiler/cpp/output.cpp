// Applies the bias, a residual and an activation before a result leaves the cache.

namespace {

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
