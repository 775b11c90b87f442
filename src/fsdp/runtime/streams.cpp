#include "fsdp/runtime/streams.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <optional>

namespace shoal::fsdp {

Streams::Streams(c10::Device device) : device_(device) {
  if (device.is_cpu()) return;
  const c10::impl::VirtualGuardImpl runtime(device.type());
  // High priority lets the short copies and collectives in between long compute kernels.
  while (streams_.size() < static_cast<std::size_t>(StreamRole::Compute)) {
    streams_.push_back(runtime.getStreamFromGlobalPool(device, /*isHighPriority=*/true));
  }
}

c10::Stream Streams::stream(StreamRole role) const {
  if (role == StreamRole::Compute) return c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
  return streams_[static_cast<std::size_t>(role)];
}

c10::OptionalStreamGuard Streams::on(StreamRole role) const {
  return c10::OptionalStreamGuard(exist() ? std::optional(stream(role)) : std::nullopt);
}

Marker Streams::mark(StreamRole role) const {
  if (!exist()) return nullptr;
  auto marker = std::make_shared<c10::Event>(device_.type());
  marker->record(stream(role));
  return marker;
}

void Streams::wait(StreamRole role, const Marker& marker) const {
  if (marker && exist()) marker->block(stream(role));
}

void Streams::block_host(const Marker& marker) {
  if (marker) marker->synchronize();
}

}  // namespace shoal::fsdp
