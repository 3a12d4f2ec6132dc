// Group normalisation of channels-last images, with the activation that follows it.

namespace {

constexpr Int SPAN = 128;  // pixels that are summed in float32 before the sums move to float64

// The sums of a span's distances, and squared distances, from its first pixel.
void sum_span(const float* from, Int pixels, Int channels, float* sums, float* squares) {
  by_vectors(channels, [&](Int c, Int left) __attribute__((always_inline)) {
    const Vec origin = load(from + c, left);
    Register sum = {}, square = {};
    for (Int pixel = 1; pixel < pixels; ++pixel) {
      const Vec distance = load(from + pixel * channels + c, left) - origin;
      sum = Vec(sum) + distance;
      square = at::vec::fmadd(distance, distance, Vec(square));
    }
    Vec(sum).store(sums + c), Vec(square).store(squares + c);
  });
}

Tensor group_norm(const Tensor& given, const std::optional<Tensor>& weight,
                  const std::optional<Tensor>& bias, int64_t groups, double eps,
                  int64_t activation) {
  const Tensor x = given.contiguous();
  const Int batch = x.size(0), area = x.size(1) * x.size(2), channels = x.size(3);
  const Int spans = ceil_div(area, SPAN), stride = whole_vectors(channels),
            members = channels / groups;
  Tensor result = new_result(x.sizes());
  const float* data = x.const_data_ptr<float>();
  float* partial = scratch<0>(2 * stride * batch * (spans + 1));
  float* affine = partial + 2 * stride * batch * spans;
  const auto start = [&](Int task) { return task / spans * area + task % spans * SPAN; };
  const auto pixels = [&](Int task) { return std::min(SPAN, area - task % spans * SPAN); };

  each(batch * spans, [&](Int task) {
    float* sums = partial + 2 * stride * task;
    sum_span(data + start(task) * channels, pixels(task), channels, sums, sums + stride);
  });
  each(batch * groups, [&](Int index) {
    const Int n = index / groups, first = index % groups * members;
    double sum = 0, square = 0;
    for (Int task = n * spans; task < (n + 1) * spans; ++task)
      for (Int c = first; c < first + members; ++c) {
        const double origin = data[start(task) * channels + c],
                     own = partial[2 * stride * task + c];
        sum += own + pixels(task) * origin;
        square +=
            partial[2 * stride * task + stride + c] + origin * (2 * own + pixels(task) * origin);
      }
    const double mean = sum / (area * members), variance = square / (area * members) - mean * mean;
    const double inverse = 1 / std::sqrt(std::max(variance, 0.0) + eps);
    for (Int c = first; c < first + members; ++c) {
      const double scale = weight ? inverse * weight->const_data_ptr<float>()[c] : inverse;
      affine[2 * stride * n + c] = scale;
      affine[2 * stride * n + stride + c] =
          (bias ? bias->const_data_ptr<float>()[c] : 0) - mean * scale;
    }
  });
  float* to = result.mutable_data_ptr<float>();
  each(batch * spans, [&](Int task) {
    const float* scale = affine + 2 * stride * (task / spans);
    const Output out = {to, scale + stride, nullptr, channels, Activation(activation)};
    float* scaled = scratch<1>(stride);
    for (Int pixel = start(task), end = pixel + pixels(task); pixel < end; ++pixel) {
      by_vectors(channels, [&](Int c, Int left) {
        (load(data + pixel * channels + c, left) * Vec::loadu(scale + c)).store(scaled + c);
      });
      out.finish(scaled, stride, pixel, 1, 0, channels);
    }
  });
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(prunus, CPU, library) { library.impl("group_norm", group_norm); }
