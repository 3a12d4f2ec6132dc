// The operators for convolutions and linear layers.

namespace {

// In the order of ALGORITHMS in native.py.
enum Algorithm { DIRECT, DEPTHWISE, WINOGRAD2, WINOGRAD4 };

Tensor pack(const Tensor& given, int64_t algorithm) {
  const Tensor weight = (given.dim() == 2 ? given.unsqueeze(2).unsqueeze(3) : given).contiguous();
  if (algorithm == DEPTHWISE) return pack_depthwise(weight);
  if (algorithm == WINOGRAD2) return pack_winograd<2>(weight);
  if (algorithm == WINOGRAD4) return pack_winograd<4>(weight);
  const Int panels = ceil_div(weight.size(0), PANEL),
            span = weight.numel() / weight.size(0) * PANEL;
  Tensor packed = at::empty({panels, span}, weight.options());
  float* to = packed.mutable_data_ptr<float>();
  each(panels, [&](Int panel) { pack_panel(weight, panel, to + panel * span); });
  return packed;
}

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
  return run(in, packed, bias, residual, DIRECT, Activation(activation), {1, 1, 1, 1, 0, 0, 1, 1},
             1, in.width, shape);
}

}  // namespace

TORCH_LIBRARY_IMPL(prunus, CPU, library) {
  library.impl("pack", pack);
  library.impl("convolve", convolve);
  library.impl("linear", linear);
}
