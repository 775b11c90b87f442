#pragma once

#include <ATen/core/ivalue.h>
#include <torch/optim/optimizer.h>

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "shoal/checkpoint/error.hpp"
#include "shoal/checkpoint/offline.hpp"
#include "shoal/checkpoint/storage.hpp"
#include "shoal/fsdp/sharded_model.hpp"

/// All ranks of the model call these together, between passes, with one path on a file system that they share, or
/// one URL of a registered Storage. When one rank fails, all throw.
namespace shoal {

/// Values to keep with a checkpoint: None, bools, numbers, strings, tensors, and lists, tuples and dicts of them.
using Extra = std::map<std::string, c10::IValue>;

/// None, one or several of LibTorch's SGD, Adam, AdamW, RMSprop and Adagrad, of Shoal's Muon and Adafactor, or of
/// classes derived from them.
class Optimizers {
 public:
  Optimizers() = default;
  template <typename... More>
  Optimizers(torch::optim::Optimizer& first, More&... more)  // NOLINT(google-explicit-constructor)
      : all_{&first, &more...} {}

  const std::vector<torch::optim::Optimizer*>& all() const { return all_; }

 private:
  std::vector<torch::optim::Optimizer*> all_;
};

struct SaveOptions {
  /// How many checkpoints remain in the folder, the new one included.
  int keep_last = 1;
  /// Leave out frozen parameters. A load then needs a model that already has their values, and checks them.
  bool trainable_only = false;
};

/// Adds a checkpoint to the folder `path`, durably. If it throws or is killed, the earlier checkpoint remains.
void save(const std::filesystem::path& path, const ShardedModel& model, const Optimizers& optimizers = {},
          const Extra& extra = {}, const SaveOptions& options = {});

/// A save that goes on in the background. It completes whether or not anyone waits, and the next save or load waits
/// for it. If it fails and no one was told, the process exits with 1.
class PendingSave {
 public:
  /// Returns once the checkpoint is durable, or throws. All ranks must call it, or none.
  void wait() const { wait_(); }

 private:
  explicit PendingSave(std::function<void()> wait) : wait_(std::move(wait)) {}
  friend class Run;
  friend PendingSave async_save(const std::filesystem::path&, const ShardedModel&, const Optimizers&, const Extra&,
                                const SaveOptions&);

  std::function<void()> wait_;
};

/// As save(), but returns once this rank's shards are copied.
PendingSave async_save(const std::filesystem::path& path, const ShardedModel& model, const Optimizers& optimizers = {},
                       const Extra& extra = {}, const SaveOptions& options = {});

struct LoadOptions {
  /// If ranks saved the same shard with different values, and this job is laid out in another way, take the lowest
  /// ranks' values. Otherwise that is an error.
  bool take_first_copy = false;
};

/// Loads the newest checkpoint in `path`, however it was sharded, and returns its extra values. Everything is verified
/// before anything is changed. Gradients are dropped. The random-number generators are restored only with an optimizer.
Extra load(const std::filesystem::path& path, const ShardedModel& model, const Optimizers& optimizers = {},
           const LoadOptions& options = {});

/// Loads Hugging Face weights: a safetensors file, an index, or a folder with either. Each rank reads only its shards.
/// A name matches with or without `prefix`, such as "transformer.". Returns the names that the model has no place for.
std::vector<std::string> load_pretrained(const std::filesystem::path& path, const ShardedModel& model,
                                         const std::string& prefix = "");

}  // namespace shoal
