#include "checkpoint/frozen.hpp"

#include <c10/util/accumulate.h>

#include <algorithm>

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

constexpr std::int64_t kSampledElements = 16;

Part sample_of(const Part& part) {
  const auto count = std::min(kSampledElements, c10::multiply_integers(part.shape));
  return {part.names, {count}, intersect(part.range, {0, count}), part.offset};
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
    const at::Tensor then = incoming.read_whole(sample).narrow(0, held.range.first, held.range.count);
    const at::Tensor now = host_elements(local.tensor, {held.offset, held.range.count});
    // The same weights in another dtype differ by the rounding of bfloat16, or by float16's loss of tiny values.
    matches = then.dtype() == now.dtype() ? bytes_of(then) == bytes_of(now)
                                          : then.to(at::kDouble).allclose(now.to(at::kDouble), 0x1p-7, 0x1p-24, true);
  }
  return matches ? "" : part.names[0] + " was frozen and left out, and has other values in the model";
}

}  // namespace shoal::checkpoint
