#include "checkpoint/format/export_plan.hpp"

#include <algorithm>
#include <set>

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

void check_sources(const ExportedTensor& tensor, const ModelTensors& stored) {
  for (const Recipe* source : tensor.recipe.sources()) {
    const auto found = stored.find(source->source);
    if (found == stored.end()) {
      fail(Kind::Unfit, "it does not hold ", source->source, "; load it and save the whole model to export that");
    }
    if (found->second->type != TensorType{tensor.type.dtype, source->shape}) {
      fail(Kind::Unfit, tensor.name, " is made of ", source->source,
           ", which has another dtype or shape than it needs");
    }
  }
}

}  // namespace

ModelTensors model_tensors(const Manifest& manifest) {
  ModelTensors tensors;
  for (const StoredTensor& tensor : manifest.tensors) {
    for (const std::string& name : tensor.names) {
      if (name.starts_with(kModelPrefix)) tensors[name.substr(kModelPrefix.size())] = &tensor;
    }
  }
  return tensors;
}

std::vector<Bundle> plan_export(const Checkpoint& checkpoint) {
  std::vector<std::string> plans;
  for (const StoredTensor& tensor : checkpoint.manifest.tensors) {
    const std::string& name = tensor.names[0];
    if (common_name(name).value_or(name) == kExportName) plans.push_back(read_bytes(checkpoint, tensor));
  }
  return reading("cannot export " + checkpoint.folder.string(), [&] {
    std::vector<Bundle> bundles;
    for (const std::string& plan : plans) add_bundles(bundles, parse_json(plan));
    if (plans.empty()) bundles.push_back(plain_bundle(checkpoint));
    const ModelTensors stored = model_tensors(checkpoint.manifest);
    for (const Bundle& bundle : bundles) {
      for (const ExportedTensor& tensor : bundle.tensors) check_sources(tensor, stored);
    }
    return bundles;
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
