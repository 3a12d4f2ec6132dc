// Products with a linear layer's packed weight, in whatever format it is stored.
//
// A weight is a row of panels, each of PANEL output features. A panel is a run of units, and a unit
// holds the format's COLUMNS consecutive input features for each of those outputs.

namespace {

using Bits = int32_t __attribute__((vector_size(sizeof(Register))));
using Shorts = int16_t __attribute__((vector_size(sizeof(Bits))));

INLINE Bits load_bits(const char* from) {
  Bits bits;
  std::memcpy(&bits, from, sizeof bits);
  return bits;
}

// Intel's memory delivers several streams from one panel a third faster than one, and AMD's a quarter
// slower. Prefetching each line costs Zen 4 a third. Before that, any prefetching costs a quarter, and
// two panels far apart gain as much.
#if !defined(__SSE4A__)
constexpr int STREAMS = 4, DISTANT_PANELS = 1, PREFETCH_STEP = LINE;
#elif defined(__AVX512VP2INTERSECT__)  // from Zen 5 on
constexpr int STREAMS = 1, DISTANT_PANELS = 1, PREFETCH_STEP = LINE;
#elif defined(__AVX512F__)
constexpr int STREAMS = 1, DISTANT_PANELS = 1, PREFETCH_STEP = 2 * LINE;
#else
constexpr int STREAMS = 1, DISTANT_PANELS = 2, PREFETCH_STEP = 0;
#endif
constexpr Int MOST_AHEAD = 128 << 10;
constexpr Int BLOCK_ROWS = 32 * ROWS;

// Calls `visit(unit)` for each unit of a panel, in STREAMS interleaved runs, and fetches what follows.
template <Int UnitBytes, class Visit>
INLINE void stream(const char* panel, Int units, const Visit& visit) {
  const Int run = units / STREAMS;
  const Int ahead = STREAMS == 1 ? 4096 : units * UnitBytes <= 2 * MOST_AHEAD ? units * UnitBytes : 2048;
  const auto fetch_and_visit = [&](Int unit) __attribute__((always_inline)) {
    UNROLL for (Int at = 0; PREFETCH_STEP && at < UnitBytes; at += PREFETCH_STEP)
      __builtin_prefetch(panel + unit * UnitBytes + ahead + at, 0, 2);
    visit(unit);
  };
  for (Int first = 0; first < run; ++first)
    for (Int unit = first; unit < run * STREAMS; unit += run) fetch_and_visit(unit);
  for (Int unit = run * STREAMS; unit < units; ++unit) fetch_and_visit(unit);
}

struct Product {
  const float* x;  // rows of `depth` values, filled up with zeros to whole units
  Int rows, depth;
  const char* weights;
  Int panel_bytes;
  Output out;

  Int panels() const { return ceil_div(out.channels, PANEL); }
  const char* panel(Int index) const { return weights + index * panel_bytes; }
  Int width(Int panel) const { return std::min(PANEL, out.channels - panel * PANEL); }

  Product part(Int first, Int count) const {
    Product some = {x + first * depth, count, depth, weights, panel_bytes, out};
    some.out.data += first * out.channels;
    if (out.residual) some.out.residual += first * out.channels;
    return some;
  }

  // Threads take whole panels, and at least as many as make waking one worth it.
  Int grain() const { return ceil_div(GRAIN, panel_bytes * rows); }

  template <class Work>
  void each_panel(const Work& work) const {
    at::parallel_for(0, panels(), grain(), [&](Int begin, Int end) {
      for (Int index = begin; index < end; ++index) work(index);
    });
  }
};

template <int Rows>
INLINE void finish_panel(const Product& product, Int panel, Register (&sum)[Rows][VECS]) {
  float sums[Rows * PANEL];
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < VECS; ++v) Vec(sum[r][v]).store(sums + r * PANEL + v * LANES);
  product.out.finish(sums, PANEL, 0, Rows, panel * PANEL, product.width(panel));
}

