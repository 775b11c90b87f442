#include "fsdp/gradients/usage_exchange.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>

#include "fsdp/gradients/gradients.hpp"
#include "fsdp/runtime/storages.hpp"
#include "fsdp/unit/unit_state.hpp"
#include "shoal/backend/error.hpp"

namespace shoal::fsdp {
namespace {

/// How a message starts. A digest is followed by its negation, and their maxima agree only if all ranks' digests do.
enum Field : std::uint8_t { OrderDigest = 0, WritesDigest = 2, LastWritten = 4, FirstFlag = 5 };

constexpr std::int64_t kDigestModulus = 2147483647;
constexpr std::int64_t kDigestBase = 1000003;

std::int32_t extend(std::int32_t digest, std::uint64_t value) {
  return static_cast<std::int32_t>((digest * kDigestBase + static_cast<std::int64_t>(value % kDigestModulus)) %
                                   kDigestModulus);
}

void write_digests(std::span<Gradients* const> units, std::int32_t* fields) {
  std::fill_n(fields, FirstFlag, 0);
  std::size_t earlier_parameters = 0;
  for (Gradients* gradients : units) {
    UnitState& unit = gradients->unit();
    fields[OrderDigest] = extend(fields[OrderDigest], unit.id);
    for (const std::size_t parameter : std::exchange(unit.written_alone, {})) {
      const at::Tensor values = unit.store.owned(parameter).cpu();
      fields[WritesDigest] = extend(fields[WritesDigest], digest_of(values.const_data_ptr(), values.nbytes()));
      fields[LastWritten] = static_cast<std::int32_t>(earlier_parameters + parameter);
    }
    earlier_parameters += unit.parameters.size();
  }
  for (const Field digest : {OrderDigest, WritesDigest}) fields[digest + 1] = -fields[digest];
}

}  // namespace

const std::int32_t* UsageExchange::read(const Message& message) {
  Streams::block_host(message.arrival);  // order: the flags have reached the host before it reads them
  const std::int32_t* fields = message.values.const_data_ptr<std::int32_t>();
  const auto agree = [&](Field digest) { return fields[digest] == -fields[digest + 1]; };
  if (!agree(OrderDigest)) {
    const UnitGroups& mesh = message.units.front()->mesh;
    std::string titles;
    for (const UnitState* unit : message.units) titles += (titles.empty() ? "" : ", ") + unit->title();
    const std::string report =
        c10::str("Ranks ran different units, so their gradients are wrong. On rank ",
                 mesh.replica_rank() * mesh.shard_size() + mesh.shard_rank(), " the backward reduced ", titles,
                 ". All ranks must run the same units in the same order.");
    throw_group_error({comm::ErrorKind::Mismatch, report});
  }
  if (!agree(WritesDigest)) {
    auto parameter = static_cast<std::size_t>(fields[LastWritten]);
    auto unit = message.units.begin();
    for (; parameter >= (*unit)->parameters.size(); ++unit) parameter -= (*unit)->parameters.size();
    TORCH_CHECK(false, "Forward changed weights in place, '", (*unit)->parameters[parameter].name(), "' among them, ",
                "and the replicas now differ. Set writes_weights for ", (*unit)->title(),
                ", which merges such writes.");
  }
  return fields + FirstFlag;
}

void UsageExchange::check_earlier() {
  for (const Message& message : std::exchange(unread_, {})) read(message);
}

std::vector<Usage> UsageExchange::run(std::span<Gradients* const> units) {
  const UnitGroups& mesh = units.front()->unit().mesh;
  Message message;
  std::vector<Usage> used;
  for (const Gradients* gradients : units) {
    message.units.push_back(&gradients->unit());
    for (std::size_t piece = 0; piece < gradients->unit().store.shards().size(); ++piece) {
      const Usage plain = gradients->used(piece) || !gradients->is_owed(piece) ? Usage::Reduced : Usage::None;
      used.push_back(gradients->has_rest(piece) ? Usage::Rounded : plain);
    }
  }
  if (mesh.shard_size() * mesh.replica_count() == 1) return used;

  const Streams& streams = context_.streams;
  const auto options = at::TensorOptions(c10::kInt).pinned_memory(streams.exist());
  message.values = at::empty({FirstFlag + std::ssize(used)}, options);
  auto* values = message.values.data_ptr<std::int32_t>();
  write_digests(units, values);
  std::ranges::transform(used, values + FirstFlag, [](Usage usage) { return static_cast<std::int32_t>(usage); });
  {
    const auto stream = streams.on(StreamRole::Reduce);
    const at::Tensor on_device = message.values.to(context_.device, /*non_blocking=*/true);
    context_.collectives.all_reduce(mesh, "find the parameters that no rank used", on_device, c10d::ReduceOp::MAX);
    if (streams.exist()) message.values.copy_(on_device, /*non_blocking=*/true);
  }
  message.arrival = streams.mark(StreamRole::Reduce);

  if (streams.exist() && std::ranges::count(used, Usage::None) == 0) {
    unread_.push_back(std::move(message));
  } else {
    const std::span flags(read(message), used.size());
    std::ranges::transform(flags, used.begin(), [](std::int32_t flag) { return static_cast<Usage>(flag); });
  }
  return used;
}

}  // namespace shoal::fsdp
