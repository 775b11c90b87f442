#include "checkpoint/format/export_plan.hpp"

#include <algorithm>
#include <set>
#include <stdexcept>

#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/recipe_json.hpp"

namespace shoal::checkpoint {
namespace {

std::string checked_file_name(const std::string& name) {
  if (!is_plain_name(name)) fail(Kind::Damaged, "it names a file outside the folder of the export");
  return name;
}

/// Ranks that hold different layers each describe their own, and the first to describe a file or a tensor counts.
void add_bundles(std::vector<Bundle>& bundles, const Json& plan) {
  if (plan.contains("refusal")) fail(Kind::Unfit, as_string(plan["refusal"], "a refusal"));
  for (const Json& item : as_array(member(plan, "bundles"), "bundles")) {
    const std::string& folder = as_string(member(item, "folder"), "a folder");
    auto bundle = std::ranges::find(bundles, folder, &Bundle::folder);
    if (bundle == bundles.end()) {
      bundle = bundles.insert(bundle, {.folder = folder.empty() ? folder : checked_file_name(folder),
                                       .is_adapter = member(item, "adapter") == true,
                                       .parameters = as_size(member(item, "parameters"), "parameters")});
    }
    for (const auto& [name, text] : as_object(member(item, "files"), "files")) {
      bundle->files.emplace(checked_file_name(name), as_string(text, "a file"));
    }
    std::set<std::string> known;
    for (const ExportedTensor& tensor : bundle->tensors) known.insert(tensor.name);
    for (const Json& tensor : as_array(member(item, "tensors"), "tensors")) {
      const std::string& name = as_string(member(tensor, "name"), "a name");
      if (known.insert(name).second) bundle->tensors.push_back({name, read_type(tensor), parse_recipe(tensor)});
    }
  }
}

/// For a checkpoint that carries no plan: the model's tensors under their own names.
Bundle plain_bundle(const Checkpoint& checkpoint) {
  Bundle bundle;
  const StoredTensor* config = checkpoint.manifest.find(kConfigName);
  if (config != nullptr) bundle.files["config.json"] = read_bytes(checkpoint, *config);
  for (const StoredTensor& tensor : checkpoint.manifest.tensors) {
    const std::string& first = tensor.names[0];
    if (first.starts_with(kFrozenPrefix)) {
      fail(Kind::Unfit, "it holds only the trainable parameters; load it and save the whole model to export that");
    }
    if (config != nullptr && first.starts_with(concat(kModelPrefix, "base_model.model."))) {
      fail(Kind::Unfit, "it holds a PEFT model, but not its adapter's configuration; load it and save it again");
    }
    if (!first.starts_with(kModelPrefix)) continue;
    bundle.parameters += tensor.type.elements();
    for (const std::string& stored_name : tensor.names) {
      if (!stored_name.starts_with(kModelPrefix)) continue;
      const std::string name = stored_name.substr(kModelPrefix.size());
      bundle.tensors.push_back({name, tensor.type, {.shape = tensor.type.shape, .source = name}});
      // from_pretrained ties weights again as the configuration says, whereas load_state_dict wants every name.
      if (config != nullptr) break;
    }
  }
  return bundle;
}

/// The tensors of the model's state dict, by their keys there.
class StateDict {
 public:
  StateDict(const Checkpoint& checkpoint, std::optional<int> rank) : checkpoint_(checkpoint), rank_(rank) {
    for (const StoredTensor& tensor : checkpoint.manifest.tensors) {
      for (const std::string& name : tensor.names) stored_[name] = &tensor;
    }
    for (const auto& [name, tensor] : stored_) {
      const std::string common(common_name(name));
      if (!common.starts_with(kModelPrefix) || (rank && value_of(*rank, common) != tensor)) continue;
      add(common.substr(kModelPrefix.size()), tensor);
    }
  }

