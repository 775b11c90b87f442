#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/contents.hpp"
#include "checkpoint/state.hpp"
#include "survive/job/keeper_link.hpp"
#include "survive/memory/lodging.hpp"
#include "survive/memory/record.hpp"

namespace shoal::survival {

/// A rank's state, as its front describes it after a step.
struct Snapshot {
  /// Without `is_new`, only its documents and its accelerator count, and the tensors are those of the last one.
  checkpoint::JobState state;
  bool is_new = true;
  /// The optimizers have changed no tensor but their counts, and leave the rest to `batches`.
  bool defers = false;
  std::vector<fsdp::FusedBatch> batches;
};

/// Writes a rank's records. It takes turns between two, so that the last whole one is never touched.
class Recorder {
 public:
  Recorder(ShelfLink shelf, int rank, int ranks) : shelf_(std::move(shelf)), rank_(rank), ranks_(ranks) {}
  ~Recorder() { lodging_.bequeath(); }
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  const ShelfLink& shelf() const { return shelf_; }
  Lodging& lodging() { return lodging_; }
  /// `restless` has the names of tensors that must be copied.
  void begin_generation(std::int64_t generation, std::set<std::string> restless);

  /// Before the optimizers run. `written` are tensors that the front has seen changed since the last step.
  void prepare(bool defers, const std::vector<at::Tensor>& written);
  /// Does the part of the update whose tensors cannot stay in place.
  void write(std::int64_t step, Snapshot snapshot);
  /// Once all ranks have written. Does the rest of the update.
  void commit();

  /// Makes `record` a copy of the last one, with nothing in place.
  void write_whole(std::optional<Record>& record);
  /// Leaves a void record that the keeper holds, and that has room for `bytes`.
  void make_room(std::optional<Record>& record, std::int64_t bytes);

 private:
  static constexpr auto kLater = checkpoint::Outgoing::Compare::Later;

  /// A parameter, or optimizer state of its shape.
  struct Resident {
    at::Tensor tensor;
    std::string name;
    bool is_frozen = false;
    /// Empty if it is copied.
    std::optional<Place> place;
  };

  void adopt(const checkpoint::JobState& state);
  void settle_residents(bool defers);
  std::vector<Update> divide(const std::vector<fsdp::FusedBatch>& batches);
  void evict(Resident& resident);
  /// The last record has a tensor in place that is no longer as it says.
  void spoil();
  void fill(std::optional<Record>& record, const std::vector<Update>& updates, bool copies_all);
  void hand_over(std::span<const int> files);

  ShelfLink shelf_;
  int rank_;
  int ranks_;
  std::int64_t generation_ = 0;
  std::int64_t step_ = 0;
  bool has_keeper_ = true;

  Lodging lodging_;
  std::set<std::uint64_t> handed_over_;
  std::array<std::optional<Record>, 2> records_;
  /// What each has in place. Memory that is let go may be used again, or emptied.
  std::array<std::vector<at::Tensor>, 2> anchors_;
  std::vector<at::Tensor> gradients_;
  std::vector<at::Tensor> updated_;
  std::size_t newest_ = 0;

  /// The tensors, and then the documents.
  std::array<checkpoint::Outgoing, 2> outgoing_{checkpoint::Outgoing(kLater), checkpoint::Outgoing(kLater)};
  std::array<std::string, 2> offers_;
  std::vector<Resident> residents_;
  /// For each of the first list's sources.
  std::vector<Resident*> resident_of_;
  std::set<std::string> restless_;
};

}  // namespace shoal::survival
