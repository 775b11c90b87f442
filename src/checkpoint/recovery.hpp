#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/load.hpp"

/// What a job that goes on after a fault needs besides saves and loads: checkpoints whose bytes stay wherever it keeps
/// them, and a look at the folder that it falls back on.
namespace shoal::checkpoint {

/// What a rank would save, with nothing copied.
struct Listing {
  struct Entry {
    std::string name;
    at::Tensor tensor;
    Range range;
  };
  std::vector<Entry> entries;
  /// Describes the entries, for the ranks of this job.
  std::string index;
};

/// The model and the optimizers.
Listing list_tensors(const JobState& state);
/// The documents, and the generators' states as they are now.
Listing list_documents(const JobState& state);

/// Those of torch, on the CPU and on `accelerator`, as documents of one tensor each.
Documents generator_states(const std::optional<at::Device>& accelerator);
/// Of those that `states` has.
void set_generator_states(const std::optional<at::Device>& accelerator, const Documents& states);
bool is_generator(const std::string& document);

/// Joins one rank's indexes, and adds what they need to know of the bytes. Entries are numbered through all of them.
std::string complete_index(std::span<const std::string_view> indexes,
                           const std::function<std::string_view(std::size_t entry, const std::string& name)>& bytes);

/// Bytes of an entry of a rank.
struct EntryRange {
  std::int64_t rank = 0;
  std::int64_t entry = 0;
  Range bytes;
};

struct MemoryCheckpoint {
  /// From complete_index, for each rank that saved. It is empty for one that is lost.
  std::vector<std::string> indexes;
  std::function<void(const EntryRange&, const Sink&)> read;
  /// May be empty. Gives the memory of one of this rank's own entries for an optimizer to keep, or null to have it
  /// read.
  std::function<std::shared_ptr<std::byte>(std::size_t entry)> adopt;
};

/// As load_state. It throws a CheckpointError of the kind Unfit if replicas do not make up for the lost ranks.
void load_from_memory(const Ranks& ranks, const MemoryCheckpoint& source, LoadSteps steps);

/// A collective. Keeps other jobs from saving to `root` while the result lives, unless this job cannot write there.
std::shared_ptr<void> reserve_folder(const Ranks& ranks, const std::filesystem::path& root);
/// A collective. The text of a document of the newest checkpoint, or `fallback`. Nothing if there is no checkpoint.
std::optional<std::string> read_newest_document(const Ranks& ranks, const std::filesystem::path& root,
                                                const std::string& name, const std::string& fallback);

}  // namespace shoal::checkpoint
