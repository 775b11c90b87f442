#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/format/selection.hpp"
#include "checkpoint/format/tensor.hpp"
#include "shoal/fsdp/shard.hpp"

/// One rank's training state in plain terms. The C++ and Python fronts translate their models and optimizers to and
/// from it, and all the rest is common to them.
namespace shoal::checkpoint {

inline Subset subset_of(const ShardSlice& slice) {
  return slice.region.empty() ? Subset{{slice.first, slice.count}} : subset_of(slice.region, slice.shape);
}

inline Selection selection_of(const ShardSlice& slice) { return {slice.shape, subset_of(slice)}; }

/// A shard of a parameter, a flat shard of several, or a buffer.
struct LocalTensor {
  at::Tensor tensor;
  std::vector<ShardSlice> slices;
  bool is_parameter = false;
  /// Whether ranks that hold the same range are known to hold the same values. If not, the slices are whole tensors.
  bool synchronized = false;
  /// In a save: the tensor is frozen, and only digests of it are kept.
  bool left_out = false;
  /// In a load: its module takes other shapes, so a stored tensor that has one is handed to the front.
  bool resizable = false;
  /// It is synchronized within a mesh, and ranks outside that mesh may hold the same range with other values.
  bool may_have_copies = false;
  /// Ranks within its mesh may hold the same range. They should have the same values, and a save checks that.
  bool has_replicas = false;
};

/// JSON text, and the tensors that it refers to by number.
struct Document {
  std::string text;
  std::vector<at::Tensor> tensors;
  /// In a save: the sharded tensors that it refers to by name.
  std::vector<LocalTensor> shards;
};

using Documents = std::map<std::string, Document>;

struct ParameterState {
  /// Tensors with one element for each of the local parameter's.
  std::map<std::string, at::Tensor> elementwise;
  /// A JSON object with all else, such as the step.
  std::string values = "{}";
};

struct ParameterGroup {
  /// Indices into JobState::model.
  std::vector<std::size_t> parameters;
  /// A JSON object.
  std::string settings = "{}";
};

struct OptimizerState {
  /// Such as AdamW.
  std::string kind;
  std::vector<ParameterGroup> groups;
  /// By index into JobState::model, for the parameters that have state.
  std::map<std::size_t, ParameterState> states;
  /// What settings and values refer to.
  std::vector<at::Tensor> tensors;
  /// A JSON object with the state that belongs to no parameter.
  std::string rest = "{}";
  /// The class around the optimizer of that kind, if there is one. A load accepts it as a kind too.
  std::string wrapper;
  /// If the ranks divide whole parameters among them, the ones whose state this rank keeps.
  std::optional<std::set<std::size_t>> share;
  /// As a document's.
  std::vector<LocalTensor> shards;
};

struct JobState {
  std::vector<LocalTensor> model;
  std::vector<OptimizerState> optimizers;
  Documents documents;
  /// The device whose random numbers are saved beside the CPU's.
  std::optional<at::Device> accelerator;
  /// In a load: the tied names that the front can give a tensor of their own.
  std::set<std::string> separable;
  /// In a load: makes the contiguous tensors on the CPU that optimizers' state is read into.
  std::function<at::Tensor(at::IntArrayRef shape, at::ScalarType dtype)> allocate_state;
  /// In a load: gives the slice's elements of the named state where they already lie, or an undefined tensor.
  std::function<at::Tensor(const ShardSlice& slice, at::ScalarType dtype)> inherit_state;
};

/// What a load hands to the front to install. The optimizers have the groups of the ones that were described.
struct Loaded {
  std::vector<OptimizerState> optimizers;
  Documents documents;
  /// The resizable tensors that were saved with another shape, by name.
  std::map<std::string, at::Tensor> resized;
  /// Whether as many ranks saved as load.
  bool has_same_ranks = false;
  /// The documents in which the ranks that saved had different values.
  std::set<std::string> differing;
  /// For each document of random states. See RandomSource.
  std::map<std::string, std::uint64_t> salts;
  /// These work only within `accept`, on the sharded tensors of the document or optimizer called `owner`. The first
  /// returns a whole one. The second has a shard filled after `accept`.
  std::function<at::Tensor(const std::string& owner, const std::string& name)> read_whole;
  std::function<void(const std::string& owner, const LocalTensor& shard)> fill;
};

}  // namespace shoal::checkpoint
