#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shoal::sim {

using StreamId = std::size_t;

/// The `tick`th operation queued on a stream.
struct Moment {
  StreamId stream = 0;
  std::uint64_t tick = 0;
};

/// A vector clock: how far each stream is certain to have got.
class Clock {
 public:
  bool covers(Moment moment) const { return moment.stream < ticks_.size() && ticks_[moment.stream] >= moment.tick; }
  bool covers(const Clock& other) const;
  void merge(const Clock& other);
  Moment advance(StreamId stream);

 private:
  std::vector<std::uint64_t> ticks_;
};

/// The order among a device's streams, its memory, and the races between them. Not thread-safe.
///
/// Kernels really run as they are queued, but count as unfinished until the host has waited for them. So what is
/// reported is every race that the program's waits allow, whatever the timing of one run.
class Timeline {
 public:
  /// Queues an operation on a stream. The calls to touch() and to the copies below describe the latest one.
  void launch(StreamId stream, std::string operation);
  /// What an event recorded on the stream now would stand for.
  Clock mark(StreamId stream);
  void make_wait(StreamId stream, const Clock& event);
  void host_wait(const Clock& event);
  void host_wait_for_all();
  bool finished(const Clock& event) const { return host_.covers(event); }

  /// As CUDA's caching allocator: a freed block goes back at once to the stream that it was allocated on, unless
  /// record_stream() named other streams, which the host must then see finish.
  std::byte* allocate(StreamId stream, std::size_t bytes);
  void free(const std::byte* data);
  void record_stream(const std::byte* data, StreamId stream);
  void touch(std::span<const std::byte> bytes, bool write);
  std::size_t bytes_in_use() const { return bytes_in_use_; }
  /// The most that were in use since the last call.
  std::size_t take_peak_bytes() { return std::exchange(peak_bytes_, bytes_in_use_); }
  std::size_t streams_recorded() const { return streams_recorded_; }

  std::byte* allocate_pinned(std::size_t bytes);
  void free_pinned(const std::byte* data) { pinned_.erase(data); }
  bool is_pinned(const std::byte* data) const { return pinned_block(data) != nullptr; }
  /// Brackets an asynchronous copy from or to pinned memory. The host's own accesses cannot be seen, so their effects
  /// are: until the copy has finished a change to the bytes is a race, and a destination reads as NaN.
  void begin_pinned_copy(std::span<std::byte> bytes, bool write);
  void end_pinned_copy(std::span<std::byte> bytes, bool write);

  std::vector<std::string> take_races();

 private:
  using Bytes = std::vector<std::byte>;
  struct Use {
    Moment moment;
    std::string operation;
    bool write = false;
    std::span<const std::byte> bytes;
    bool by_earlier_owner = false;
  };
  struct Block {
    Bytes memory;
    StreamId home = 0;
    bool live = false;
    std::set<StreamId> recorded;
    Clock reusable_after;
    std::vector<Use> uses;
  };
  struct Pool {
    std::multimap<std::size_t, Block*> free;
    /// The last use on each stream of any block that was returned here.
    std::map<StreamId, Use> last_uses;
  };
  struct PinnedCopy {
    Use use;
    std::span<std::byte> bytes;
    std::shared_ptr<Bytes> block;
    Bytes expected;
    Bytes withheld;
  };

  Block& block_at(const std::byte* data);
  std::shared_ptr<Bytes> pinned_block(const std::byte* data) const;
  void return_to_pool(Block& block);
  void finish(const PinnedCopy& copy);
  bool before_latest(const Use& use) { return streams_[latest_.moment.stream].covers(use.moment); }
  void report(const Use& earlier, bool write);

  Clock host_;
  std::map<StreamId, Clock> streams_;
  Use latest_;
  std::map<const std::byte*, Block> blocks_;
  std::map<StreamId, Pool> pools_;
  std::vector<Block*> deferred_;
  std::size_t bytes_in_use_ = 0;
  std::size_t peak_bytes_ = 0;
  std::size_t streams_recorded_ = 0;
  std::map<const std::byte*, std::shared_ptr<Bytes>> pinned_;
  std::vector<PinnedCopy> pinned_copies_;
  std::set<std::string> races_;
};

}  // namespace shoal::sim
