#include "streams/timeline.hpp"

#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <utility>

namespace shoal::sim {
namespace {

constexpr std::size_t kBlockUnit = 512;
/// Repeated, this is a NaN in every floating type.
constexpr std::byte kPoison{0xff};

using Range = std::span<const std::byte>;

bool overlap(Range a, Range b) { return a.data() < b.data() + b.size() && b.data() < a.data() + a.size(); }

bool contains(Range outer, Range inner) {
  return outer.data() <= inner.data() && inner.data() + inner.size() <= outer.data() + outer.size();
}

std::string describe(const std::string& operation, StreamId stream) {
  return operation + " on stream " + std::to_string(stream);
}

}  // namespace

bool Clock::covers(const Clock& other) const {
  for (StreamId stream = 0; stream < other.ticks_.size(); ++stream) {
    if (other.ticks_[stream] > 0 && !covers(Moment{stream, other.ticks_[stream]})) return false;
  }
  return true;
}

void Clock::merge(const Clock& other) {
  ticks_.resize(std::max(ticks_.size(), other.ticks_.size()));
  for (StreamId stream = 0; stream < other.ticks_.size(); ++stream) {
    ticks_[stream] = std::max(ticks_[stream], other.ticks_[stream]);
  }
}

Moment Clock::advance(StreamId stream) {
  ticks_.resize(std::max(ticks_.size(), stream + 1));
  return {stream, ++ticks_[stream]};
}

void Timeline::launch(StreamId stream, std::string operation) {
  streams_[stream].merge(host_);
  latest_ = {.moment = streams_[stream].advance(stream), .operation = std::move(operation)};
}

Clock Timeline::mark(StreamId stream) { return streams_[stream]; }

void Timeline::make_wait(StreamId stream, const Clock& event) { streams_[stream].merge(event); }

void Timeline::host_wait(const Clock& event) {
  host_.merge(event);
  std::erase_if(pinned_copies_, [this](const PinnedCopy& copy) {
    if (!host_.covers(copy.use.moment)) return false;
    finish(copy);
    return true;
  });
  std::erase_if(deferred_, [this](Block* block) {
    if (!host_.covers(block->reusable_after)) return false;
    return_to_pool(*block);
    return true;
  });
}

void Timeline::host_wait_for_all() {
  for (const auto& [stream, clock] : streams_) host_wait(clock);
}

std::byte* Timeline::allocate(StreamId stream, std::size_t bytes) {
  const std::size_t size = (bytes + kBlockUnit - 1) / kBlockUnit * kBlockUnit;
  Pool& pool = pools_[stream];
  Block* block = nullptr;
  if (const auto cached = pool.free.find(size); cached != pool.free.end()) {
    block = cached->second;
    pool.free.erase(cached);
  } else {
    Bytes memory(size);
    block = &blocks_[memory.data()];
    block->memory = std::move(memory);
    block->home = stream;
  }
  block->live = true;
  bytes_in_use_ += size;
  peak_bytes_ = std::max(peak_bytes_, bytes_in_use_);
  std::ranges::fill(block->memory, kPoison);
  // A real allocator splits and joins blocks, so with other sizes it might have handed out any that this pool has had.
  for (const auto& [user, use] : pool.last_uses) {
    block->uses.push_back({use.moment, use.operation, /*write=*/true, block->memory, /*by_earlier_owner=*/true});
  }
  return block->memory.data();
}

void Timeline::free(const std::byte* data) {
  Block& block = block_at(data);
  block.live = false;
  block.reusable_after = {};
  for (const StreamId stream : std::exchange(block.recorded, {})) block.reusable_after.merge(mark(stream));
  if (host_.covers(block.reusable_after)) {
    return_to_pool(block);
  } else {
    deferred_.push_back(&block);
  }
}

void Timeline::record_stream(const std::byte* data, StreamId stream) {
  Block& block = block_at(data);
  ++streams_recorded_;
  if (stream != block.home) block.recorded.insert(stream);
}

void Timeline::return_to_pool(Block& block) {
  Pool& pool = pools_[block.home];
  for (Use& use : std::exchange(block.uses, {})) {
    Use& last = pool.last_uses[use.moment.stream];
    if (use.moment.tick > last.moment.tick) last = std::move(use);
  }
  pool.free.emplace(block.memory.size(), &block);
  bytes_in_use_ -= block.memory.size();
}

void Timeline::touch(Range bytes, bool write) {
  if (bytes.empty()) return;
  Block& block = block_at(bytes.data());
  if (!block.live || !contains(block.memory, bytes)) {
    races_.insert(describe(latest_.operation, latest_.moment.stream) + " uses memory that is not allocated");
    return;
  }
  std::erase_if(block.uses, [&](const Use& use) {
    if (!before_latest(use)) {
      if ((write || use.write) && overlap(use.bytes, bytes)) report(use, write);
      return false;
    }
    // Whatever would race with a use that this one supersedes races with this one too.
    return host_.covers(use.moment) || ((write || !use.write) && contains(bytes, use.bytes));
  });
  block.uses.push_back({latest_.moment, latest_.operation, write, bytes});
}

Timeline::Block& Timeline::block_at(const std::byte* data) {
  const auto after = blocks_.upper_bound(data);
  if (after == blocks_.begin() || !contains(std::prev(after)->second.memory, {data, 1})) {
    throw std::invalid_argument("The simulated device was given an address that is not in its memory.");
  }
  return std::prev(after)->second;
}

std::byte* Timeline::allocate_pinned(std::size_t bytes) {
  const auto block = std::make_shared<Bytes>(bytes, kPoison);
  pinned_[block->data()] = block;
  return block->data();
}

std::shared_ptr<Timeline::Bytes> Timeline::pinned_block(const std::byte* data) const {
  const auto after = pinned_.upper_bound(data);
  if (after == pinned_.begin() || !contains(*std::prev(after)->second, {data, 1})) return nullptr;
  return std::prev(after)->second;
}

void Timeline::begin_pinned_copy(std::span<std::byte> bytes, bool write) {
  std::erase_if(pinned_copies_, [&](const PinnedCopy& copy) {
    if (!(write || copy.use.write) || !overlap(copy.bytes, bytes)) return false;
    if (!before_latest(copy.use)) report(copy.use, write);
    finish(copy);
    return true;
  });
}

void Timeline::end_pinned_copy(std::span<std::byte> bytes, bool write) {
  // The copy shares in owning the block, as CUDA's pinned allocator keeps one until its copies have finished.
  PinnedCopy copy{{latest_.moment, latest_.operation, write}, bytes, pinned_block(bytes.data())};
  if (write) {
    copy.withheld.assign(bytes.begin(), bytes.end());
    std::ranges::fill(bytes, kPoison);
  }
  copy.expected.assign(bytes.begin(), bytes.end());
  pinned_copies_.push_back(std::move(copy));
}

void Timeline::finish(const PinnedCopy& copy) {
  if (!std::ranges::equal(copy.bytes, copy.expected)) {
    races_.insert("the host writes pinned memory under " + describe(copy.use.operation, copy.use.moment.stream));
  }
  std::ranges::copy(copy.withheld, copy.bytes.begin());
}

void Timeline::report(const Use& earlier, bool write) {
  const std::string verb = earlier.by_earlier_owner ? " reuses a block that is still in use by "
                           : earlier.write          ? write ? " overwrites the result of " : " reads the result of "
                                                    : " overwrites an input of ";
  races_.insert(describe(latest_.operation, latest_.moment.stream) + verb +
                describe(earlier.operation, earlier.moment.stream) + ", with no wait between them");
}

std::vector<std::string> Timeline::take_races() {
  const std::set<std::string> races = std::exchange(races_, {});
  return {races.begin(), races.end()};
}

}  // namespace shoal::sim
