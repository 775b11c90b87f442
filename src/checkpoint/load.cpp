#include "checkpoint/load.hpp"

#include <algorithm>
#include <mutex>
#include <optional>
#include <utility>

#include "checkpoint/contents.hpp"
#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/folder.hpp"
#include "checkpoint/frozen.hpp"
#include "checkpoint/optimizer_state.hpp"
#include "comm/hash.hpp"
#include "shoal/backend/label.hpp"

namespace shoal::checkpoint {
namespace {

constexpr const char* kFrozenAdvice = "Load the weights that the training started from first";

/// One rank's side of a load. Nothing of the job's is changed before install().
class Load {
 public:
  Load(const Ranks& ranks, Checkpoint checkpoint, JobState state, bool takes_first_copy)
      : incoming_(std::move(checkpoint), ranks.rank(), ranks.size(), takes_first_copy),
        state_(std::move(state)),
        leads_(ranks.leads()) {}

  const Checkpoint& checkpoint() const { return incoming_.checkpoint(); }

  /// Finds every slice in the checkpoint. Returns a mark for each stored tensor: '1' if this rank has a place for it.
  /// With `compares`, it also reads the frozen parameters.
  std::string match(bool compares) {
    compares_ = compares;
    const auto& tensors = checkpoint().manifest.tensors;
    std::string used(tensors.size(), '0');
    std::vector<std::string> problems;
    matches_.clear();
    untied_.clear();
    for (const LocalTensor& local : state_.model) {
      check_slices(local);
      auto& found = matches_.emplace_back();
      for (const ShardSlice& slice : local.slices) {
        const StoredTensor* stored = match_slice(local, slice, problems);
        const StoredTensor* frozen = match_frozen(local, slice, problems);
        if (stored == nullptr && frozen == nullptr) problems.push_back(slice.names[0] + " is not there");
        if (stored != nullptr && frozen != nullptr) {
          problems.push_back(describe_tie(name_in_model(*frozen), name_in_model(*stored)));
        }
        found.push_back(stored != nullptr ? stored : frozen);
        for (const std::string& name : slice.names) {
          for (const auto prefix : {kModelPrefix, kFrozenPrefix}) {
            if (const auto* common = incoming_.find_common(std::string(prefix) + name))
              used[common - tensors.data()] = '1';
          }
        }
      }
    }
    refuse_misfits(checkpoint().folder, problems, lacks_frozen_ ? kFrozenAdvice : "");
    return used;
  }

  const std::vector<WriteItem>& report_frozen() const { return frozen_.report(); }

  void refuse_other_frozen(const std::vector<std::vector<WriteItem>>& reports) const {
    refuse_misfits(checkpoint().folder, FrozenCheck::judge(incoming_, reports), kFrozenAdvice);
  }

  /// Ranks may hold different layers, so only all of them together tell what has no place.
  void refuse_unused(const std::vector<std::string>& used_by_rank) const {
    std::vector<std::string> problems;
    const auto& tensors = checkpoint().manifest.tensors;
    for (std::size_t i = 0; leads_ && i < tensors.size(); ++i) {
      const std::string& name = tensors[i].names[0];
      if ((name.starts_with(kModelPrefix) || name.starts_with(kFrozenPrefix)) &&
          std::none_of(used_by_rank.begin(), used_by_rank.end(), [&](const auto& used) { return used.at(i) == '1'; })) {
        problems.push_back(name_in_model(tensors[i]) + " is there but not in the model");
      }
    }
    refuse_misfits(checkpoint().folder, problems);
  }

  void untie(const LoadSteps& steps) {
    is_described_anew_ = !untied_.empty();
    state_ = with_ties_undone(std::move(state_), untied_, steps);
  }

