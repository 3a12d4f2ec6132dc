// The operators for convolutions.

namespace {

// In the order of ALGORITHMS in native.py.
enum Algorithm { DIRECT, DEPTHWISE, WINOGRAD2, WINOGRAD4 };

Tensor pack(const Tensor& given, int64_t algorithm) {
  const Tensor weight = given.contiguous();
  if (algorithm == DEPTHWISE) return pack_depthwise(weight);
  if (algorithm == WINOGRAD2) return pack_winograd<2>(weight);
  if (algorithm == WINOGRAD4) return pack_winograd<4>(weight);
  const Int panels = ceil_div(weight.size(0), PANEL),
            span = weight.numel() / weight.size(0) * PANEL;
  Tensor packed = new_weight({panels, span});
  float* to = packed.mutable_data_ptr<float>();
  each(panels, [&](Int panel) { pack_panel(weight, panel, to + panel * span); });
  return packed;
}

// One layer's operands. `settings` has the algorithm, the activation, the channels and the Window.
struct Layer {
  const float *weights, *bias;
  Algorithm algorithm;
  Activation activation;
  Int channels;
  Window window;

  Layer(const Tensor& packed, const std::optional<Tensor>& bias, at::IntArrayRef settings)
      : weights(packed.const_data_ptr<float>()),
        bias(bias ? bias->const_data_ptr<float>() : nullptr),
        algorithm(Algorithm(settings[0])), activation(Activation(settings[1])),
        channels(settings[2]), window(Window::of(settings.slice(3))) {}

  std::array<Int, 4> shape(const Image& in) const {
    return {in.batch, window.steps_y(in.height), window.steps_x(in.width), channels};
  }

  void run(const Image& in, Int height, float* to, const float* residual = nullptr) const {
    static constexpr std::array by_algorithm = {direct, depthwise, winograd<2>, winograd<4>};
    const Output out = {to, bias, residual, channels, activation};
    by_algorithm.at(algorithm)({in, weights, window, height, shape(in)[2], out});
  }
};

Image image_of(const Tensor& x) {
  return {x.const_data_ptr<float>(), x.size(0), x.size(1), x.size(2), x.size(3)};
}

Tensor apply(const Layer& layer, const Image& in, const std::optional<Tensor>& residual,
             at::IntArrayRef shape) {
  Tensor result = new_result(shape);
  const Tensor extra = residual ? residual->contiguous() : Tensor();
  TORCH_CHECK(!residual || extra.numel() == result.numel(), "the residual has another size");
  if (result.numel() > 0)
    layer.run(in, layer.shape(in)[1], result.mutable_data_ptr<float>(),
              residual ? extra.const_data_ptr<float>() : nullptr);
  return result;
}

Tensor convolve(const Tensor& given, const Tensor& packed, const std::optional<Tensor>& bias,
                const std::optional<Tensor>& residual, at::IntArrayRef settings) {
  const Tensor x = given.contiguous();
  const Layer layer(packed, bias, settings);
  return apply(layer, image_of(x), residual, layer.shape(image_of(x)));
}

// Whether the wide image between a pointwise and a depthwise layer would leave the cache.
bool is_worth_bands(const Layer& first, const Layer& second, const Tensor& x) {
  return first.algorithm == DIRECT && first.window.is_pointwise() &&
         second.algorithm == DEPTHWISE && x.numel() / x.size(3) * first.channels > L2_FLOATS;
}

// Runs both on a band of rows at a time. The rows that two bands share are moved, not made again.
Tensor in_bands(const Layer& first, const Layer& second, const Tensor& given) {
  const Tensor x = given.contiguous();
  const Image in = image_of(x);
  const Window& window = second.window;
  const auto shape = second.shape(in);
  const Int height = shape[1], line = in.width * first.channels;
  const Int band = std::max<Int>((L2_FLOATS / line - window.reach_y()) / window.stride_y + 1, 4);
  Tensor result = new_result(shape);
  float* to = result.mutable_data_ptr<float>();
  at::parallel_for(0, in.batch * height, 1, [&](Int row, Int end) {
    float* wide = scratch<2>(((band - 1) * window.stride_y + window.reach_y()) * line);
    for (Int count, from = 0, until = 0; row < end; row += count) {
      const Int n = row / height, y = row % height, top = y * window.stride_y - window.pad_y;
      count = std::min({band, height - y, end - row});
      const Int low = std::clamp<Int>(top, 0, in.height);
      const Int high =
          std::clamp(top + (count - 1) * window.stride_y + window.reach_y(), low, in.height);
      const Int kept = y > 0 ? std::max<Int>(until - low, 0) : 0;
      if (kept) std::memmove(wide, wide + (low - from) * line, kept * line * sizeof(float));
      from = low, until = high;
      if (const Int fresh = high - low - kept; fresh > 0)
        first.run({in.at(n, low + kept, 0), 1, fresh, in.width, in.channels}, fresh,
                  wide + kept * line);
      Layer shifted = second;
      shifted.window.pad_y = low - top;
      shifted.run({wide, 1, high - low, in.width, first.channels}, count,
                  to + row * shape[2] * shape[3]);
    }
  });
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(prunus, CPU, library) {
  library.impl("pack", pack);
  library.impl("convolve", convolve);
}
