#include "checkpoint/frozen.hpp"

#include <algorithm>
#include <map>

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

constexpr std::int64_t kSampledElements = 16;

bool matches_sample(const Incoming& incoming, const StoredTensor& sample, const LocalTensor& local,
                    const ShardSlice& slice) {
  const auto count = std::min(kSampledElements, product_from(slice.shape, 0));
  if (sample.type.shape != Shape{count}) return false;
  const Selection held = selection_of(slice);
  bool matches = true;
  held.for_each_run(held.positions_in({0, count}), [&](Range run, std::int64_t position) {
    const at::Tensor then = incoming.read_whole(sample).narrow(0, run.first, run.count);
    const at::Tensor now = host_elements(local.tensor, {slice.offset + position, run.count});
    // The same weights in another dtype differ by the rounding of bfloat16, or by float16's loss of tiny values.
    matches &= then.dtype() == now.dtype() ? bytes_of(then) == bytes_of(now)
                                           : then.to(at::kDouble).allclose(now.to(at::kDouble), 0x1p-7, 0x1p-24, true);
  });
  return matches;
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
    for (const ShardSlice& slice : local.slices) {
      for (const std::string& name : slice.names) local.left_out = local.left_out && !keep.contains(name);
    }
  }
}

const StoredTensor* find_frozen(const Incoming& incoming, const LocalTensor& local, const ShardSlice& slice) {
  for (const std::string& name : slice.names) {
    if (const auto* frozen = incoming.find(std::string(kFrozenPrefix) + name, local, slice)) return frozen;
  }
  return nullptr;
}

std::string FrozenCheck::add(const Incoming& incoming, const StoredTensor& frozen, const LocalTensor& local,
                             const ShardSlice& slice) {
  const std::string& name = slice.names[0];
  if (local.tensor.is_meta()) return name + " was frozen and left out, and has no values in the model";
  if (frozen.digests.empty()) return matches_sample(incoming, frozen, local, slice) ? "" : describe_other_values(name);
  if (std::string misfit = find_misfit(frozen.type, local, slice); !misfit.empty()) return misfit;
  // If the dtypes differ, either may have been converted from the other.
  std::set dtypes{torch_dtype(frozen.type.dtype)};
  if (frozen.digests.contains(stored_dtype(local.tensor.scalar_type(), name)))
    dtypes.insert(local.tensor.scalar_type());
  slices_.push_back(
      {.names = {frozen.names[0]}, .subset = subset_of(slice), .digests = digests_of(local.tensor, slice, dtypes)});
  return "";
}

std::vector<std::string> FrozenCheck::judge(const Incoming& incoming,
                                            const std::vector<std::vector<WriteItem>>& reports) {
  std::map<const StoredTensor*, std::map<Subset, Digests>> tensors;
  std::set<const StoredTensor*> unequal;
  for (const auto& report : reports) {
    for (const WriteItem& item : report) {
      const StoredTensor* frozen = incoming.find_common(item.names.at(0));
      const auto known = tensors[frozen].try_emplace(item.subset, item.digests).first;
      if (known->second != item.digests) unequal.insert(frozen);
    }
  }
  std::vector<std::string> problems;
  for (const auto& [frozen, subsets] : tensors) {
    Digests whole;
    for (const auto& [subset, digests] : subsets) {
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
