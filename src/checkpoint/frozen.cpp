#include "checkpoint/frozen.hpp"

#include <ATen/ops/cat.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

constexpr std::int64_t kSampledElements = 16;

Part sample_of(const Part& part) {
  const auto count = std::min(kSampledElements, c10::multiply_integers(part.shape));
  const Selection held = part.selection();
  Grid grid(1);
  held.for_each_run(held.positions_in({0, count}), [&](Range run, std::int64_t /*position*/) {
    const bool adjoins = !grid[0].empty() && grid[0].back().end() == run.first;
    (adjoins ? grid[0].back() : grid[0].emplace_back(Range{run.first, 0})).count += run.count;
  });
  const Holding sampled = holding_of(grid, {count});
  return {part.names, {count}, sampled.range, part.offset, sampled.grid};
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

void add_samples(Outgoing& outgoing, const LocalTensor& frozen) {
  LocalTensor samples = frozen;
  for (Part& part : samples.parts) part = sample_of(part);
  outgoing.add(kFrozenPrefix, samples);
}

const StoredTensor* find_sample(const Incoming& incoming, const LocalTensor& local, const Part& part) {
  for (const std::string& name : part.names) {
    if (const auto* sample = incoming.find(concat(kFrozenPrefix, name), local.synchronized)) return sample;
  }
  return nullptr;
}

std::string compare_with_sample(const Incoming& incoming, const StoredTensor& sample, const LocalTensor& local,
                                const Part& part) {
  const Part held = sample_of(part);
  if (local.tensor.is_meta()) return part.names[0] + " was frozen and left out, and has no values in the model";
  bool matches = sample.type.shape == held.shape;
  if (matches && held.range.count > 0) {
    const at::Tensor all = incoming.read_whole(sample);
    std::vector<at::Tensor> runs;
    held.selection().for_each_run({0, held.range.count}, [&](Range run, std::int64_t /*position*/) {
      runs.push_back(all.narrow(0, run.first, run.count));
    });
    const at::Tensor then = at::cat(runs);
    const at::Tensor now = host_elements(local.tensor, {held.offset, held.range.count});
    // The same weights in another dtype differ by the rounding of bfloat16, or by float16's loss of tiny values.
    matches = then.dtype() == now.dtype() ? bytes_of(then) == bytes_of(now)
                                          : then.to(at::kDouble).allclose(now.to(at::kDouble), 0x1p-7, 0x1p-24, true);
  }
  return matches ? "" : part.names[0] + " was frozen and left out, and has other values in the model";
}

}  // namespace shoal::checkpoint