// A few rows only wait for memory. Calls `add(panel, unit, sum)` for all, and `finish(index, sum)`.
template <class Sum, int Rows, Int UnitBytes, class Add, class Finish>
INLINE void stream_panels(const Product& product, Int units, const Add& add, const Finish& finish) {
  constexpr int COUNT = Rows <= 2 ? DISTANT_PANELS : 1;
  at::parallel_for(0, product.panels(), product.grain(), [&](Int begin, Int end) {
    const Int apart = ceil_div(end - begin, COUNT);
    for (Int index = begin; index < begin + apart; ++index) {
      Sum sum[COUNT][Rows][VECS] = {};
      const char* panels[COUNT];
      UNROLL for (int p = 0; p < COUNT; ++p) panels[p] = product.panel(index + p * apart < end ? index + p * apart : index);
      stream<UnitBytes>(panels[0], units, [&](Int unit) __attribute__((always_inline)) {
        UNROLL for (int p = 0; p < COUNT; ++p) add(panels[p], unit, sum[p]);
      });
      UNROLL for (int p = 0; p < COUNT; ++p)
        if (index + p * apart < end) finish(index + p * apart, sum[p]);
    }
  });
}

// Each weight is read once, and converted in registers.
template <class Format, int Rows>
void stream_rows(const Product& product) {
  const auto add = [x = product.x, depth = product.depth](const char* panel, Int unit, auto& sum)
      __attribute__((always_inline)) { Format::add(panel + unit * Format::BYTES, unit, x, depth, sum); };
  const auto finish = [&](Int index, auto& sum) __attribute__((always_inline)) {
    Format::rescale(product, product.panel(index), sum);
    finish_panel(product, index, sum);
  };
  stream_panels<Register, Rows, Format::BYTES>(product, product.depth / Format::COLUMNS, add, finish);
}

// For many rows, each panel is first converted to float32, in the cache.
template <class Format>
void convert_and_multiply(const Product& product) {
  const std::vector<Stage> stages = stages_of({{0, product.depth}});
  const Int block = ceil_div(product.rows, ceil_div(product.rows, BLOCK_ROWS));
  for (Int first = 0; first < product.rows; first += block) {
    const Int count = std::min(block, product.rows - first);
    std::array<const float*, BLOCK_ROWS> rows;
    for (Int row = 0; row < count; ++row) rows[row] = product.x + (first + row) * product.depth;
    product.each_panel([&](Int index) {
      float* converted = scratch<0>(product.depth * PANEL);
      float* sums = scratch<1>(count * PANEL);
      Format::convert(product, product.panel(index), converted);
      const float* next = reinterpret_cast<const float*>(product.panel(index + 1));
      for (const Stage& stage : stages) {
        const Output* out = &stage == &stages.back() ? &product.out : nullptr;
        multiply_rows({rows.data(), &stage, converted + stage.start * PANEL, next, 0, sums, PANEL,
                       product.width(index), out, first, index * PANEL},
                      count);
      }
    });
  }
}

constexpr Int FEW_ROWS = 4;  // whose sums fit in registers

template <class Format, int Rows>
void multiply_panel(const Product& product, Int index) {
  Register sum[Rows][VECS] = {};
  const char* panel = product.panel(index);
  for (Int unit = 0; unit < product.depth / Format::COLUMNS; ++unit)
    Format::add(panel + unit * Format::BYTES, unit, product.x, product.depth, sum);
  Format::rescale(product, panel, sum);
  finish_panel(product, index, sum);
}

// A format that prepares its input is quicker than float32. A panel stays in the cache for all rows.
template <class Format>
void prepare_and_multiply(const Product& product) {
  static constexpr std::array by_rows = {multiply_panel<Format, 1>, multiply_panel<Format, 2>,
                                         multiply_panel<Format, 3>, multiply_panel<Format, 4>};
  for (Int first = 0; first < product.rows; first += BLOCK_ROWS) {
    const Product block = product.part(first, std::min(BLOCK_ROWS, product.rows - first));
    const float* prepared = Format::prepared(block);
    block.each_panel([&](Int index) {
      for (Int row = 0; row < block.rows; row += FEW_ROWS) {
        Product few = block.part(row, std::min(FEW_ROWS, block.rows - row));
        few.x = prepared + row * Format::prepared_floats(block.depth);
        by_rows[few.rows - 1](few, index);
      }
    });
  }
}

