#include "shoal/checkpoint/checkpoint.hpp"

#include <ATen/core/jit_type.h>
#include <c10/util/accumulate.h>

#include <unordered_map>

#include "checkpoint/format/manifest.hpp"
#include "checkpoint/frozen.hpp"
#include "checkpoint/load.hpp"
#include "checkpoint/nn/optimizers.hpp"
#include "checkpoint/nn/values.hpp"
#include "checkpoint/pretrained.hpp"
#include "checkpoint/save.hpp"

namespace shoal::checkpoint {
namespace {

Ranks ranks_of(const ShardedModel& model) { return {model.world().backend(), model.device()}; }

std::vector<LocalTensor> describe_model(const ShardedModel& model) {
  std::vector<LocalTensor> tensors;
  for (const Shard& shard : model.shards()) {
    LocalTensor& local = tensors.emplace_back(LocalTensor{.tensor = shard.local, .is_parameter = true});
    for (const ShardSlice& slice : shard.slices) {
      local.parts.push_back({slice.names, slice.shape, {slice.first, slice.count}, slice.offset});
      // A whole parameter may be one that the engine was told to ignore.
      local.synchronized = local.synchronized || slice.count != c10::multiply_integers(slice.shape);
    }
  }
  std::unordered_map<const void*, std::size_t> buffers;
  for (const auto& buffer : model.module().named_buffers()) {
    const at::Tensor& tensor = buffer.value();
    if (!tensor.defined()) continue;
    const auto [place, added] = buffers.try_emplace(tensor.unsafeGetTensorImpl(), tensors.size());
    if (added) tensors.push_back({tensor, {Part{{}, tensor.sizes().vec(), {0, tensor.numel()}}}});
    tensors[place->second].parts[0].names.push_back(buffer.key());
  }
  return tensors;
}

JobState describe_job(const ShardedModel& model, const Optimizers& optimizers) {
  JobState state{.model = describe_model(model)};
  for (auto* optimizer : optimizers.all()) state.optimizers.push_back(describe_optimizer(*optimizer, state.model));
  if (!model.device().is_cpu()) state.accelerator = model.device();
  return state;
}

Describe describe_for_save(const ShardedModel& model, const Optimizers& optimizers, const Extra& extra,
                           const SaveOptions& options) {
  return [&] {
    JobState state = describe_job(model, optimizers);
    if (options.trainable_only) leave_out_frozen(state, {});
    if (extra.empty()) return state;
    c10::impl::GenericDict dict(c10::StringType::get(), c10::AnyType::get());
    for (const auto& [key, value] : extra) dict.insert(key, value);
    Document& document = state.documents[kExtraName];
    document.text = encode_value(dict, document.tensors).dump();
    check_json_limits(document.text);
    return state;
  };
}

Extra decode_extra(const Document& document) {
  Extra extra;
  for (const auto& item : decode_value(parse_json(document.text), document.tensors).toGenericDict()) {
    extra[item.key().isString() ? item.key().toStringRef() : c10::str(item.key())] = item.value();
  }
  return extra;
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

Extra load(const std::filesystem::path& path, const ShardedModel& model, const Optimizers& optimizers) {
  using namespace checkpoint;
  model.reshard();
  Extra extra;
  std::vector<std::function<void()>> installers;
  LoadSteps steps;
  steps.describe = [&] {
    JobState state = describe_job(model, optimizers);
    state.documents[kExtraName] = {};
    return state;
  };
  steps.accept = [&](const Loaded& loaded) {
    if (loaded.documents.contains(kExtraName)) extra = decode_extra(loaded.documents.at(kExtraName));
    const std::vector<LocalTensor> tensors = describe_model(model);
    for (std::size_t i = 0; i < loaded.optimizers.size(); ++i) {
      installers.push_back(prepare_optimizer(*optimizers.all()[i], loaded.optimizers[i], tensors));
    }
  };
  steps.install = [&] {
    model.zero_grad();
    for (const auto& install : installers) install();
  };
  load_state(ranks_of(model), path, steps);
  return extra;
}

std::vector<std::string> load_pretrained(const std::filesystem::path& path, const ShardedModel& model,
                                         const std::string& prefix) {
  using namespace checkpoint;
  model.reshard();
  return load_weights(ranks_of(model), {.paths = {path}, .prefix = prefix},
                      {.describe = [&] { return describe_job(model, {}); }, .install = [&] { model.zero_grad(); }});
}

}  // namespace shoal
