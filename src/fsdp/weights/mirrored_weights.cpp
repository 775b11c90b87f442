#include "fsdp/weights/mirrored_weights.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <utility>

#include "fsdp/runtime/joined_transfers.hpp"
#include "fsdp/runtime/storages.hpp"
#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {

MirroredWeights::MirroredWeights(UnitState& unit, Context& context)
    : ResidentWeights(unit), context_(context), digests_(unit.store.layout().pieces.size()), sent_(digests_.size()) {}

void MirroredWeights::renew() {
  await_transfer();
  ResidentWeights::renew();
  for (std::size_t piece = 0; piece < digests_.size(); ++piece) {
    const at::Tensor block = own_block_of(piece);
    digests_[piece] = digest_of(block.const_data_ptr(), block.nbytes());
  }
}

// The message has each unit's turn, and after it a flag for each of its pieces.
void MirroredWeights::update(std::span<MirroredWeights* const> mirrors, const std::string& label) {
  std::int64_t length = 0;
  for (const MirroredWeights* mirror : mirrors) length += 1 + std::ssize(mirror->digests_);
  const at::Tensor message = at::empty({length}, at::TensorOptions(c10::kInt));
  auto* next = message.mutable_data_ptr<std::int32_t>();
  std::vector<std::pair<MirroredWeights*, const std::int32_t*>> entries;
  for (MirroredWeights* mirror : mirrors) {
    entries.emplace_back(mirror, next);
    *next++ = mirror->turn_;
    for (std::size_t piece = 0; piece < mirror->digests_.size(); ++piece) {
      *next++ = mirror->sent_[piece] != mirror->digests_[piece] ? 1 : 0;
    }
  }
  Collectives& collectives = mirrors.front()->context_.collectives;
  collectives.wait(collectives.all_reduce(*mirrors.front()->unit_.mesh.shard, label, message, c10d::ReduceOp::MAX));

  std::ranges::stable_sort(entries, {}, [](const auto& entry) { return *entry.second; });
  std::vector<Stale> stale;
  std::vector<std::int64_t> bytes;
  for (const auto& [mirror, fields] : entries) {
    Stale unit{mirror};
    for (std::size_t piece = 0; piece < mirror->digests_.size(); ++piece) {
      if (fields[1 + piece] != 0) unit.parts.push_back(mirror->blocks_of(piece));
    }
    if (unit.parts.empty()) continue;
    bytes.push_back(0);
    for (const at::Tensor& part : unit.parts) bytes.back() += static_cast<std::int64_t>(part.nbytes());
    stale.push_back(std::move(unit));
  }
  std::span<const Stale> left(stale);
  for (const std::size_t count : join_transfers(bytes)) {
    send(left.first(count));
    left = left.subspan(count);
  }
}

void MirroredWeights::send(std::span<const Stale> units) {
  std::vector<at::Tensor> parts;
  for (const Stale& unit : units) {
    unit.mirror->release(/*backward_follows=*/false);
    unit.mirror->distrust();
    parts.insert(parts.end(), unit.parts.begin(), unit.parts.end());
  }
  const UnitState& first = units.front().mirror->unit_;
  Context& context = units.front().mirror->context_;
  const std::string label =
      first.label("gather") + (units.size() > 1 ? units.back().mirror->unit_.label(" up to") : "");
  const auto gather = [&] { return fast_paths(*first.mesh.shard)->gather_shared(std::move(parts)); };
  const PendingCall transfer = context.collectives.start(*first.mesh.shard, label, gather);
  for (const Stale& unit : units) {
    unit.mirror->transfer_ = transfer;
    unit.mirror->presence_ = Presence::Arriving;
    ++context.counters.all_gathers;
  }
}

void MirroredWeights::await_transfer() {
  if (presence_ != Presence::Arriving) return;
  presence_ = Presence::Absent;
  context_.collectives.wait(transfer_);
  std::ranges::copy(digests_, sent_.begin());
}

void MirroredWeights::make_present() {
  await_transfer();
  TORCH_CHECK(presence_ == Presence::Present || std::ranges::equal(sent_, digests_), "The weights of ", unit_.title(),
              " cannot be used, because their transfer between hosts has failed.");
  ResidentWeights::make_present();
}

void MirroredWeights::release(bool backward_follows) {
  await_transfer();
  ResidentWeights::release(backward_follows);
}

void MirroredWeights::distrust() { std::ranges::fill(sent_, std::nullopt); }

}  // namespace shoal::fsdp
