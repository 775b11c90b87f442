#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>

#include "checkpoint/format/blocks.hpp"
#include "checkpoint/ranks.hpp"
#include "checkpoint/save.hpp"
#include "checkpoint/state.hpp"

namespace shoal::checkpoint {

/// A front's part in a load. If one of these throws on one rank, all ranks fail.
struct LoadSteps {
  /// The documents that it names are the ones that are read, and its optimizers need no settings or state.
  Describe describe;
  /// Gives some of the separable names tensors of their own. All ranks call it, so it may be a collective.
  std::function<void(const std::set<std::string>&)> untie;
  /// If the model has tensors on the meta device, this is called once it is known to fit, and `describe` again after.
  std::function<void()> allocate;
  /// Decodes and checks what was read, and changes nothing yet.
  std::function<void(Loaded)> accept;
  /// Called once the model's tensors are loaded.
  std::function<void()> install;
  /// See LoadOptions.
  bool takes_first_copy = false;
  /// May be empty. It comes before `accept`, and returns whether it has changed the optimizers' groups.
  std::function<bool(const Documents&)> regroup;
};

void load_state(const Ranks& ranks, const std::filesystem::path& path, const LoadSteps& steps);
/// `state` is what `steps.describe` gave.
void load_from(const Ranks& ranks, JobState state, const std::function<Checkpoint()>& open, const LoadSteps& steps);

/// Has the front give these tied names tensors of their own, and returns the model's new description.
JobState with_ties_undone(JobState state, const std::set<std::string>& names, const LoadSteps& steps);
/// Gives a model on the meta device memory, and returns its new description.
JobState allocated(JobState state, const LoadSteps& steps);

}  // namespace shoal::checkpoint
