// What all kernels share. libraries.py joins files of this folder into one source.

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/cpu/vec/vec.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace {

using at::Tensor;
using Vec = at::vec::Vectorized<float>;
using Int = int64_t;

// A tile of ROWS x VECS accumulators fills the vector registers: 12 of 16, or 24 of 32.
constexpr Int LANES = Vec::size();
constexpr int ROWS = 6;
constexpr int VECS = LANES == 16 ? 4 : 2;
constexpr Int PANEL = VECS * LANES;
constexpr Int LINE = 64;          // bytes in a line of the cache
constexpr Int DEPTH = 768;        // the most products summed in one visit to a tile
constexpr Int L2_FLOATS = 65536;  // how much of the input is kept hot while the weights pass by
constexpr float LOG2_E = 1.442695041f;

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

// The highest power comes first.
INLINE Vec polynomial(Vec x, const std::array<float, 6>& factors) {
  Vec sum(factors[0]);
  UNROLL for (int i = 1; i < 6; ++i) sum = at::vec::fmadd(sum, x, Vec(factors[i]));
  return sum;
}

// For exponents from -127, which gives zero, to 128, which gives infinity. Good to 2e-7.
INLINE Vec power_of_two(Vec x) {
  using Bits = uint32_t __attribute__((vector_size(sizeof(Register))));
  const Vec whole = x.round();
  const Vec rest = polynomial(
      x - whole, {1.326474e-3f, 9.671517e-3f, 5.5507338e-2f, 0.24022242f, 0.693146978f, 1});
  const Register shifted = whole + Vec(0x1p23f + 127);  // the biased exponent is its lowest bits
  return rest * Vec((Register)((Bits)shifted << 23));
}

Int free_threads() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

template <class Work>
void each(Int count, const Work& work) {
  at::parallel_for(0, count, 1, [&](Int begin, Int end) {
    for (Int index = begin; index < end; ++index) work(index);
  });
}

}  // namespace
