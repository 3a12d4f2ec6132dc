// The operators for linear layers and convolutions whose weights have 8 or 4 bits.

namespace {

Int whole_dots(Int bytes) { return ceil_div(bytes, DOT_BYTES) * DOT_BYTES; }

// A LoRA cannot be added into integers. `down` is [column, rank] and `up` is [rank, output].
std::optional<Tensor> with_low_rank(const std::optional<Tensor>& residual, const Tensor& x,
                                    const Tensor& down, const Tensor& up) {
  if (down.size(1) == 0) return residual;
  const Tensor update = x.matmul(down).matmul(up);
  return residual ? update.add(*residual) : update;
}

Tensor add_low_rank(const Tensor& sum, const Tensor& x, const Tensor& down, const Tensor& up) {
  return *with_low_rank(sum, x, down, up);
}

// Rounds each row of contiguous float32 to bytes, whose rows are `depth` apart.
void round_each_row(const Tensor& x, Int depth, char* to, float* scales) {
  const Int columns = x.size(-1);
  const float* from = x.const_data_ptr<float>();
  at::parallel_for(0, x.numel() / columns, ceil_div(GRAIN, columns), [&](Int begin, Int end) {
    for (Int row = begin; row < end; ++row)
      scales[row] = round_row(from + row * columns, columns, to + row * depth);
  });
}

void multiply_byte_rows(const Product& product, const char* rows, Int columns, const float* scales) {
  multiply_integers({product, {rows, {{0, whole_dots(columns)}}, product.depth}, scales, 1, 128});
}

// Gives the bytes, and scales that broadcast to them.
std::tuple<Tensor, Tensor> round_rows(const Tensor& x) {
  at::DimVector shape(x.sizes());
  shape.back() = 1;
  Tensor bytes = new_bytes(x.sizes()), scales = new_result(shape);
  round_each_row(widened(x), x.size(-1), writable_bytes(bytes), scales.mutable_data_ptr<float>());
  return {bytes, scales};
}

// With VNNI, two integer products take half the time of one in float32, and keep 16 bits of a row.
// Without it, weights beyond 63 would saturate.
bool takes_two_bytes(const Product& product) {
  constexpr Int DEEPEST = 1 << 16;  // of sums that fit in 32 bits
  constexpr Int FEWEST_ROWS = 33;
  return HAS_VNNI && product.rows >= FEWEST_ROWS && product.depth <= DEEPEST;
}

void multiply_two_bytes(Product product, const Tensor& x) {
  const Int rows = product.rows, columns = x.size(-1), depth = product.depth;
  const Tensor bytes = new_bytes({2 * rows, depth});
  std::vector<float> scales(2 * rows);
  const float* from = x.const_data_ptr<float>();
  char *coarse = writable_bytes(bytes), *fine = coarse + rows * depth;
  at::parallel_for(0, rows, ceil_div(GRAIN, columns), [&](Int begin, Int end) {
    for (Int row = begin; row < end; ++row)
      std::tie(scales[row], scales[rows + row]) =
          round_row_twice(from + row * columns, columns, coarse + row * depth, fine + row * depth);
  });
  const Activation activation = std::exchange(product.out.activation, NONE);
  multiply_byte_rows(product, fine, columns, scales.data() + rows);
  product.out = {product.out.data, nullptr, product.out.data, product.out.channels, activation};
  multiply_byte_rows(product, coarse, columns, scales.data());
}

Tensor linear_quantized(const Tensor& given, const Tensor& packed, const std::optional<Tensor>& bias,
                        const std::optional<Tensor>& residual, const Tensor& down, const Tensor& up,
                        int64_t activation, int64_t features, int64_t bits, bool rounds_input) {
  const Tensor x = widened(given);
  const LinearCall call(x, bias, with_low_rank(residual, x, down, up), activation, features);
  const Int columns = x.size(-1), depth = depth_of(columns, bits);
  Product product = {nullptr, call.rows, depth, bytes_of(packed), packed.size(1), call.out};
  if (call.rows > 0 && rounds_input) {
    const Tensor rounded = new_bytes({call.rows, depth});
    std::vector<float> scales(call.rows);
    char* to = writable_bytes(rounded);
    round_each_row(x, depth, to, scales.data());
    multiply_byte_rows(product, to, columns, scales.data());
  } else if (bits == 8 && takes_two_bytes(product)) {
    multiply_two_bytes(product, x);
  } else if (call.rows > 0) {
    const Tensor rows = rows_of(x, depth);
    product.x = rows.const_data_ptr<float>();
    (bits == 8 ? multiply<Int8> : multiply<Int4>)(product);
  }
  return narrowed(call.result, given.scalar_type());
}

// Takes a scale and a zero point.
Grid grid_of(const Tensor& pair) {
  return {pair.const_data_ptr<float>()[0], int32_t(pair.const_data_ptr<float>()[1]) + 128};
}

Tensor new_scales(Int batch, const Grid& grid) {
  Tensor scales = new_result({batch});
  std::fill_n(scales.mutable_data_ptr<float>(), batch, grid.scale);
  return scales;
}

// Gives channels-last float32 as bytes, and a scale for each image.
std::tuple<Tensor, Tensor> round_images(const Tensor& given, const Tensor& pair) {
  const Tensor x = given.contiguous();
  const Grid grid = grid_of(pair);
  Tensor bytes = new_bytes(x.sizes()), scales = new_scales(x.size(0), grid);
  const Int height = x.size(1), line = x.size(2) * x.size(3);
  const float* from = x.const_data_ptr<float>();
  char* to = writable_bytes(bytes);
  float* by_image = scales.mutable_data_ptr<float>();
  at::parallel_for(0, x.size(0) * height, ceil_div(GRAIN, line + 1), [&](Int begin, Int end) {
    Rounder rounder(grid.scale, grid.zero);
    for (Int y = begin; y < end; ++y) {
      rounder.write(from + y * line, line, to + y * line);
      rounder.pass_on_nan(by_image[y / height]);
    }
  });
  return {bytes, scales};
}

Tensor padded_bytes(const Tensor& x, const Window& window, char zero) {
  const Int height = x.size(1), line = x.size(2) * x.size(3), margin = window.pad_x * x.size(3);
  Tensor result = new_bytes({x.size(0), height + 2 * window.pad_y, x.size(2) + 2 * window.pad_x, x.size(3)});
  const Int taller = result.size(1), longer = line + 2 * margin;
  char* all = writable_bytes(result);
  at::parallel_for(0, x.size(0) * taller, ceil_div(4 * GRAIN, longer), [&](Int begin, Int end) {
    for (Int row = begin; row < end; ++row) {
      char* to = all + row * longer;
      if (const Int y = row % taller - window.pad_y; y >= 0 && y < height) {
        to = std::fill_n(to, margin, zero);
        to = std::copy_n(bytes_of(x) + (row / taller * height + y) * line, line, to);
      }
      std::fill(to, all + (row + 1) * longer, zero);
    }
  });
  return result;
}

// The windows of padded images. Runs are filled up to whole units, where the weights are zeros.
ByteRows windows_of(const Tensor& x, const Window& window, Int height, Int width) {
  const Int channels = x.size(3), line = x.size(2) * channels;
  if (window.is_pointwise()) return {bytes_of(x), {{0, whole_dots(channels)}}, channels};
  const Int together = window.dilation_x == 1 ? window.width : 1;
  std::vector<Run> runs;
  for (Int y = 0; y < window.height; ++y)
    for (Int tap = 0; tap < window.width; tap += together)
      runs.push_back({y * window.dilation_y * line + tap * window.dilation_x * channels,
                      whole_dots(together * channels)});
  return {bytes_of(x), runs, window.stride_x * channels, width, window.stride_y * line, height, x.size(1) * line};
}

// Whether a result can take this tensor's place, which halves what passes through the cache.
bool is_spare(const Tensor& tensor, at::IntArrayRef shape) {
  const bool is_last = tensor.use_count() == 1 && tensor.storage().use_count() == 1;
  const bool is_ours = tensor.storage().allocator() == &Pool::shared();
  return is_last && is_ours && tensor.is_contiguous() && tensor.sizes() == shape;
}

// Takes what `round_images` gives for the grid `pair`, and the settings of `convolve`. Gives float32
// if it `keeps_floats`, and what `round_images` would make of that if there is a `next_pair`.
std::tuple<Tensor, Tensor, Tensor> convolve_quantized(
    const Tensor& bytes, const Tensor& scales, const Tensor& pair, const Tensor& packed,
    const std::optional<Tensor>& bias, const std::optional<Tensor>& residual,
    const std::optional<Tensor>& next_pair, bool keeps_floats, at::IntArrayRef settings) {
  TORCH_CHECK(bytes.is_contiguous() && bytes.storage().nbytes() >= bytes.nbytes() + 16 * bytes.size(3),
              "these bytes are not from round_images");
  const Window window = Window::of(settings.slice(3));
  const Grid grid = grid_of(pair), next_grid = next_pair ? grid_of(*next_pair) : Grid();
  const Int batch = bytes.size(0), height = window.steps_y(bytes.size(1)), width = window.steps_x(bytes.size(2));
  const Int channels = settings[2], pixels = batch * height * width;
  const std::array shape = {keeps_floats ? batch : 0, height, width, channels};
  Tensor floats = residual && is_spare(*residual, shape) ? *residual : new_result(shape);
  Tensor next_bytes = new_bytes({next_pair ? batch : 0, height, width, channels});
  Tensor next_scales = new_scales(next_bytes.size(0), next_grid);
  const std::optional<Tensor> extra = residual ? std::optional(residual->contiguous()) : std::nullopt;
  TORCH_CHECK(!extra || extra->numel() == pixels * channels, "the residual has another size");
  if (pixels > 0) {
    const Tensor x = window.pad_y || window.pad_x ? padded_bytes(bytes, window, grid.zero) : bytes;
    const ByteRows rows = windows_of(x, window, height, width);
    const Output out = {keeps_floats ? floats.mutable_data_ptr<float>() : nullptr, floats_of(bias),
                        floats_of(extra), channels, Activation(settings[1])};
    const Int depth = depth_of(rows.units() * DOT_BYTES, 8);
    multiply_integers({{nullptr, pixels, depth, bytes_of(packed), packed.size(1), out},
                       rows, scales.const_data_ptr<float>(), height * width, grid.zero,
                       next_pair ? writable_bytes(next_bytes) : nullptr,
                       next_scales.mutable_data_ptr<float>(), next_grid});
  }
  return {floats, next_bytes, next_scales};
}

}  // namespace

TORCH_LIBRARY_IMPL(prunus, CPU, library) {
  library.impl("pack_quantized", pack_quantized);
  library.impl("linear_quantized", linear_quantized);
  library.impl("round_rows", round_rows);
  library.impl("add_low_rank", add_low_rank);
  library.impl("round_images", round_images);
  library.impl("convolve_quantized", convolve_quantized);
}
