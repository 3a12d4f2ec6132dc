// Operators whose way through torch costs more than their work, once streaming the weights has
// emptied the caches. Each changes an operand that nothing else holds, or declines.

#include <ATen/InferSize.h>

namespace {

// Takes an operator's operands, and leaves its result in the first.
using Shortcut = bool (*)(std::vector<c10::IValue>&);

bool is_plain(const Tensor& tensor) {
  const bool is_strided = tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested();
  const bool is_lazy = tensor.is_neg() || tensor._is_zerotensor();
  return is_strided && !is_lazy && !tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

c10::TensorImpl* own_header(const c10::IValue& operand) {
  const Tensor& tensor = operand.toTensor();
  c10::TensorImpl* header = tensor.unsafeGetTensorImpl();
  const bool is_own = tensor.use_count() == 1 && header->allow_tensor_metadata_change();
  return is_own && is_plain(tensor) && tensor.dim() > 0 ? header : nullptr;
}

bool transpose_in_place(std::vector<c10::IValue>& operands) {
  c10::TensorImpl* header = own_header(operands[0]);
  if (!header) return false;
  const Int first = c10::maybe_wrap_dim(operands[1].toInt(), header->dim());
  const Int second = c10::maybe_wrap_dim(operands[2].toInt(), header->dim());
  at::DimVector sizes(header->sizes()), strides(header->strides());
  std::swap(sizes[first], sizes[second]);
  std::swap(strides[first], strides[second]);
  header->set_sizes_and_strides(sizes, strides);
  return true;
}

bool reshape_in_place(std::vector<c10::IValue>& operands) {
  c10::TensorImpl* header = own_header(operands[0]);
  if (!header || !header->is_contiguous()) return false;
  at::DimVector shape;
  for (const c10::IValue& size : operands[1].toListRef()) shape.push_back(size.toInt());
  header->set_sizes_contiguous(at::infer_size_dv(shape, header->numel()));
  return true;
}

bool is_few_floats(const Tensor& tensor) {
  const bool is_dense = is_plain(tensor) && tensor.is_contiguous();
  return is_dense && tensor.scalar_type() == at::kFloat && tensor.numel() <= GRAIN;
}

bool multiply_in_place(std::vector<c10::IValue>& operands) {
  const Tensor &left = operands[0].toTensor(), &right = operands[1].toTensor();
  if (!own_header(operands[0]) || !is_few_floats(left) || !is_few_floats(right)) return false;
  // Another library's operator may return memory that it does not own.
  const bool owns_memory = left.storage().use_count() == 1 && left.storage().resizable();
  if (!owns_memory || left.sizes() != right.sizes()) return false;
  float* values = left.mutable_data_ptr<float>();
  const float* factors = right.const_data_ptr<float>();
  by_vectors(left.numel(), [&](Int at, Int count) __attribute__((always_inline)) {
    store(load(values + at, count) * load(factors + at, count), values + at, count);
  });
  return true;
}

Shortcut shortcut_for(const std::string& name, const std::string& overload) {
  if (name == "aten::transpose" && overload == "int") return transpose_in_place;
  if (name == "aten::reshape" && overload.empty()) return reshape_in_place;
  if (name == "aten::mul" && overload == "Tensor") return multiply_in_place;
  return nullptr;
}

}  // namespace
