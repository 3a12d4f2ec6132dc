// The check for changed weights, which is bound by the wait for each tensor's header.

#include <torch/csrc/autograd/python_variable.h>

// Changes when a tensor of the list gets other memory or another shape, or loses its mark.
extern "C" uint64_t prunus_fingerprint(PyObject* list) {
  std::vector<const c10::TensorImpl*> tensors(PyList_GET_SIZE(list));
  for (size_t at = 0; at < tensors.size(); ++at) {
    tensors[at] = THPVariable_Unpack(PyList_GET_ITEM(list, at)).unsafeGetTensorImpl();
    for (size_t line = 0; line < sizeof(c10::TensorImpl); line += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(tensors[at]) + line);
  }
  for (const auto* tensor : tensors)
    __builtin_prefetch(tensor->unsafe_storage().unsafeGetStorageImpl());
  uint64_t hash = 0;
  const auto mix = [&](auto value) {
    hash = (hash ^ uint64_t(value)) * 0x9E3779B97F4A7C15;
    hash ^= hash >> 32;
  };
  for (const auto* tensor : tensors) {
    const c10::StorageImpl* storage = tensor->unsafe_storage().unsafeGetStorageImpl();
    mix(storage);
    if (!storage) continue;
    mix(storage->data_ptr().get_deleter());
    mix(tensor->storage_offset());
    for (const Int size : tensor->sizes()) mix(size);
    for (const Int stride : tensor->strides()) mix(stride);
  }
  return hash;
}
