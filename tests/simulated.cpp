// Two accelerators in host memory. They count their bytes, run out, and refuse to mix devices.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>

extern "C" {
int64_t held = 0, peak = 0, capacity = 0;  // a capacity of 0 is no limit
int64_t lacks_float64 = 0;
}

namespace {
using namespace at;
constexpr auto KIND = DeviceType::PrivateUse1;
thread_local DeviceIndex current = 0;

constexpr size_t HEADER = 64;  // holds the size. Copy-on-write needs a pointer without a context.

struct Memory : Allocator {
  static void release(void* data) {
    char* block = static_cast<char*>(data) - HEADER;
    held -= *reinterpret_cast<size_t*>(block);
    delete[] block;
  }
  DataPtr allocate(size_t size) override {
    bool fits = !capacity || held + int64_t(size) <= capacity;
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "The simulated device is out of memory.");
    peak = std::max(peak, held += size);
    char* block = new char[HEADER + size];
    *reinterpret_cast<size_t*>(block) = size;
    return {block + HEADER, block + HEADER, release, Device(KIND, current)};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
} memory;
REGISTER_ALLOCATOR(KIND, &memory)

struct Switch : c10::impl::NoOpDeviceGuardImpl<KIND> {
  Device getDevice() const override { return {KIND, current}; }
  void setDevice(Device device) const override { current = device.index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  Device exchangeDevice(Device device) const override {
    return {KIND, std::exchange(current, device.index())};
  }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return 2; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Switch);

struct Hooks : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
} hooks;
const bool has_hooks = (RegisterPrivateUse1HooksInterface(&hooks), true);

Tensor on_host(const Tensor& x) {
  if (x.is_cpu()) return x;
  return from_blob(x.data_ptr(), x.sizes(), x.strides(), x.options().device(kCPU));
}

template <class T>
using Maybe = std::optional<T>;

Tensor strided(IntArrayRef sizes, IntArrayRef strides, Maybe<ScalarType> dtype, Maybe<Layout>,
               Maybe<Device> device, Maybe<bool>) {
  auto type = c10::dtype_or_default(dtype);
  TORCH_CHECK_TYPE(!lacks_float64 || type != kDouble, "This device has no float64.");
  c10::OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(sizes, strides, &memory, keys, type);
}

Tensor dense(IntArrayRef sizes, Maybe<ScalarType> dtype, Maybe<Layout>, Maybe<Device> device,
             Maybe<bool>, Maybe<MemoryFormat> format) {
  auto form = at::detail::empty_meta(sizes, kByte, format);
  return strided(sizes, form.strides(), dtype, {}, device, {});
}

Tensor& point(Tensor& x, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* inner = x.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(storage);
  inner->set_storage_offset(offset);
  strides.data() ? inner->set_sizes_and_strides(sizes, strides) : inner->set_sizes_contiguous(sizes);
  return x;
}

Tensor& follow(Tensor& x, const Tensor& other) {
  return point(x, other.storage(), other.storage_offset(), other.sizes(), other.strides());
}

const Tensor& resize(const Tensor& x, IntArrayRef sizes, Maybe<MemoryFormat> format) {
  if (x.sizes() == sizes) return x;
  return follow(const_cast<Tensor&>(x), dense(sizes, x.scalar_type(), {}, x.device(), {}, format)), x;
}

Tensor copy(const Tensor& from, const Tensor& to, bool) {
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

Tensor copy_resized(const Tensor& from, const Tensor& to) {
  return copy(from, to.resize_(from.sizes()), false);
}

// As on CUDA, the CPU may supply single numbers and indices.
void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Maybe<Device> device;
  auto check = [&](const Tensor& x) {
    if (!x.defined() || (x.is_cpu() && !x.dim())) return;
    TORCH_CHECK(!device || *device == x.device(), op.schema().name(), " got tensors on two devices.");
    device = x.device();
  };
  for (auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (argument.isTensor()) check(argument.toTensor());
    if (argument.isTensorList())
      for (const Tensor& x : argument.toTensorVector()) check(x);
  }
  native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<compute>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", dense);
  library.impl("empty_strided", strided);
  library.impl("set_.source_Storage_storage_offset", point);
  library.impl("set_.source_Tensor", follow);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", copy_resized);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("unfold", native::unfold);
}
}  // namespace
