#include "fsdp/runtime/tensors.hpp"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/accumulate.h>

#include <utility>

namespace shoal::fsdp {
namespace {

thread_local int plain_ops_depth = 0;

c10::DispatchKeySet keys_to_exclude() {
  constexpr c10::DispatchKeySet transforms({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                            c10::DispatchKey::FuncTorchDynamicLayerBackMode,
                                            c10::DispatchKey::FuncTorchVmapMode});
  const c10::DispatchKeySet always = c10::autocast_dispatch_keyset | transforms;
  // Without a mode the Python keys stay, because a user's hook may need tensor subclasses.
  return c10::impl::TorchDispatchModeTLS::stack_len() > 0 ? always | c10::python_ks : always;
}

}  // namespace

at::Tensor dense_on(c10::Device device, const at::Tensor& tensor) {
  return tensor.detach().to_dense().to(device).resolve_conj().resolve_neg().contiguous();
}

at::Tensor tensor_over(c10::Storage storage, c10::IntArrayRef shape, c10::ScalarType dtype) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, c10::kStrided, storage.device()));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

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

}  // namespace shoal::fsdp
