// The small operators between convolutions, and running many operators in one call.

namespace {

// From planes to channels-last, for images of so few channels that vectors only get in the way.
Tensor interleave(const Tensor& given) {
  const Tensor x = given.contiguous();
  const Int channels = x.size(1), height = x.size(2), width = x.size(3);
  Tensor result = new_result({x.size(0), height, width, channels});
  const float* planes = x.const_data_ptr<float>();
  float* pixels = result.mutable_data_ptr<float>();
  each(x.size(0) * height, [&](Int row) {
    for (Int c = 0; c < channels; ++c) {
      const float* from = planes + ((row / height * channels + c) * height + row % height) * width;
      float* to = pixels + row * width * channels + c;
      _Pragma("GCC unroll 4") for (Int at = 0; at < width; ++at) to[at * channels] = from[at];
    }
  });
  return result;
}

// Each channel's mean over the image. Rows are summed first, which keeps the rounding small.
Tensor average(const Tensor& given) {
  const Tensor x = given.contiguous();
  const Int batch = x.size(0), height = x.size(1), width = x.size(2), channels = x.size(3);
  const Int stride = whole_vectors(channels);
  Tensor result = new_result({batch, 1, 1, channels});
  const float* pixels = x.const_data_ptr<float>();
  float *rows = scratch<0>(batch * height * stride), *means = result.mutable_data_ptr<float>();
  const auto add_up = [&](const float* from, Int count, Int step, float* to, Vec factor) {
    by_vectors(channels, [&](Int c, Int left) __attribute__((always_inline)) {
      Vec sum(0.f);
      for (Int at = 0; at < count; ++at) sum += load(from + at * step + c, left);
      store(sum * factor, to + c, left);
    });
  };
  each(batch * height, [&](Int row) {
    add_up(pixels + row * width * channels, width, channels, rows + row * stride, 1.f);
  });
  each(batch, [&](Int n) {
    add_up(rows + n * height * stride, height, stride, means + n * channels, 1.f / height / width);
  });
  return result;
}

// Multiplies each image by a factor for each of its channels.
Tensor gate(const Tensor& given, const Tensor& by) {
  const Tensor x = given.contiguous(), factors = by.contiguous();
  const Int height = x.size(1), width = x.size(2), channels = x.size(3);
  TORCH_CHECK(factors.numel() == x.size(0) * channels, "the factors have another size");
  Tensor result = new_result(x.sizes());
  const float *from = x.const_data_ptr<float>(), *all = factors.const_data_ptr<float>();
  float* to = result.mutable_data_ptr<float>();
  each(x.size(0) * height, [&](Int row) {
    const float* own = all + row / height * channels;
    for (Int at = row * width * channels; at < (row + 1) * width * channels; at += channels)
      by_vectors(channels, [&](Int c, Int left) __attribute__((always_inline)) {
        store(load(from + at + c, left) * load(own + c, left), to + at + c, left);
      });
  });
  return result;
}

// The largest value of each channel in each window, or NaN if there is one.
Tensor max_pool(const Tensor& given, at::IntArrayRef settings) {
  const Tensor x = given.contiguous();
  const Image in = image_of(x);
  const Window window = Window::of(settings);
  const Int height = window.steps_y(in.height), width = window.steps_x(in.width);
  Tensor result = new_result({in.batch, height, width, in.channels});
  float* all = result.mutable_data_ptr<float>();
  each(in.batch * height, [&](Int row) {
    const Int top = row % height * window.stride_y - window.pad_y;
    std::vector<const float*> pixels(window.height * window.width);
    for (Int place = 0; place < width; ++place) {
      const Int left_edge = place * window.stride_x - window.pad_x;
      Int count = 0;
      for (Int y = top; y < top + window.reach_y(); y += window.dilation_y)
        for (Int x = left_edge; x < left_edge + window.reach_x(); x += window.dilation_x)
          if (in.has(y, x)) pixels[count++] = in.at(row / height, y, x);
      float* to = all + (row * width + place) * in.channels;
      by_vectors(in.channels, [&](Int at, Int left) __attribute__((always_inline)) {
        Vec largest(-INFINITY);
        for (Int k = 0; k < count; ++k) largest = at::vec::maximum(load(pixels[k] + at, left), largest);
        store(largest, to + at, left);
      });
    }
  });
  return result;
}

// In the order of STEPS in native.py, which also describes the plan.
enum Step { CONVOLVE, INTERLEAVE, AVERAGE, GATE };
constexpr size_t OPERANDS = 4, SETTINGS = 11, STEP_LENGTH = 1 + OPERANDS + SETTINGS;

class Sequence {
 public:
  Sequence(at::TensorList operands, at::IntArrayRef plan)
      : operands(operands), plan(plan), results(plan.size() / STEP_LENGTH),
        readers(operands.size() + results.size()) {
    for (size_t index = 0; index < results.size(); ++index)
      for (const Int slot : slots(index))
        if (slot >= 0) ++readers.at(slot);
  }

  Tensor run() {
    for (size_t index = 0; index < results.size(); ++index) {
      const Tensor& x = *get(index, 0);
      if (is_link(index) && is_worth_bands(layer(index), layer(index + 1), x)) {
        results[index + 1] = in_bands(layer(index), layer(index + 1), x);
        release(index++);
        continue;
      }
      if (kind(index) == CONVOLVE)
        results[index] = convolve(x, *get(index, 1), maybe(index, 2), maybe(index, 3), settings(index));
      if (kind(index) == INTERLEAVE) results[index] = interleave(x);
      if (kind(index) == AVERAGE) results[index] = average(x);
      if (kind(index) == GATE) results[index] = gate(x, *get(index, 1));
      release(index);
    }
    return results.back();
  }

 private:
  Step kind(size_t index) const { return Step(plan[index * STEP_LENGTH]); }
  at::IntArrayRef slots(size_t index) const { return plan.slice(index * STEP_LENGTH + 1, OPERANDS); }
  at::IntArrayRef settings(size_t index) const {
    return plan.slice(index * STEP_LENGTH + 1 + OPERANDS, SETTINGS);
  }
  const Tensor* get(size_t index, int which) const {
    const Int slot = slots(index)[which], given = operands.size();
    return slot < 0 ? nullptr : slot < given ? &operands[slot] : &results.at(slot - given);
  }
  std::optional<Tensor> maybe(size_t index, int which) const {
    return get(index, which) ? std::optional(*get(index, which)) : std::nullopt;
  }
  Layer layer(size_t index) const { return {*get(index, 1), maybe(index, 2), settings(index)}; }

  // Whether this step and the next are layers with no residual, and only that one reads this one.
  bool is_link(size_t index) const {
    const auto is_plain = [&](size_t at) { return kind(at) == CONVOLVE && !get(at, 3); };
    return index + 1 < results.size() && is_plain(index) && is_plain(index + 1) &&
           get(index + 1, 0) == &results[index] && readers[operands.size() + index] == 1;
  }

  void release(size_t index) {
    for (const Int slot : slots(index))
      if (slot >= Int(operands.size()) && --readers[slot] == 0)
        results[slot - operands.size()].reset();
  }

  const at::TensorList operands;
  const at::IntArrayRef plan;
  std::vector<Tensor> results;
  std::vector<int> readers;
};

Tensor sequence(at::TensorList operands, at::IntArrayRef plan) {
  return Sequence(operands, plan).run();
}

}  // namespace

TORCH_LIBRARY_IMPL(prunus, CPU, library) {
  library.impl("interleave", interleave);
  library.impl("average", average);
  library.impl("gate", gate);
  library.impl("max_pool", max_pool);
  library.impl("sequence", sequence);
}
