#include "checkpoint/nn/job.hpp"

#include <ATen/core/jit_type.h>

#include <memory>
#include <unordered_map>

#include "checkpoint/format/manifest.hpp"
#include "checkpoint/nn/optimizers.hpp"
#include "checkpoint/nn/values.hpp"

namespace shoal::checkpoint {
namespace {

std::vector<LocalTensor> describe_model(const ShardedModel& model) {
  std::vector<LocalTensor> tensors;
  for (const Shard& shard : model.shards()) {
    LocalTensor& local =
        tensors.emplace_back(LocalTensor{.tensor = shard.local, .slices = shard.slices, .is_parameter = true});
    const TensorSpec& spec = model.spec(shard.parameter);
    // A whole parameter may be one that the engine was told to ignore.
    local.synchronized = !spec.cutting_groups().empty();
    for (std::size_t axis = 0; axis < spec.placements().size(); ++axis) {
      local.has_replicas |= spec.placements()[axis].is_replicate() && spec.mesh().axes()[axis].group.size() > 1;
    }
    local.has_replicas &= local.synchronized;
    local.may_have_copies = local.synchronized && spec.mesh().size() < model.world().size();
  }
  std::unordered_map<const void*, std::size_t> buffers;
  for (const auto& buffer : model.module().named_buffers()) {
    const at::Tensor& tensor = buffer.value();
    if (!tensor.defined()) continue;
    const auto [place, added] = buffers.try_emplace(tensor.unsafeGetTensorImpl(), tensors.size());
    if (added) tensors.push_back({tensor, {ShardSlice{{}, tensor.sizes().vec(), 0, tensor.numel()}}});
    tensors[place->second].slices[0].names.push_back(buffer.key());
  }
  return tensors;
}

/// C++ has no DTensors, so it gets the whole of each.
void read_sharded(Json& value, std::vector<at::Tensor>& tensors, const Loaded& loaded) {
  if (value.is_object() && value.size() == 1 && value.contains("$sharded")) {
    tensors.push_back(loaded.read_whole(kExtraName, as_string(member(value["$sharded"], "name"), "a name")));
    value = {{"$tensor", tensors.size() - 1}};
  } else if (value.is_structured()) {
    for (Json& inner : value) read_sharded(inner, tensors, loaded);
  }
}

}  // namespace

std::map<std::string, std::string> describe_settings(const Optimizers& optimizers) {
  std::map<std::string, std::string> found;
  const std::vector<torch::optim::Optimizer*>& all = optimizers.all();
  for (std::size_t number = 0; number < all.size(); ++number) {
    const std::string owner = all.size() > 1 ? c10::str("optimizer ", number, ", ") : "";
    for (std::size_t group = 0; group < all[number]->param_groups().size(); ++group) {
      for (const auto& [key, text] : settings_as_text(*all[number], group)) {
        found[c10::str(key, " of ", owner, "group ", group)] = text;
      }
    }
  }
  return found;
}

JobState describe_job(const ShardedModel& model, const Optimizers& optimizers) {
  JobState state{.model = describe_model(model)};
  for (auto* optimizer : optimizers.all()) state.optimizers.push_back(describe_optimizer(*optimizer, state.model));
  if (!model.device().is_cpu()) state.accelerator = model.device();
  return state;
}

Document encode_extra(const Extra& extra) {
  c10::impl::GenericDict dict(c10::StringType::get(), c10::AnyType::get());
  for (const auto& [key, value] : extra) dict.insert(key, value);
  Document document;
  document.text = encode_value(dict, document.tensors).dump();
  check_json_limits(document.text);
  return document;
}

Extra decode_extra(const Document& document) {
  Extra extra;
  for (const auto& item : decode_value(parse_json(document.text), document.tensors).toGenericDict()) {
    extra[item.key().isString() ? item.key().toStringRef() : c10::str(item.key())] = item.value();
  }
  return extra;
}

LoadSteps steps_to_load(const ShardedModel& model, const Optimizers& optimizers, Documents& documents) {
  model.reshard();
  const auto installers = std::make_shared<std::vector<std::function<void()>>>();
  LoadSteps steps;
  steps.describe = [&, wanted = documents] {
    JobState state = describe_job(model, optimizers);
    state.documents = wanted;
    return state;
  };
  steps.accept = [&, installers](const Loaded& loaded) {
    documents = loaded.documents;
    if (documents.contains(kExtraName)) {
      Document& extra = documents.at(kExtraName);
      Json values = parse_json(extra.text);
      read_sharded(values, extra.tensors, loaded);
      extra.text = values.dump();
      // It is decoded again later, when nothing may fail any more.
      decode_extra(extra);
    }
    const std::vector<LocalTensor> tensors = describe_model(model);
    installers->clear();
    for (std::size_t i = 0; i < loaded.optimizers.size(); ++i) {
      installers->push_back(prepare_optimizer(*optimizers.all()[i], loaded.optimizers[i], tensors, model));
    }
  };
  steps.install = [&, installers] {
    model.zero_grad();
    for (const auto& install : *installers) install();
  };
  return steps;
}

}  // namespace shoal::checkpoint
