#include "fsdp/runtime/tensors.hpp"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "fsdp/runtime/torch_compat.hpp"

namespace shoal::fsdp {
namespace {

thread_local int plain_ops_depth = 0;

c10::DispatchKeySet keys_to_exclude() {
  // Without a mode the Python keys stay, because a user's hook may need tensor subclasses.
  const bool modes = c10::impl::TorchDispatchModeTLS::stack_len() > 0;
  return modes ? c10::autocast_dispatch_keyset | c10::python_ks : c10::autocast_dispatch_keyset;
}

at::Tensor tensor_over(c10::Storage storage, c10::IntArrayRef shape, c10::ScalarType dtype) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, c10::kStrided, storage.device()));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

c10::StorageImpl& storage_of(const at::Tensor& tensor) { return *tensor.storage().unsafeGetStorageImpl(); }

}  // namespace

PlainOps::PlainOps() : excluded_(keys_to_exclude()) { ++plain_ops_depth; }

PlainOps::~PlainOps() { --plain_ops_depth; }

bool PlainOps::active() { return plain_ops_depth > 0; }

std::int64_t bytes_of(std::int64_t numel, c10::ScalarType dtype) {
  return numel * static_cast<std::int64_t>(c10::elementSize(dtype));
}

at::Tensor carve(const at::Tensor& base, std::int64_t byte_offset, c10::IntArrayRef shape, c10::ScalarType dtype) {
  const std::int64_t start = bytes_of(base.storage_offset(), base.scalar_type()) + byte_offset;
  const std::int64_t end = byte_offset + bytes_of(c10::multiply_integers(shape), dtype);
  TORCH_INTERNAL_ASSERT(start % bytes_of(1, dtype) == 0 && std::cmp_less_equal(end, base.nbytes()));
  at::Tensor tensor = tensor_over(base.storage(), shape, dtype);
  tensor.unsafeGetTensorImpl()->set_storage_offset(start / bytes_of(1, dtype));
  return tensor;
}

at::Tensor elements(const at::Tensor& base, std::int64_t first, std::int64_t count) {
  return carve(base, bytes_of(first, base.scalar_type()), {count}, base.scalar_type());
}

at::Tensor as_bytes(const at::Tensor& contiguous) {
  return carve(contiguous, 0, {static_cast<std::int64_t>(contiguous.nbytes())}, c10::kByte);
}

at::Tensor isolate(const at::Tensor& base, c10::IntArrayRef shape) {
  at::Tensor tensor = make_placeholder(shape, base.scalar_type(), base.device());
  attach(tensor, base, 0);
  return tensor;
}

at::Tensor make_placeholder(c10::IntArrayRef shape, c10::ScalarType dtype, c10::Device device) {
  const auto bytes = static_cast<std::size_t>(bytes_of(c10::multiply_integers(shape), dtype));
  return tensor_over(c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, device)), shape, dtype);
}

void attach(const at::Tensor& placeholder, const at::Tensor& base, std::int64_t byte_offset) {
  char* data = static_cast<char*>(base.storage().mutable_data());
  data += bytes_of(base.storage_offset(), base.scalar_type()) + byte_offset;
  const auto drop = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  clear_access_error(storage_of(placeholder));
  storage_of(placeholder)
      .set_data_ptr_noswap(c10::DataPtr(data, new c10::Storage(base.storage()), drop, base.device()));
}

void withdraw(const at::Tensor& placeholder, const std::string& message) {
  storage_of(placeholder).set_data_ptr_noswap(c10::DataPtr(nullptr, placeholder.device()));
  storage_of(placeholder).release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

void repoint(const at::Tensor& tensor, const at::Tensor& source) {
  const bool retyped = tensor.dtype() != source.dtype() || tensor.device() != source.device();
  tensor.unsafeGetTensorImpl()->shallow_copy_from(source.getIntrusivePtr());
  // An accumulator node remembers the dtype and device that it was made for.
  auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  if (retyped && meta != nullptr) meta->grad_accumulator_.reset();
}

}  // namespace shoal::fsdp