  Loaded read_all_but_model(const LoadSteps& steps) {
    is_described_anew_ |= std::ranges::any_of(state_.model, [](const auto& local) { return local.tensor.is_meta(); });
    state_ = allocated(std::move(state_), steps);
    Loaded loaded;
    for (const auto& [name, ignored] : state_.documents) {
      if (auto document = incoming_.read_document(name)) loaded.documents[name] = std::move(*document);
      if (incoming_.differs(name)) loaded.differing.insert(name);
      if (name.starts_with(kRandomPrefix)) loaded.salts[name] = incoming_.salt_for(name);
    }
    if (steps.regroup && steps.regroup(loaded.documents)) {
      state_ = steps.describe();
      is_described_anew_ = true;
    }
    if (is_described_anew_) match(/*compares=*/false);
    loaded.optimizers = read_optimizers(incoming_, state_, matches_);
    for (std::size_t index = 0; index < state_.model.size(); ++index) {
      const LocalTensor& local = state_.model[index];
      if (!is_resized(local, matches_[index])) continue;
      for (const std::string& name : local.slices[0].names)
        loaded.resized[name] = incoming_.read_whole(*matches_[index][0]);
    }
    loaded.has_same_ranks = !incoming_.resized();
    loaded.read_whole = [this](const std::string& owner, const std::string& name) {
      return incoming_.read_whole(require(incoming_.find(shard_prefix(owner) + name), name));
    };
    loaded.fill = [this](const std::string& owner, const LocalTensor& shard) { queue_shard(owner, shard); };
    // Only a job that resumes wants to draw the numbers that the saved one would have.
    if (state_.optimizers.empty()) return loaded;
    for (const auto& [name, generator] : generators_of(state_)) {
      const StoredTensor* stored = incoming_.find(name);
      if (stored == nullptr) continue;
      const at::Tensor saved = incoming_.read_whole(*stored);
      at::Generator trial = generator.clone();
      trial.set_state(saved);
      const std::uint64_t salt = incoming_.salt_for(name);
      if (salt != 0) trial.set_current_seed(comm::Hash().add(bytes_of(saved)).add(salt).value());
      random_states_.emplace_back(generator, salt == 0 ? saved : trial.get_state());
    }
    return loaded;
  }

  /// A store is too slow to read twice. So a rank verifies only its own ranges, and all but the model's as it reads
  /// them.
  void finish_reading() {
    incoming_.read_queued("sharded values");
    if (!is_url(checkpoint().folder)) return;
    std::vector<FileRead> reads;
    for_each_stored_slice([&](const StoredTensor& stored, const LocalTensor& /*local*/, const ShardSlice& slice) {
      add_reads(reads, stored, subset_of(slice), ignore_bytes);
    });
    incoming_.verify_ahead(std::move(reads));
  }

  void install() {
    for_each_stored_slice([&](const StoredTensor& stored, const LocalTensor& local, const ShardSlice& slice) {
      incoming_.queue(stored, local.tensor, slice);
    });
    try {
      incoming_.read_queued("the model");
    } catch (const CheckpointError& error) {
      fail(error.kind(), error.what(), ". It was sound a moment ago, so the model is now partly loaded");
    }
    for (auto& [generator, random_state] : random_states_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(random_state);
    }
    if (leads_ && !unequal_parameter_.empty()) {
      TORCH_WARN(unequal_parameter_, " was not the same on all the ranks that saved ", checkpoint().folder.string(),
                 ". This job is laid out differently, so every rank got the lowest rank's.");
    }
  }

 private:
  void for_each_stored_slice(
      const std::function<void(const StoredTensor&, const LocalTensor&, const ShardSlice&)>& visit) {
    for (std::size_t index = 0; index < state_.model.size(); ++index) {
      const LocalTensor& local = state_.model[index];
      if (is_resized(local, matches_[index])) continue;
      for (std::size_t slice = 0; slice < local.slices.size(); ++slice) {
        if (!is_frozen(matches_[index][slice]->names[0])) visit(*matches_[index][slice], local, local.slices[slice]);
      }
    }
  }

  const StoredTensor& require(const StoredTensor* stored, const std::string& name) const {
    if (stored == nullptr) fail(Kind::Damaged, checkpoint().folder.string(), " refers to ", name, ", but lacks it");
    return *stored;
  }

  void queue_shard(const std::string& owner, const LocalTensor& shard) {
    check_slices(shard);
    for (const ShardSlice& slice : shard.slices) {
      const StoredTensor& stored =
          require(incoming_.find(shard_prefix(owner) + slice.names[0], shard, slice), slice.names[0]);
      if (std::string misfit = find_misfit(stored.type, shard, slice); !misfit.empty()) {
        refuse_misfits(checkpoint().folder, {misfit});
      }
      incoming_.queue(stored, shard.tensor, slice);
    }
  }

  static bool is_resized(const LocalTensor& local, const std::vector<const StoredTensor*>& found) {
    return local.resizable && !is_frozen(found.at(0)->names[0]) && found[0]->type.shape != local.slices[0].shape;
  }

