// The check for changed weights, which is bound by the wait for each tensor's header.

namespace {

// Changes when a tensor gets other memory, another shape or another version, or loses its mark.
int64_t fingerprint(at::TensorList tensors) {
  for (const Tensor& tensor : tensors)
    __builtin_prefetch(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  uint64_t hash = 0;
  const auto mix = [&](auto value) {
    hash = (hash ^ uint64_t(value)) * 0x9E3779B97F4A7C15;
    hash ^= hash >> 32;
  };
  for (const Tensor& given : tensors) {
    const c10::TensorImpl* tensor = given.unsafeGetTensorImpl();
    const c10::StorageImpl* storage = tensor->unsafe_storage().unsafeGetStorageImpl();
    mix(storage);
    if (!storage) continue;
    mix(storage->data_ptr().get_deleter());
    if (tensor->version_counter().enabled()) mix(tensor->version_counter().current_version());
    mix(tensor->storage_offset());
    for (const Int size : tensor->sizes()) mix(size);
    for (const Int stride : tensor->strides()) mix(stride);
  }
  return hash;
}

}  // namespace

TORCH_LIBRARY_IMPL(prunus, CompositeImplicitAutograd, library) {
  library.impl("fingerprint", fingerprint);
}
