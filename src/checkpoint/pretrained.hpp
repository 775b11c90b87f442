#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/load.hpp"

namespace shoal::checkpoint {

/// Where published weights are, and how their names and layout differ from the model's.
struct WeightSource {
  /// Each is a safetensors file, an index, or a folder with either.
  std::vector<std::filesystem::path> paths;
  /// Without `translate`, a name matches with or without this.
  std::string prefix;
  /// Gets the shapes of the files' tensors, and whether they are known to be as the model has them. Returns JSON:
  /// {"recipes": {NAME: RECIPE}, "excused": [NAME]}. The model's tensors that are excused need no recipe.
  std::function<std::string(const std::map<std::string, Shape>&, bool)> translate;
  /// Follows the list of the tensors that do not fit.
  std::string advice;
};

/// Loads the files into the model, with every step but `accept`. Returns the names of the files' tensors that this
/// rank's model has no place for.
std::vector<std::string> load_weights(const Ranks& ranks, const WeightSource& source, const LoadSteps& steps);

}  // namespace shoal::checkpoint
