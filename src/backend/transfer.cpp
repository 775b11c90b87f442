#include "backend/transfer.hpp"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace shoal::backend {
namespace {

c10::Stream current_stream(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

}  // namespace

Transfer::Transfer(CopyStreams streams, bool hold)
    : streams_(streams), hold_(hold), copied_in_(device().type()), copied_back_(device().type()) {}

// Tensors still held belong to a call that failed or that nobody waited for, so no stream is ordered after its copies.
Transfer::~Transfer() {
  for (const Pair& pair : held_) {
    record_streams(pair);  // order: or a call that is never waited for frees memory under its copies
  }
}

at::Tensor Transfer::stand_in(const at::Tensor& tensor, Access access) {
  TORCH_CHECK_VALUE(tensor.device() == device(), "The tensors of one call must be on one device, but this call has ",
                    device(), " and ", tensor.device(), ".");
  TORCH_CHECK_VALUE(tensor.layout() == at::kStrided, "A tensor on ", device(), " must be dense, but this one is ",
                    tensor.layout(), ". Call to_dense(), or move it to the CPU.");
  if (access != Access::Read) at::assert_no_internal_overlap(tensor);
  at::Tensor host = at::empty(tensor.sizes(), at::TensorOptions(tensor.scalar_type()).pinned_memory(true));
  pairs_.push_back({tensor, host, access});
  return host;
}

void Transfer::copy_in() {
  c10::Event called(device().type());
  called.record(current_stream(device()));
  called.block(streams_.to_host);  // order: or the copies overtake the kernels that came before the call

  const c10::StreamGuard stream(streams_.to_host);
  const at::AutoDispatchBelowADInplaceOrView untracked;
  for (Pair& pair : pairs_) {
    if (hold_) {
      held_.push_back(pair);  // order: or a tensor freed before wait() is reused under its copy
    } else {
      record_streams(pair);  // order: or a tensor freed at any time is reused under its copy
    }
    if (pair.access != Access::Write) pair.host.copy_(pair.device, /*non_blocking=*/true);
    if (pair.access == Access::Read) pair.device.reset();
  }
  copied_in_.record(streams_.to_host);  // order: or the collective reads pinned memory before it is filled
}

// The host has seen on_host(), so these copies come after all that preceded the call with no wait of their own.
void Transfer::copy_back(const std::function<void()>& done) {
  const c10::StreamGuard stream(streams_.to_device);
  {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    for (Pair& pair : pairs_) {
      if (pair.access != Access::Read) pair.device.copy_(pair.host, /*non_blocking=*/true);
      pair.device.reset();
    }
  }
  copied_back_.record(streams_.to_device);
  done();
}

void Transfer::join() {
  copied_back_.block(current_stream(device()));  // order: or the caller's kernels overtake the results
  const std::lock_guard lock(held_mutex_);
  held_.clear();
}

void Transfer::record_streams(const Pair& pair) const {
  if (pair.device.numel() == 0) return;
  const c10::impl::VirtualGuardImpl allocator(device().type());
  const c10::DataPtr& memory = pair.device.storage().data_ptr();
  if (pair.access != Access::Write) allocator.recordDataPtrOnStream(memory, streams_.to_host);
  if (pair.access != Access::Read) allocator.recordDataPtrOnStream(memory, streams_.to_device);
}

}  // namespace shoal::backend
