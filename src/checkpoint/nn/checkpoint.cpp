#include "shoal/checkpoint/checkpoint.hpp"

#include "checkpoint/format/manifest.hpp"
#include "checkpoint/frozen.hpp"
#include "checkpoint/load.hpp"
#include "checkpoint/nn/job.hpp"
#include "checkpoint/pretrained.hpp"
#include "checkpoint/save.hpp"

namespace shoal::checkpoint {
namespace {

Ranks ranks_of(const ShardedModel& model) { return {model.world().backend(), model.device()}; }

Describe describe_for_save(const ShardedModel& model, const Optimizers& optimizers, const Extra& extra,
                           const SaveOptions& options) {
  return [&] {
    JobState state = describe_job(model, optimizers);
    if (options.trainable_only) leave_out_frozen(state, {});
    if (!extra.empty()) state.documents[kExtraName] = encode_extra(extra);
    return state;
  };
}

}  // namespace
}  // namespace shoal::checkpoint

namespace shoal {

void save(const std::filesystem::path& path, const ShardedModel& model, const Optimizers& optimizers,
          const Extra& extra, const SaveOptions& options) {
  using namespace checkpoint;
  save_state(ranks_of(model), path, describe_for_save(model, optimizers, extra, options), options.keep_last);
}

PendingSave async_save(const std::filesystem::path& path, const ShardedModel& model, const Optimizers& optimizers,
                       const Extra& extra, const SaveOptions& options) {
  using namespace checkpoint;
  return PendingSave(start_saving_state(ranks_of(model), path, describe_for_save(model, optimizers, extra, options),
                                        options.keep_last));
}

Extra load(const std::filesystem::path& path, const ShardedModel& model, const Optimizers& optimizers,
           const LoadOptions& options) {
  using namespace checkpoint;
  Documents documents{{kExtraName, {}}};
  LoadSteps steps = steps_to_load(model, optimizers, documents);
  steps.takes_first_copy = options.take_first_copy;
  load_state(ranks_of(model), path, steps);
  return documents.contains(kExtraName) ? decode_extra(documents.at(kExtraName)) : Extra();
}

std::vector<std::string> load_pretrained(const std::filesystem::path& path, const ShardedModel& model,
                                         const std::string& prefix) {
  using namespace checkpoint;
  model.reshard();
  return load_weights(ranks_of(model), {.paths = {path}, .prefix = prefix},
                      {.describe = [&] { return describe_job(model, {}); }, .install = [&] { model.zero_grad(); }});
}

}  // namespace shoal
