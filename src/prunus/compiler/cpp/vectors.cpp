// What all kernels share. native.py joins the files of this folder into one source.

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/cpu/vec/vec.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <optional>
#include <vector>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace {

using at::Tensor;
using Vec = at::vec::Vectorized<float>;
using Int = int64_t;

// A tile of ROWS x VECS accumulators fills the vector registers: 12 of 16, or 24 of 32.
constexpr Int LANES = Vec::size();
constexpr int ROWS = 6;
constexpr int VECS = LANES == 16 ? 4 : 2;
constexpr Int PANEL = VECS * LANES;
constexpr Int DEPTH = 768;        // the most products summed in one visit to a tile
constexpr Int L2_FLOATS = 65536;  // how much of the input is kept hot while the weights pass by

// Vec may alias any memory, which makes compilers spill an array of them at every load.
using Register = float __attribute__((vector_size(LANES * sizeof(float))));

Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
Int whole_vectors(Int count) { return ceil_div(count, LANES) * LANES; }

INLINE Vec load(const float* from, Int count) {
  return count >= LANES ? Vec::loadu(from) : Vec::loadu(from, count);
}

INLINE void store(Vec value, float* to, Int count) {
  count >= LANES ? value.store(to) : value.store(to, count);
}

// Calls `step(index, how many are left)` for each vector of `count` values.
template <class Step>
INLINE void by_vectors(Int count, const Step& step) {
  Int index = 0;
  for (; index + LANES <= count; index += LANES) step(index, LANES);
  if (index < count) step(index, count - index);
}

// Memory that outlives the call, since fresh pages cost more than the arithmetic on them.
template <int Use>
float* scratch(Int count) {
  static thread_local std::vector<Vec> memory;
  if (Int(memory.size()) * LANES < count + LANES) {
    memory = {};
    memory.resize(count / LANES + 2);
  }
  return reinterpret_cast<float*>(memory.data());
}

template <class Work>
void each(Int count, const Work& work) {
  at::parallel_for(0, count, 1, [&](Int begin, Int end) {
    for (Int index = begin; index < end; ++index) work(index);
  });
}

}  // namespace
