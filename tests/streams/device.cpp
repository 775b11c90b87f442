// What c10 asks of an accelerator: streams, events and allocators.
#include "streams/device.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/Allocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <utility>

namespace shoal::sim {
namespace {

thread_local c10::StreamId this_threads_stream = 0;
std::atomic<c10::StreamId> streams_made = 0;
std::atomic<int> stalls = 0;

c10::Stream stream_with_id(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, device(), id); }

struct RecordedEvent {
  Clock clock;
  bool queried = false;
};

class Runtime final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return device(); }
  c10::Device exchangeDevice(c10::Device) const override { return device(); }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  void synchronizeDevice(c10::DeviceIndex) const override { Locked()->host_wait_for_all(); }

  c10::Stream getStream(c10::Device) const override { return current_stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream_with_id(0); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return new_stream(); }
  c10::Stream getNewStream(c10::Device, int) const override { return new_stream(); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_with_id(std::exchange(this_threads_stream, stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    const Locked timeline;
    return timeline->finished(timeline->mark(stream.id()));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const Locked timeline;
    timeline->host_wait(timeline->mark(stream.id()));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    const Locked timeline;
    if (*event == nullptr) *event = new RecordedEvent;
    recorded(*event) = {timeline->mark(stream.id())};
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete &recorded(event); }
  void block(void* event, const c10::Stream& stream) const override {
    Locked()->make_wait(stream.id(), recorded(event).clock);
  }
  void synchronizeEvent(void* event) const override { Locked()->host_wait(recorded(event).clock); }
  // The device is as slow as it may be: one glance finds it behind, and only polling sees it get there.
  bool queryEvent(void* event) const override {
    const Locked timeline;
    if (stalls == 0 && std::exchange(recorded(event).queried, true)) timeline->host_wait(recorded(event).clock);
    return timeline->finished(recorded(event).clock);
  }

  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    if (memory) Locked()->record_stream(static_cast<const std::byte*>(memory.get()), stream.id());
  }

 private:
  static RecordedEvent& recorded(void* event) { return *static_cast<RecordedEvent*>(event); }
};

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, device()};
    void* data = Locked()->allocate(this_threads_stream, bytes);
    return {data, data, [](void* freed) { Locked()->free(static_cast<std::byte*>(freed)); }, device()};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::kCPU};
    void* data = Locked()->allocate_pinned(bytes);
    return {data, data, [](void* freed) { Locked()->free_pinned(static_cast<std::byte*>(freed)); }, c10::kCPU};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  bool isPinnedPtr(const void* data) const override { return Locked()->is_pinned(static_cast<const std::byte*>(data)); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* const allocator = new PinnedAllocator;
    return allocator;
  }
};

// All that is registered is leaked, since LibTorch may free a tensor after static objects are gone.
[[maybe_unused]] const bool kRegistered = [] {
  c10::register_privateuse1_backend("sim");
  const c10::impl::DeviceGuardImplRegistrar runtime(c10::kPrivateUse1, new Runtime);
  c10::SetAllocator(c10::kPrivateUse1, new DeviceAllocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

struct SharedTimeline {
  std::recursive_mutex mutex;
  Timeline timeline;
};

SharedTimeline& shared_timeline() {
  static auto* const shared = new SharedTimeline;
  return *shared;
}

}  // namespace

c10::Stream current_stream() { return stream_with_id(this_threads_stream); }

c10::Stream new_stream() { return stream_with_id(++streams_made); }

void wait_stream(c10::Stream waiter, c10::Stream source) {
  const Locked timeline;
  timeline->make_wait(waiter.id(), timeline->mark(source.id()));
}

std::vector<std::string> take_races() {
  const Locked timeline;
  timeline->host_wait_for_all();
  return timeline->take_races();
}

std::size_t bytes_in_use() { return Locked()->bytes_in_use(); }

Stall::Stall() { ++stalls; }

Stall::~Stall() { --stalls; }

Locked::Locked() : lock_(shared_timeline().mutex) {}

Timeline* Locked::operator->() const { return &shared_timeline().timeline; }

}  // namespace shoal::sim
