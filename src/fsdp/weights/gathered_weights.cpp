#include <ATen/core/Tensor.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "fsdp/runtime/context.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/interleaving.hpp"
#include "fsdp/unit/unit_state.hpp"
#include "fsdp/weights/weights.hpp"

namespace shoal::fsdp {
namespace {

constexpr std::int64_t kSegmentAlignment = 256;
/// With limit_all_gathers, the host runs at most this many units ahead of the device.
constexpr std::size_t kReleasesAhead = 2;

class GatheredWeights final : public Weights {
 public:
  GatheredWeights(UnitState& unit, Context& context)
      : unit_(unit), store_(unit.store), layout_(store_.layout()), context_(context), streams_(context.streams) {
    for (std::size_t segment = 0; segment < layout_.segments.size(); ++segment) {
      const c10::ScalarType dtype = store_.compute_dtype(segment);
      whole_offsets_.push_back(whole_bytes_);
      share_offsets_.push_back(share_bytes_);
      landing_offsets_.push_back(landing_bytes_);
      const std::int64_t bytes = round_up(bytes_of(layout_.segments[segment].whole_numel, dtype), kSegmentAlignment);
      whole_bytes_ += bytes;
      if (layout_.segments[segment].interleaved) landing_bytes_ += bytes;
      share_bytes_ += round_up(bytes_of(layout_.segments[segment].share_numel, dtype), kSegmentAlignment);
      staged_first_ |= dtype != store_.dtype(segment) || store_.home() != context.device;
    }
    if (unit.mesh.reshard) whole_bytes_ = round_up(whole_bytes_, kSegmentAlignment * unit.mesh.reshard->size());
  }

  ~GatheredWeights() override {
    if (!unit_.has_exported_weight()) context_.gathered.put_back(kept_);
  }
  GatheredWeights(const GatheredWeights&) = delete;
  GatheredWeights& operator=(const GatheredWeights&) = delete;

  bool resident() const override { return false; }

  bool holds_copy() const override { return presence_ != Presence::Absent || part_.bytes.defined(); }

  void renew() override {
    release(/*backward_follows=*/false);
    const bool beside_compute = !unit_.controls.unshard_in_current_stream;
    cast_ = beside_compute ? StreamRole::Cast : StreamRole::Compute;
    gather_ = beside_compute ? StreamRole::Gather : StreamRole::Compute;
  }

  void prefetch() override {
    if (presence_ != Presence::Absent) return;
    start(unit_.mesh.shard && context_.collectives.overlaps(*unit_.mesh.shard));
    prefetched_ = true;
    Counters& counters = context_.counters;
    ++counters.prefetches;
    counters.max_gathers_in_flight = std::max(counters.max_gathers_in_flight, ++context_.prefetches_in_flight);
  }

  void make_present() override {
    if (presence_ == Presence::Present) return;
    if (presence_ == Presence::Absent) start(/*async=*/streams_.exist());
    finish();
    unit_.attach_weights(whole_segments());
    presence_ = Presence::Present;
  }

  void release(bool backward_follows) override {
    if (!backward_follows) context_.resharded.give(part_, gather_);
    if (presence_ == Presence::Arriving) finish();
    if (presence_ == Presence::Present) {
      if (backward_follows) keep_part();
      unit_.withdraw_weights();
      note_release();
    }
    give_back();
  }

 private:
  std::vector<at::Tensor> whole_segments() const {
    std::vector<at::Tensor> segments;
    for (std::size_t index = 0; index < layout_.segments.size(); ++index) {
      segments.push_back(carve(whole_.bytes, whole_offsets_[index], {layout_.segments[index].whole_numel},
                               store_.compute_dtype(index)));
    }
    return segments;
  }

  /// Where the ranks' blocks arrive.
  at::Tensor landing(std::size_t index) const {
    const Segment& segment = layout_.segments[index];
    return carve(segment.interleaved ? landing_.bytes : whole_.bytes,
                 (segment.interleaved ? landing_offsets_ : whole_offsets_)[index], {segment.whole_numel},
                 store_.compute_dtype(index));
  }

  at::Tensor blocks_of(std::size_t index) const {
    const Piece& piece = layout_.pieces[index];
    return elements(landing(piece.segment), piece.whole_offset, piece.block * layout_.ranks);
  }

  void rearrange() const {
    const std::vector<at::Tensor> segments = whole_segments();
    for (std::size_t index = 0; index < layout_.pieces.size(); ++index) {
      const Piece& piece = layout_.pieces[index];
      if (!layout_.is_interleaved(index)) continue;
      place_shards(layout_, index, blocks_of(index),
                   elements(segments[piece.segment], piece.whole_offset, piece.numel));
    }
  }