template <class Format>
void multiply(Product product) {
  static constexpr std::array by_rows = {stream_rows<Format, 1>, stream_rows<Format, 2>,
                                         stream_rows<Format, 3>, stream_rows<Format, 4>};
  if constexpr (requires { Format::prepared; }) {
    if (product.rows > FEW_ROWS) return prepare_and_multiply<Format>(product);
    product.x = Format::prepared(product);
  } else if (product.rows > FEW_ROWS) {
    return convert_and_multiply<Format>(product);
  }
  by_rows[product.rows - 1](product);
}

// A format whose panels are nothing but units. `get` gives one input feature's weights for a vector
// of outputs.
template <class Format, Int Columns>
struct Unscaled {
  static constexpr Int COLUMNS = Columns;

  template <int Rows>
  static INLINE void add(const char* unit, Int index, const float* x, Int depth, Register (&sum)[Rows][VECS]) {
    UNROLL for (int k = 0; k < COLUMNS; ++k) {
      Vec weight[VECS];
      UNROLL for (int v = 0; v < VECS; ++v) weight[v] = Format::get(unit, v, k);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec value(x[r * depth + index * COLUMNS + k]);
        UNROLL for (int v = 0; v < VECS; ++v) sum[r][v] = at::vec::fmadd(value, weight[v], Vec(sum[r][v]));
      }
    }
  }

  static INLINE void rescale(const Product&, const char*, auto&) {}

  static void convert(const Product& product, const char* unit, float* to) {
    for (Int at = 0; at < product.depth; at += COLUMNS, unit += Format::BYTES)
      UNROLL for (int k = 0; k < COLUMNS; ++k)
        UNROLL for (int v = 0; v < VECS; ++v)
          Format::get(unit, v, k).store(to + (at + k) * PANEL + v * LANES);
  }
};

// Interleaves PANEL rows of a weight, from [output, unit] to [unit, PANEL]. Zeros fill it up.
template <class Unit>
void interleave_panel(const Unit* weight, Int outputs, Int units, Int panel, Unit* to) {
  constexpr Int SPAN = 16;  // a cache line of each row at a time
  const Int count = std::min(PANEL, outputs - panel * PANEL);
  const Unit* from = weight + panel * PANEL * units;
  if (count < PANEL) std::fill_n(to, units * PANEL, Unit());
  for (Int first = 0; first < units; first += SPAN)
    for (Int output = 0; output < count; ++output)
      for (Int unit = first; unit < std::min(first + SPAN, units); ++unit)
        to[unit * PANEL + output] = from[output * units + unit];
}

// The matrix, contiguous, with its rows filled up with zeros to this length.
Tensor with_columns(const Tensor& matrix, Int columns) {
  if (matrix.size(1) == columns) return matrix.contiguous();
  Tensor result = matrix.new_zeros({matrix.size(0), columns});
  result.narrow(1, 0, matrix.size(1)).copy_(matrix);
  return result;
}

// The operands and the float32 result that all linear operators have.
struct LinearCall {
  LinearCall(const Tensor& x, const std::optional<Tensor>& bias,
             const std::optional<Tensor>& residual, Int activation, Int features)
      : rows(x.numel() / x.size(-1)) {
    at::DimVector shape(x.sizes());
    shape.back() = features;
    result = new_result(shape);
    if (residual) extra = widened(*residual);
    TORCH_CHECK(!residual || extra->numel() == result.numel(), "the residual has another size");
    out = {result.mutable_data_ptr<float>(), floats_of(bias), floats_of(extra), features,
           Activation(activation)};
  }

  Int rows;
  Tensor result;
  std::optional<Tensor> extra;
  Output out;
};

Tensor rows_of(const Tensor& x, Int depth) {
  return x.size(-1) == depth ? x.contiguous() : with_columns(x.reshape({-1, x.size(-1)}), depth);
}

const char* bytes_of(const Tensor& tensor) {
  return static_cast<const char*>(tensor.const_data_ptr());
}

}  // namespace
