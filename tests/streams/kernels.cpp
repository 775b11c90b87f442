// ATen's operators on the simulated device. Nearly all run as the CPU's, over the same memory.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "streams/device.hpp"

namespace shoal::sim {
namespace {

/// From a tensor's first element to its last, gaps included.
std::span<std::byte> extent(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  return {static_cast<std::byte*>(tensor.data_ptr()),
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())};
}

bool on_device(const at::Tensor& tensor) { return tensor.defined() && tensor.is_privateuseone(); }

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device>, std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only CPU tensors can be pinned.");
  return at::detail::empty_generic(sizes, c10::GetAllocator(c10::kPrivateUse1),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(c10::kPrivateUse1),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the operator's schema returns its argument.
const at::Tensor& resize_in_place(const at::Tensor& self, c10::IntArrayRef sizes, std::optional<at::MemoryFormat>) {
  if (self.sizes() == sizes) return self;
  const std::size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), self.storage_offset());
  if (bytes > self.storage().nbytes()) {
    TORCH_CHECK(self.numel() == 0, "The simulated device can only grow a tensor that is empty.");
    self.storage().set_data_ptr_noswap(c10::GetAllocator(c10::kPrivateUse1)->allocate(bytes));
    self.storage().set_nbytes(bytes);
  }
  self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return self;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

at::Tensor& set_storage(at::Tensor& self, at::Storage storage, std::int64_t offset, c10::IntArrayRef sizes,
                        c10::IntArrayRef strides) {
  c10::TensorImpl& tensor = *self.unsafeGetTensorImpl();
  tensor.set_storage_keep_dtype(std::move(storage));
  tensor.set_storage_offset(offset);
  if (strides.empty()) {
    tensor.set_sizes_contiguous(sizes);
  } else {
    tensor.set_sizes_and_strides(sizes, strides);
  }
  return self;
}

void record_stream(at::Tensor& self, c10::Stream stream) {
  c10::impl::VirtualGuardImpl(c10::kPrivateUse1).recordDataPtrOnStream(self.storage().data_ptr(), stream);
}

/// As with CUDA, a copy to or from the host waits for the stream unless it is non-blocking, and one to memory that is
/// not pinned always does.
at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  if (target.numel() == 0) return target;
  if (on_device(source) && on_device(target)) {
    const Kernel kernel("a copy");
    const at::Tensor from = kernel.read(source);
    kernel.write(target).copy_(from);
    return target;
  }
  const bool to_host = target.is_cpu();
  const Kernel kernel(to_host ? "a copy to the host" : "a copy to the device");
  const Locked timeline;
  const std::span<std::byte> host = extent(to_host ? target : source);
  const bool pinned = timeline->is_pinned(host.data());
  if (pinned) timeline->begin_pinned_copy(host, to_host);
  (to_host ? target : kernel.write(target)).copy_(to_host ? kernel.read(source) : source);
  if (pinned) timeline->end_pinned_copy(host, to_host);
  if (!non_blocking || (to_host && !pinned)) current_stream().synchronize();
  return target;
}

/// One operator's arguments on their way to its CPU kernel, and its results on their way back.
class CpuCall {
 public:
  explicit CpuCall(const c10::FunctionSchema& schema) : name_(schema.name()), kernel_(name_) {}

  c10::IValue argument(const c10::IValue& value, bool written) {
    if (value.isDevice()) return c10::Device(c10::kCPU);
    return map_tensors(value, [&](const at::Tensor& tensor) {
      if (!on_device(tensor)) {
        TORCH_CHECK(!tensor.defined() || tensor.dim() == 0 || name_.find("index") != std::string::npos, name_,
                    " was given tensors both on the CPU and on the device.");
        return tensor;
      }
      at::Tensor alias = written ? kernel_.write(tensor) : kernel_.read(tensor);
      if (written) outputs_.emplace_back(alias, tensor);
      return alias;
    });
  }

  /// An empty `out` argument is given its size by the kernel.
  void fill_resized_outputs() const {
    for (const auto& [alias, tensor] : outputs_) {
      if (alias.sizes() != tensor.sizes()) kernel_.write(resize_in_place(tensor, alias.sizes(), {})).copy_(alias);
    }
  }

  c10::IValue result(const c10::IValue& value) const {
    if (value.isScalar()) current_stream().synchronize();
    return map_tensors(value, [&](const at::Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      const auto output = std::ranges::find_if(outputs_, [&](const auto& pair) { return pair.first.is_same(tensor); });
      if (output != outputs_.end()) return output->second;
      at::Tensor fresh = at::empty_like(tensor, tensor.options().device(device()));
      kernel_.write(fresh).copy_(tensor);
      return fresh;
    });
  }

 private:
  template <typename Function>
  static c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
    if (value.isTensor()) return function(value.toTensor());
    if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
    const c10::List<c10::IValue> list = value.toList().copy();
    for (std::size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), function));
    return list;
  }

  std::string name_;
  Kernel kernel_;
  std::vector<std::pair<at::Tensor, at::Tensor>> outputs_;
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  CpuCall call(schema);
  const std::size_t first = stack->size() - schema.arguments().size();
  for (std::size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    TORCH_CHECK(!alias || alias->isWrite(), "The simulated device lacks the view ", schema.name());
    (*stack)[first + i] = call.argument((*stack)[first + i], alias != nullptr);
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  call.fill_resized_outputs();
  for (std::size_t i = first; i < stack->size(); ++i) (*stack)[i] = call.result((*stack)[i]);
}

}  // namespace

Kernel::Kernel(std::string name) { timeline_->launch(current_stream().id(), std::move(name)); }

at::Tensor Kernel::access(const at::Tensor& tensor, bool write) const {
  TORCH_CHECK(on_device(tensor), "Expected a tensor on the simulated device, not on ", tensor.device());
  const at::TensorOptions options(tensor.scalar_type());
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  timeline_->touch(extent(tensor), write);
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_in_place);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("record_stream", record_stream);
  library.impl("_copy_from", copy_from);
  library.impl("_has_compatible_shallow_copy_type", [](const at::Tensor&, const at::Tensor&) { return true; });
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

}  // namespace shoal::sim