  at::Tensor staged_share(std::size_t segment) const {
    return carve(staged_.bytes, share_offsets_[segment], {layout_.segments[segment].share_numel},
                 store_.compute_dtype(segment));
  }

  /// What this rank sends of a piece.
  at::Tensor block(std::size_t index) const {
    const Piece& piece = layout_.pieces[index];
    return staged_first_ ? elements(staged_share(piece.segment), piece.share_offset, piece.block) : store_.block(index);
  }

  void start(bool async) {
    while (unit_.options.limit_all_gathers && context_.releases.size() >= kReleasesAhead) {
      Streams::block_host(context_.releases.front());  // order: the host stays within the limit
      context_.releases.pop_front();
    }
    whole_ = std::exchange(kept_, {});
    streams_.wait(gather_, whole_.last_use);  // order: compute has left a kept buffer before it is overwritten
    if (!whole_.bytes.defined()) {
      whole_ = context_.gathered.take(whole_bytes_, gather_, unit_.buffer_allocator());
    }
    Counters& counters = context_.counters;
    counters.max_units_present = std::max(counters.max_units_present, ++context_.units_present);
    ++counters.all_gathers;
    try {
      issue(async);
    } catch (...) {
      give_back();
      throw;
    }
    presence_ = Presence::Arriving;
  }

  void issue(bool async) {
    if (staged_first_ && !part_.bytes.defined()) stage();
    if (landing_bytes_ > 0 && !part_.bytes.defined()) {
      landing_ = context_.staged.take(landing_bytes_, gather_, unit_.buffer_allocator());
    }
    const auto stream = streams_.on(gather_);
    if (part_.bytes.defined()) {
      gather_parts(async);
    } else if (unit_.mesh.shard && unit_.controls.custom_all_gather()) {
      gather_custom(*unit_.controls.custom_all_gather());
    } else {
      gather_blocks(async);
    }
  }

  /// Casts the shards, and brings them to the device.
  void stage() {
    staged_ = context_.staged.take(share_bytes_, cast_, unit_.buffer_allocator());
    {
      const auto stream = streams_.on(cast_);
      if (store_.sharing() == Sharing::Host) {
        for (std::size_t piece = 0; piece < layout_.pieces.size(); ++piece) block(piece).copy_(store_.block(piece));
      } else {
        for (std::size_t segment = 0; segment < layout_.segments.size(); ++segment) {
          const at::Tensor target = staged_share(segment);
          const at::Tensor& source = store_.memory(segment);
          // A copy that also casts would cast on the host, into memory that is not pinned.
          const bool both = source.device() != target.device() && source.dtype() != target.dtype();
          target.copy_(both ? source.to(target.device(), /*non_blocking=*/true) : source, /*non_blocking=*/true);
        }
      }
    }
    streams_.follow(gather_, cast_);  // order: the shard is cast before it is gathered
    // The host waits for offloaded shards to be read by waiting for the cast stream.
    if (cast_ == StreamRole::Compute) streams_.follow(StreamRole::Cast, cast_);  // order: that covers these copies
  }

  void gather_blocks(bool async) {
    std::vector<at::Tensor> outputs;
    std::vector<at::Tensor> inputs;
    for (std::size_t index = 0; index < layout_.pieces.size(); ++index) {
      if (layout_.pieces[index].block == 0) continue;
      outputs.push_back(blocks_of(index));
      inputs.push_back(block(index));
      if (!unit_.mesh.shard) outputs.back().copy_(inputs.back());
    }
    if (!unit_.mesh.shard) return;
    pending_.push_back(context_.collectives.all_gather(*unit_.mesh.shard, unit_.label("gather"), std::move(outputs),
                                                       std::move(inputs), async));
  }

  /// A custom collective takes one buffer of whole shares, which finish() sorts into pieces.
  void gather_custom(CustomCollective& custom) {
    const Group& group = *unit_.mesh.shard;
    for (std::size_t index = 0; index < layout_.segments.size(); ++index) {
      const Segment& segment = layout_.segments[index];
      custom_outputs_.push_back(
          allocate_from(custom, segment.share_numel * group.size(), store_.compute_dtype(index), context_.device));
      const at::Tensor& output = custom_outputs_.back();
      const at::Tensor input = elements(output, segment.share_numel * group.rank(), segment.share_numel);
      for (const std::size_t piece : segment.pieces) {
        elements(input, layout_.pieces[piece].share_offset, layout_.pieces[piece].block).copy_(block(piece));
      }
      const auto run = [&] { return custom.run(output, input, group); };
      pending_.push_back(context_.collectives.start(group, unit_.label("gather"), run));
      // The next segment may be handed the same buffer.
      if (index + 1 < layout_.segments.size()) collect();
    }
  }

