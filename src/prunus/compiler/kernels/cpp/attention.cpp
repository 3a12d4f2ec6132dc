// Scaled dot-product attention, a block of queries at a time, so that scores stay in the cache.

namespace {

// One head's [position, feature] matrix.
struct Head {
  const float* data;
  Int stride;

  Head(const Tensor& all, Int batch, Int head)
      : data(all.const_data_ptr<float>() + batch * all.stride(0) + head * all.stride(1)),
        stride(all.stride(2)) {}
  const float* operator[](Int position) const { return data + position * stride; }
};

// Keys become [panel of positions, feature, PANEL].
void pack_keys(Head keys, Int length, Int depth, float* to) {
  if (length % PANEL) std::fill_n(to + length / PANEL * PANEL * depth, PANEL * depth, 0.f);
  for (Int at = 0; at < length; at += LANES) {
    float* columns = to + at / PANEL * PANEL * depth + at % PANEL;
    for (Int k = 0; k < depth; k += LANES)
      if (at + LANES <= length && k + LANES <= depth)
        at::vec::transpose_mxn<float, LANES, LANES>(keys[at] + k, keys.stride, columns + k * PANEL,
                                                    PANEL);
      else
        at::vec::transpose_mxn<float>(keys[at] + k, keys.stride, columns + k * PANEL, PANEL,
                                      std::min(LANES, length - at), std::min(LANES, depth - k));
  }
}

// Values become [panel of features, position, PANEL].
void pack_values(Head values, Int length, Int width, float* to) {
  for (Int first = 0; first < width; first += PANEL)
    for (Int at = 0; at < length; ++at)
      for (Int c = first; c < first + PANEL; c += LANES, to += LANES)
        (c < width ? load(values[at] + c, width - c) : Vec(0.f)).store(to);
}

// Turns `width` scores, of which the first `seen` count, into weights. Returns 1 over their sum.
float softmax(float* scores, Int seen, Int width, float scale, const float* mask) {
  Vec top(-INFINITY), sum(0.f), poison(0.f);
  by_vectors(seen, [&](Int at, Int left) __attribute__((always_inline)) {
    Vec score = Vec::loadu(scores + at) * Vec(scale);
    poison = at::vec::fmadd(score, Vec(0.f), poison);  // the fast exponential drops NaN
    if (mask) score += load(mask + at, left);
    if (left < LANES) score = Vec::set(Vec(-INFINITY), score, left);
    score.store(scores + at);
    top = at::vec::clamp_min(score, top);
  });
  const float peak = highest(top);
  const Int done = peak == -INFINITY ? 0 : whole_vectors(seen);
  for (Int at = 0; at < done; at += LANES) {
    const Vec exponent = (Vec::loadu(scores + at) - Vec(peak)) * Vec(LOG2_E);
    const Vec weight = power_of_two(at::vec::clamp_min(exponent, Vec(-127.f)));
    weight.store(scores + at);
    sum += weight;
  }
  std::fill(scores + done, scores + width, 0.f);
  const float all = total(sum + poison);
  return all == 0 ? 0 : 1 / all;  // a row that is wholly masked gives zeros, as in torch
}

Tensor in_float32(const Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat ? with_dense_rows(tensor) : widened(tensor);
}

Tensor attend_in_blocks(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask,
                        bool causal, float scale) {
  constexpr Int BLOCK = 8 * ROWS;
  const Tensor query = in_float32(q), key = in_float32(k), value = in_float32(v);
  const Int batch = q.size(0), heads = q.size(1), queries = q.size(2), depth = q.size(3);
  const Int length = k.size(2), width = v.size(3), shared = heads / k.size(1);
  const Int columns = ceil_div(length, PANEL) * PANEL, line = columns + 16;
  const Int blocks = ceil_div(queries, BLOCK), features = ceil_div(width, PANEL) * PANEL;
  Tensor result = new_result({batch, queries, heads, width});
  float* out = result.mutable_data_ptr<float>();

  at::parallel_for(0, batch * heads * blocks, 1, [&](Int begin, Int end) {
    float* keys = scratch<0>(columns * depth + length * features + BLOCK * (line + PANEL));
    float *values = keys + columns * depth, *scores = values + length * features;
    float* sums = scores + BLOCK * line;
    for (Int task = begin; task < end; ++task) {
      const Int n = task / blocks / heads, head = task / blocks % heads, block = task % blocks;
      if (task == begin || block == 0) {
        pack_keys(Head(key, n, head / shared), length, depth, keys);
        pack_values(Head(value, n, head / shared), length, width, values);
      }
      const Int first = queries * block / blocks, count = queries * (block + 1) / blocks - first;
      const Int reach = causal ? std::min(length, first + count) : length;
      const Stage by_feature = {{{0, depth}}, 0, depth}, by_position = {{{0, reach}}, 0, reach};
      const Head own(query, n, head);
      std::array<const float*, BLOCK> rows;
      std::array<float, BLOCK> inverse;
      for (Int row = 0; row < count; ++row) rows[row] = own[first + row];
      for (Int at = 0; at < reach; at += PANEL) {
        const float* panel = keys + at * depth;
        const Tile tile = {rows.data(), &by_feature, panel, panel + PANEL * depth,
                           0,           scores + at, line,  std::min(PANEL, reach - at)};
        multiply_rows(tile, count);
      }
      for (Int row = 0; row < count; ++row) {
        const Int seen = causal ? std::min(length, first + row + 1) : length;
        const float* offsets = mask.defined() ? Head(mask, n, head)[first + row] : nullptr;
        inverse[row] = softmax(scores + row * line, seen, whole_vectors(reach), scale, offsets);
        rows[row] = scores + row * line;
      }
      for (Int c = 0; c < width; c += PANEL) {
        const float* panel = values + c * length;
        const Tile tile = {rows.data(), &by_position, panel, panel,
                           0,           sums,         PANEL, std::min(PANEL, width - c)};
        multiply_rows(tile, count);
        for (Int row = 0; row < count; ++row) {
          float* to = out + ((n * queries + first + row) * heads + head) * width + c;
          by_vectors(std::min(PANEL, width - c), [&](Int at, Int left) {
            store(Vec::loadu(sums + row * PANEL + at) * Vec(inverse[row]), to + at, left);
          });
        }
      }
    }
  });
  return narrowed(result, q.scalar_type());
}

constexpr int RUN = 4;  // positions that share one pass over a query, or over its sums

// Calls `step(position, rows)` for each RUN of one head's positions, and singly for the rest.
template <class Step>
INLINE void by_positions(const Reader& from, Int start, Int stride, Int length, Int width, float* buffer,
                         const Step& step) {
  constexpr Int AHEAD = 2 * RUN;  // a short cache ends before the processor would prefetch it
  const auto visit = [&](Int at, auto rows) __attribute__((always_inline)) {
    UNROLL for (size_t p = 0; p < rows.size(); ++p) {
      from.prefetch(start + (at + p + AHEAD) * stride, width);
      rows[p] = from.read(start + (at + p) * stride, width, buffer + p * width);
    }
    step(at, rows);
  };
  Int at = 0;
  for (; at + RUN <= length; at += RUN) visit(at, std::array<const float*, RUN>());
  for (; at < length; ++at) visit(at, std::array<const float*, 1>());
}

template <size_t Count>
INLINE void score_keys(const float* query, const std::array<const float*, Count>& keys, Int depth, float* to) {
  Register sums[Count] = {};
  by_vectors(depth, [&](Int c, Int left) __attribute__((always_inline)) {
    const Vec part = load(query + c, left);
    UNROLL for (size_t p = 0; p < Count; ++p) sums[p] = at::vec::fmadd(part, load(keys[p] + c, left), Vec(sums[p]));
  });
  UNROLL for (size_t p = 0; p < Count; ++p) to[p] = total(Vec(sums[p]));
}

template <size_t Count>
INLINE void add_values(const float* weights, const std::array<const float*, Count>& values, Int width, float* sums) {
  Register factors[Count];
  UNROLL for (size_t p = 0; p < Count; ++p) factors[p] = Vec(weights[p]);
  by_vectors(width, [&](Int c, Int left) __attribute__((always_inline)) {
    Vec sum = Vec::loadu(sums + c);
    UNROLL for (size_t p = 0; p < Count; ++p) sum = at::vec::fmadd(Vec(factors[p]), load(values[p] + c, left), sum);
    sum.store(sums + c);
  });
}

// For decoding, where packing the keys would cost more than using them. Each key and value is read
// once, for all the queries of all the heads that share it.
Tensor attend_directly(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask,
                       bool causal, float scale) {
  const Tensor query = in_float32(q), key = with_dense_rows(k), value = with_dense_rows(v);
  const Int batch = q.size(0), heads = q.size(1), queries = q.size(2), depth = q.size(3);
  const Int length = k.size(2), width = v.size(3), groups = k.size(1), shared = heads / groups;
  const Int count = shared * queries, line = whole_vectors(length), span = whole_vectors(width);
  Tensor result = new_result({batch, queries, heads, width});
  float* out = result.mutable_data_ptr<float>();
  const Reader keys(key), values(value);
  const RowOffsets in_keys(key), in_values(value);
  const Int grain = ceil_div(GRAIN, count * length * depth);
  at::parallel_for(0, batch * groups, grain, [&](Int begin, Int end) {
    float* scores = scratch<0>(count * (line + span + 1) + RUN * std::max(depth, width));
    float *sums = scores + count * line, *inverse = sums + count * span, *buffer = inverse + count;
    std::vector<const float*> rows(count);
    for (Int task = begin; task < end; ++task) {
      const Int n = task / groups, group = task % groups;
      const auto head_of = [&](Int row) { return group * shared + row / queries; };
      for (Int row = 0; row < count; ++row) rows[row] = Head(query, n, head_of(row))[row % queries];
      const Int first_key = in_keys(n, group, 0), first_value = in_values(n, group, 0);
      for (Int at = 0; at < 2 * RUN; ++at) values.prefetch(in_values(n, group, at), width);
      by_positions(keys, first_key, key.stride(2), length, depth, buffer, [&](Int at, const auto& own) {
        for (Int row = 0; row < count; ++row) score_keys(rows[row], own, depth, scores + row * line + at);
      });
      for (Int row = 0; row < count; ++row) {
        const Int seen = causal ? std::min(length, row % queries + 1) : length;
        const float* offsets = mask.defined() ? Head(mask, n, head_of(row))[row % queries] : nullptr;
        std::fill(scores + row * line + length, scores + (row + 1) * line, 0.f);  // read as vectors
        inverse[row] = softmax(scores + row * line, seen, line, scale, offsets);
      }
      std::fill_n(sums, count * span, 0.f);
      by_positions(values, first_value, value.stride(2), length, width, buffer, [&](Int at, const auto& own) {
        for (Int row = 0; row < count; ++row) add_values(scores + row * line + at, own, width, sums + row * span);
      });
      for (Int row = 0; row < count; ++row) {
        float* to = out + ((n * queries + row % queries) * heads + head_of(row)) * width;
        by_vectors(width, [&](Int c, Int left) {
          store(Vec::loadu(sums + row * span + c) * Vec(inverse[row]), to + c, left);
        });
      }
    }
  });
  return narrowed(result, q.scalar_type());
}

// Takes [batch, head, position, feature], and gives [batch, position, head, feature].
Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const std::optional<Tensor>& bias,
              bool causal, double scale) {
  constexpr Int FEW_QUERIES = 2;
  Tensor mask;
  if (bias) {
    at::DimVector rows(bias->sizes());
    rows.back() = k.size(2);
    mask = with_dense_rows(bias->expand(rows)).expand({q.size(0), q.size(1), q.size(2), k.size(2)});
  }
  return (q.size(2) <= FEW_QUERIES ? attend_directly : attend_in_blocks)(q, k, v, mask, causal, scale);
}

}  // namespace

TORCH_LIBRARY_IMPL(prunus, CPU, library) { library.impl("attend", attend); }