  /// Adds the results of get_extra_state, and returns their keys.
  std::set<std::string> add_extra_state() {
    std::set<std::string> keys;
    for (int rank = rank_.value_or(0); rank <= rank_.value_or(std::ssize(checkpoint_.manifest.files) - 1); ++rank) {
      const StoredTensor* document = value_of(rank, kModulesName);
      const Json states = document == nullptr ? Json::object() : parse_json(read_bytes(checkpoint_, *document));
      for (const auto& [module, state] : as_object(states, "the extra state")) {
        const std::string key = module + (module.empty() ? "" : ".") + "_extra_state";
        const bool is_tensor = state.is_object() && state.size() == 1 && state.contains("$tensor");
        const StoredTensor* tensor =
            is_tensor ? value_of(rank, attachment_name(kModulesName, as_size(state["$tensor"], "a number"))) : nullptr;
        if (tensor == nullptr) {
          fail(Kind::Unfit, "its state dict has ", key, ", which is not stored as a plain tensor, so safetensors ",
               "cannot hold it. Load the checkpoint in one process, and save the model by its own means");
        }
        add(*keys.insert(key).first, tensor);
      }
    }
    return keys;
  }

  const StoredTensor& at(const std::string& key) const {
    const auto found = tensors_.find(key);
    if (found == tensors_.end()) {
      fail(Kind::Unfit, "it does not hold ", key, "; load it and save the whole model to export that");
    }
    if (differing_.contains(key)) {
      fail(Kind::Unfit, key, " was not the same on all the ranks that saved it. To export one rank's values, name ",
           "it: rank=0, or --rank 0");
    }
    return *found->second;
  }

 private:
  const StoredTensor* value_of(int rank, const std::string& name) const {
    auto found = stored_.find(own_name(rank, name));
    if (found == stored_.end()) found = stored_.find(name);
    return found == stored_.end() ? nullptr : found->second;
  }

  void add(const std::string& key, const StoredTensor* tensor) {
    if (tensors_.try_emplace(key, tensor).first->second != tensor) differing_.insert(key);
  }

  const Checkpoint& checkpoint_;
  std::optional<int> rank_;
  std::map<std::string, const StoredTensor*> stored_;
  std::map<std::string, const StoredTensor*> tensors_;
  std::set<std::string> differing_;
};

void add_sources(ExportPlan& plan, const ExportedTensor& tensor, const StateDict& state) {
  for (const Recipe* source : tensor.recipe.sources()) {
    const StoredTensor& stored = state.at(source->source);
    if (stored.type != TensorType{tensor.type.dtype, source->shape}) {
      fail(Kind::Unfit, tensor.name, " is made of ", source->source,
           ", which has another dtype or shape than it needs");
    }
    plan.sources[source->source] = &stored;
  }
}

}  // namespace

ExportPlan plan_export(const Checkpoint& checkpoint, std::optional<int> rank) {
  if (const auto ranks = std::ssize(checkpoint.manifest.files); rank && (*rank < 0 || *rank >= ranks)) {
    throw std::invalid_argument(concat("rank must be one of the ", ranks, " that saved, not ", *rank));
  }
  std::vector<std::string> plans;
  for (const StoredTensor& tensor : checkpoint.manifest.tensors) {
    const std::string& name = tensor.names[0];
    if (common_name(name) == kExportName) plans.push_back(read_bytes(checkpoint, tensor));
  }
  return reading("cannot export " + checkpoint.folder.string(), [&] {
    ExportPlan plan;
    for (const std::string& text : plans) add_bundles(plan.bundles, parse_json(text));
    if (plans.empty()) plan.bundles.push_back(plain_bundle(checkpoint));
    StateDict state(checkpoint, rank);
    for (Bundle& bundle : plan.bundles) {
      for (const std::string& key : bundle.is_adapter ? std::set<std::string>() : state.add_extra_state()) {
        const TensorType& type = state.at(key).type;
        bundle.tensors.push_back({key, type, {.shape = type.shape, .source = key}});
      }
      for (const ExportedTensor& tensor : bundle.tensors) add_sources(plan, tensor, state);
    }
    return plan;
  });
}

std::vector<std::vector<std::size_t>> divide_into_parts(const std::vector<std::int64_t>& bytes, std::int64_t limit) {
  std::vector<std::vector<std::size_t>> parts(1);
  std::int64_t filled = 0;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    if (!parts.back().empty() && bytes[i] > limit - filled) {
      parts.emplace_back();
      filled = 0;
    }
    parts.back().push_back(i);
    filled += bytes[i];
  }
  return parts;
}

}  // namespace shoal::checkpoint