  const StoredTensor* match_slice(const LocalTensor& local, const ShardSlice& slice,
                                  std::vector<std::string>& problems) {
    const StoredTensor* found = nullptr;
    std::string keeper;
    for (const std::string& name : inseparable_first(state_, slice)) {
      const std::string stored_name = std::string(kModelPrefix) + name;
      const StoredTensor* stored = incoming_.find(stored_name, local, slice);
      if (stored == nullptr) continue;
      if (found == nullptr) {
        found = stored;
        keeper = name;
      }
      if (stored != found) note_untied(keeper, name, problems);
      if (stored != found || name == keeper) {
        std::string misfit = is_resized(local, {stored}) ? "" : find_misfit(stored->type, local, {{name}, slice.shape});
        if (!misfit.empty()) problems.push_back(std::move(misfit));
      }
      if (!local.is_parameter || !incoming_.varies(stored_name) || !problems.empty()) continue;
      if (!incoming_.check_copies(stored_name, local, slice) && (incoming_.resized() || local.synchronized)) {
        unequal_parameter_ = name;
      }
    }
    return found;
  }

  /// What the checkpoint has in the place of a slice that it left out, if anything.
  const StoredTensor* match_frozen(const LocalTensor& local, const ShardSlice& slice,
                                   std::vector<std::string>& problems) {
    const StoredTensor* frozen = find_frozen(incoming_, local, slice);
    if (frozen == nullptr || !compares_) return frozen;
    if (std::string problem = frozen_.add(incoming_, *frozen, local, slice); !problem.empty()) {
      problems.push_back(std::move(problem));
      lacks_frozen_ = true;
    }
    return frozen;
  }

  void note_untied(const std::string& keeper, const std::string& name, std::vector<std::string>& problems) {
    if (state_.separable.contains(name)) {
      untied_.insert(name);
    } else {
      problems.push_back(describe_tie(keeper, name));
    }
  }

  Incoming incoming_;
  JobState state_;
  bool leads_;
  Matches matches_;
  std::set<std::string> untied_;
  bool compares_ = false;
  bool is_described_anew_ = false;
  FrozenCheck frozen_;
  bool lacks_frozen_ = false;
  std::string unequal_parameter_;
  std::vector<std::pair<at::Generator, at::Tensor>> random_states_;
};

}  // namespace

JobState with_ties_undone(JobState state, const std::set<std::string>& names, const LoadSteps& steps) {
  if (names.empty()) return state;
  state = {};
  steps.untie(names);
  return steps.describe();
}

JobState allocated(JobState state, const LoadSteps& steps) {
  const auto find_meta = [&] {
    return std::find_if(state.model.begin(), state.model.end(),
                        [](const auto& local) { return local.tensor.is_meta(); });
  };
  if (find_meta() != state.model.end() && steps.allocate) {
    // References to the old tensors would stand in the way of swapping them.
    state = {};
    steps.allocate();
    state = steps.describe();
  }
  if (const auto meta = find_meta(); meta != state.model.end()) {
    fail(Kind::Unfit, meta->slices.at(0).names.at(0), " is on the meta device; give the model memory before loading");
  }
  return state;
}

void load_state(const Ranks& ranks, const fs::path& path, const LoadSteps& steps) {
  finish_background_save(ranks);
  const Label label("loading a checkpoint");

  // Only the leader looks, so that all ranks load the same checkpoint even if a newer one appears meanwhile.
  JobState state;
  std::string name;
  std::string manifest;
  ranks.together([&] {
    state = steps.describe();
    if (!ranks.leads()) return;
    name = find_checkpoint(path);
    manifest = read_manifest_text(checkpoint_folder(path, name));
  });
  name = ranks.broadcast(name);
  manifest = ranks.broadcast(manifest);

  load_from(
      ranks, std::move(state), [&] { return open_checkpoint(checkpoint_folder(path, name), manifest); }, steps);
}

void load_from(const Ranks& ranks, JobState state, const std::function<Checkpoint()>& open, const LoadSteps& steps) {
  std::optional<Load> load;
  std::string used;
  ranks.together([&] {
    load.emplace(ranks, open(), std::move(state), steps.takes_first_copy);
    used = load->match(/*compares=*/true);
  });
  const std::vector<std::string> used_by_rank = ranks.gather(used);
  const auto frozen_by_rank = ranks.gather(load->report_frozen());
  ranks.together([&] {
    load->refuse_unused(used_by_rank);
    load->refuse_other_frozen(frozen_by_rank);
    if (load->checkpoint().read_from_memory) return;
    if (is_url(load->checkpoint().folder)) return verify_headers(load->checkpoint(), ranks.rank(), ranks.size());
    verify_share(load->checkpoint(), ranks.rank(), ranks.size(), ranks.leads() ? "verifying a checkpoint" : "");
  });
  ranks.together([&] { load->untie(steps); });
  ranks.together([&] {
    steps.accept(load->read_all_but_model(steps));
    load->finish_reading();
  });
  ranks.together([&] {
    load->install();
    steps.install();
  });
}

}  // namespace shoal::checkpoint