  void gather_parts(bool async) {
    const Group& group = *unit_.mesh.reshard;
    pending_.push_back(context_.collectives.all_gather(group, unit_.label("gather again"),
                                                       {elements(whole_.bytes, 0, whole_bytes_)},
                                                       {elements(part_.bytes, 0, whole_bytes_ / group.size())}, async));
  }

  /// Only the gather stream touches the part, so it needs no waits.
  void keep_part() {
    if (!unit_.mesh.reshard || unit_.options.writes_weights || part_.bytes.defined()) return;
    const std::int64_t bytes = whole_bytes_ / unit_.mesh.reshard->size();
    part_ = context_.resharded.take(bytes, gather_, unit_.buffer_allocator());
    const auto stream = streams_.on(gather_);
    elements(part_.bytes, 0, bytes).copy_(elements(whole_.bytes, bytes * unit_.mesh.reshard->rank(), bytes));
  }

  void collect() {
    for (PendingCall& pending : std::exchange(pending_, {})) context_.collectives.wait(pending);
    if (custom_outputs_.empty() || !custom_outputs_.back().defined()) return;
    const std::size_t segment = custom_outputs_.size() - 1;
    const at::Tensor shares = std::exchange(custom_outputs_.back(), {}).view({layout_.ranks, -1});
    for (const std::size_t index : layout_.segments[segment].pieces) {
      const Piece& piece = layout_.pieces[index];
      blocks_of(index).view({layout_.ranks, piece.block}).copy_(shares.narrow(1, piece.share_offset, piece.block));
    }
  }

  void finish() {
    try {
      const auto stream = streams_.on(gather_);
      collect();
      if (landing_.bytes.defined()) rearrange();
    } catch (...) {
      give_back();
      throw;
    }
    end_gather();
    streams_.follow(StreamRole::Compute, gather_);  // order: weights arrive before they are used or stepped
  }

  void end_gather() {
    if (std::exchange(prefetched_, false)) --context_.prefetches_in_flight;
    pending_.clear();
    custom_outputs_.clear();
    context_.staged.give(staged_, gather_);
    context_.staged.give(landing_, gather_);
  }

  void note_release() {
    if (!streams_.exist() || !unit_.options.limit_all_gathers) return;
    context_.releases.push_back(streams_.mark(StreamRole::Compute));
  }

  void give_back() {
    end_gather();
    if (whole_.bytes.defined()) {
      --context_.units_present;
      if (unit_.controls.keep_unsharded_storage || unit_.has_exported_weight()) {
        kept_ = std::exchange(whole_, {});
        kept_.last_use = streams_.mark(StreamRole::Compute);
      }
    }
    context_.gathered.give(whole_, StreamRole::Compute);
    presence_ = Presence::Absent;
  }

  UnitState& unit_;
  const ShardStore& store_;
  const Layout& layout_;
  Context& context_;
  const Streams& streams_;

  StreamRole cast_ = StreamRole::Cast;
  StreamRole gather_ = StreamRole::Gather;

  /// Where each segment starts in `whole_`, `staged_` and `landing_`, in bytes.
  std::vector<std::int64_t> whole_offsets_;
  std::vector<std::int64_t> share_offsets_;
  std::vector<std::int64_t> landing_offsets_;
  std::int64_t landing_bytes_ = 0;
  std::int64_t whole_bytes_ = 0;
  std::int64_t share_bytes_ = 0;
  bool staged_first_ = false;

  Buffer whole_;
  /// `whole_` between its uses, while NumPy has an address in it or the user wants it to stay.
  Buffer kept_;
  Buffer staged_;
  /// The interleaved segments, until they are rearranged into `whole_`.
  Buffer landing_;
  /// This rank's part of `whole_`, kept from forward to backward for UnitGroups::reshard.
  Buffer part_;
  std::vector<PendingCall> pending_;
  std::vector<at::Tensor> custom_outputs_;
  bool prefetched_ = false;
};

}  // namespace

std::unique_ptr<Weights> make_gathered_weights(UnitState& unit, Context& context) {
  return std::make_unique<GatheredWeights>(unit, context);
}

}  // namespace shoal::fsdp
