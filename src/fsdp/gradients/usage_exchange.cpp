#include "fsdp/gradients/usage_exchange.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {
namespace {

/// A message starts with a digest of the order and its negation, whose maxima agree only if all ranks' digests do.
constexpr std::int64_t kDigestSlots = 2;
constexpr std::int64_t kDigestModulus = 2147483647;
constexpr std::int64_t kDigestBase = 1000003;

}  // namespace

const std::int32_t* UsageExchange::read(const Message& message) {
  Streams::block_host(message.arrival);  // order: the flags have reached the host before it reads them
  const std::int32_t* values = message.values.const_data_ptr<std::int32_t>();
  TORCH_CHECK_WITH(DistBackendError, values[0] == -values[1], "Ranks ran different units, so their gradients are ",
                   "wrong. On rank ", message.rank, " the backward reduced ", message.units,
                   ". All ranks must run the same units in the same order.");
  return values + kDigestSlots;
}

void UsageExchange::check_earlier() {
  for (const Message& message : std::exchange(unread_, {})) read(message);
}

std::vector<bool> UsageExchange::run(std::span<UnitState* const> units) {
  const Mesh& mesh = units.front()->mesh;
  Message message{.rank = mesh.replica_rank() * mesh.shard_size() + mesh.shard_rank()};
  std::vector<bool> used;
  std::int64_t digest = 0;
  for (UnitState* unit : units) {
    digest = (digest * kDigestBase + unit->id) % kDigestModulus;
    message.units += (message.units.empty() ? "" : ", ") + unit->title();
    for (std::size_t piece = 0; piece < unit->store.shards().size(); ++piece) {
      used.push_back(unit->gradients.used(piece) || !unit->gradients.trainable(piece));
    }
  }
  if (mesh.shard_size() * mesh.replica_count() == 1) return used;

  const Streams& streams = context_.streams;
  const auto options = at::TensorOptions(c10::kInt).pinned_memory(streams.exist());
  message.values = at::empty({kDigestSlots + std::ssize(used)}, options);
  auto* values = message.values.data_ptr<std::int32_t>();
  values[0] = static_cast<std::int32_t>(digest);
  values[1] = -values[0];
  std::copy(used.begin(), used.end(), values + kDigestSlots);
  {
    const auto stream = streams.on(StreamRole::Reduce);
    const at::Tensor on_device = message.values.to(context_.device, /*non_blocking=*/true);
    context_.collectives.all_reduce(mesh, "find the parameters that no rank used", on_device, c10d::ReduceOp::MAX);
    if (streams.exist()) message.values.copy_(on_device, /*non_blocking=*/true);
  }
  message.arrival = streams.mark(StreamRole::Reduce);

  if (streams.exist() && std::find(used.begin(), used.end(), false) == used.end()) {
    unread_.push_back(std::move(message));
  } else {
    std::copy_n(read(message), used.size(), used.begin());
  }
  return used;
}

}  // namespace shoal::fsdp
