#include "checkpoint/frozen.hpp"

#include <ATen/ops/cat.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <map>

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

constexpr std::int64_t kSampledElements = 16;

Part sample_of(const Part& part) {
  const auto count = std::min(kSampledElements, c10::multiply_integers(part.shape));
  const Selection held = part.selection();
  Region grid(1);
  held.for_each_run(held.positions_in({0, count}), [&](Range run, std::int64_t /*position*/) {
    const bool adjoins = !grid[0].empty() && grid[0].back().end() == run.first;
    (adjoins ? grid[0].back() : grid[0].emplace_back(Range{run.first, 0})).count += run.count;
  });
  const Holding sampled = holding_of(grid, {count});
  return {part.names, {count}, sampled.range, part.offset, sampled.grid};
}

bool matches_sample(const Incoming& incoming, const StoredTensor& sample, const LocalTensor& local, const Part& part) {
  const Part held = sample_of(part);
  if (sample.type.shape != held.shape) return false;
  if (held.range.count == 0) return true;
  const at::Tensor all = incoming.read_whole(sample);
  std::vector<at::Tensor> runs;
  held.selection().for_each_run({0, held.range.count}, [&](Range run, std::int64_t /*position*/) {
    runs.push_back(all.narrow(0, run.first, run.count));
  });
  const at::Tensor then = at::cat(runs);
  const at::Tensor now = host_elements(local.tensor, {held.offset, held.range.count});
  // The same weights in another dtype differ by the rounding of bfloat16, or by float16's loss of tiny values.
  return then.dtype() == now.dtype() ? bytes_of(then) == bytes_of(now)
                                     : then.to(at::kDouble).allclose(now.to(at::kDouble), 0x1p-7, 0x1p-24, true);
}

std::string describe_other_values(const std::string& name) {
  return name + " was frozen and left out, and has other values in the model";
}

}  // namespace

void leave_out_frozen(JobState& state, const std::set<std::string>& keep) {
  for (std::size_t index = 0; index < state.model.size(); ++index) {
    LocalTensor& local = state.model[index];
    const auto was_stepped = [&](const OptimizerState& optimizer) { return optimizer.states.contains(index); };
    local.left_out =
        local.is_parameter && !local.tensor.requires_grad() && std::ranges::none_of(state.optimizers, was_stepped);
    for (const Part& part : local.parts) {
      for (const std::string& name : part.names) local.left_out = local.left_out && !keep.contains(name);
    }
  }
}

const StoredTensor* find_frozen(const Incoming& incoming, const LocalTensor& local, const Part& part) {
  for (const std::string& name : part.names) {
    if (const auto* frozen = incoming.find(std::string(kFrozenPrefix) + name, local, part)) return frozen;
  }
  return nullptr;
}

std::string FrozenCheck::add(const Incoming& incoming, const StoredTensor& frozen, const LocalTensor& local,
                             const Part& part) {
  const std::string& name = part.names[0];
  if (local.tensor.is_meta()) return name + " was frozen and left out, and has no values in the model";
  if (frozen.digests.empty()) return matches_sample(incoming, frozen, local, part) ? "" : describe_other_values(name);
  if (std::string misfit = find_misfit(frozen.type, local, part); !misfit.empty()) return misfit;
  // If the dtypes differ, either may have been converted from the other.
  std::set dtypes{torch_dtype(frozen.type.dtype)};
  if (frozen.digests.contains(stored_dtype(local.tensor.scalar_type(), name)))
    dtypes.insert(local.tensor.scalar_type());
  parts_.push_back({.names = {frozen.names[0]},
                    .range = part.range,
                    .grid = part.grid,
                    .digests = digests_of(local.tensor, part, dtypes)});
  return "";
}

std::vector<std::string> FrozenCheck::judge(const Incoming& incoming, const std::vector<std::string>& reports) {
  std::map<const StoredTensor*, std::map<Holding, Digests>> tensors;
  std::set<const StoredTensor*> unequal;
  for (const std::string& report : reports) {
    for (const Offer& part : parse_offers(report)) {
      const StoredTensor* frozen = incoming.find_common(part.names.at(0));
      const auto known = tensors[frozen].try_emplace({part.range, part.grid}, part.digests).first;
      if (known->second != part.digests) unequal.insert(frozen);
    }
  }
  std::vector<std::string> problems;
  for (const auto& [frozen, holdings] : tensors) {
    Digests whole;
    for (const auto& [holding, digests] : holdings) {
      for (const auto& [dtype, value] : digests) whole[dtype] += value;
    }
    const auto is_saved = [&saved = frozen->digests](const auto& each) { return saved.at(each.first) == each.second; };
    if (unequal.contains(frozen) || std::ranges::none_of(whole, is_saved)) {
      problems.push_back(describe_other_values(name_in_model(*frozen)));
    }
  }
  return problems;
}

}  // namespace shoal::checkpoint
