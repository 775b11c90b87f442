#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/recovery.hpp"
#include "survive/keeper/held_files.hpp"
#include "survive/memory/record.hpp"
#include "survive/memory/tensor_files.hpp"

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
  Recorder(std::shared_ptr<HeldFilesClient> held_files, int rank, int ranks)
      : held_files_(std::move(held_files)), rank_(rank), ranks_(ranks) {}
  ~Recorder() { tensor_files_.keep_contents(); }
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  HeldFilesClient& held_files() { return *held_files_; }
  TensorFiles& tensor_files() { return tensor_files_; }
  /// `always_copied` has the names of tensors that must be copied.
  void begin_generation(std::int64_t generation, std::set<std::string> always_copied);

  /// Before the optimizers run. `written` are tensors that the front has seen changed since the last step.
  void prepare(bool defers, const std::vector<at::Tensor>& written);
  /// Does the part of the update whose tensors cannot stay in place.
  void write(std::int64_t step, Snapshot snapshot);
  /// Once all ranks have written. Does the rest of the update.
  void commit();
  /// Ends the run. Its last record gets a copy of what it has in place, so that the program may go on to write that.
  void seal();

  /// Makes `record` a copy of the last one, with nothing in place.
  void write_whole(std::optional<Record>& record);
  /// Leaves an empty record that the keeper holds, and that has room for `bytes`.
  void make_room(std::optional<Record>& record, std::int64_t bytes);

 private:
  /// A parameter, or optimizer state of its shape.
  struct StateTensor {
    at::Tensor tensor;
    std::string name;
    bool is_frozen = false;
    /// Empty if it is copied.
    std::optional<Location> location;
  };

  void adopt(const checkpoint::JobState& state);
  void locate_tensors(bool defers);
  std::vector<Update> divide(const std::vector<fsdp::FusedBatch>& batches);
  void copy_from_now_on(StateTensor& tracked);
  /// The last record has a tensor in place that is no longer as it says.
  void invalidate_last();
  void fill(std::optional<Record>& record, const std::vector<Update>& updates, bool copies_all);

  std::shared_ptr<HeldFilesClient> held_files_;
  int rank_;
  int ranks_;
  std::int64_t generation_ = 0;
  std::int64_t step_ = 0;

  TensorFiles tensor_files_;
  std::set<std::uint64_t> handed_over_;
  std::array<std::optional<Record>, 2> records_;
  /// What each has in place. Memory that is let go may be used again, or emptied.
  std::array<std::vector<at::Tensor>, 2> kept_alive_;
  std::vector<at::Tensor> gradients_;
  std::vector<at::Tensor> updated_;
  std::size_t newest_ = 0;

  /// The tensors, and then the documents.
  std::array<checkpoint::Listing, 2> listings_;
  std::vector<StateTensor> tensors_;
  /// For each of the first listing's entries.
  std::vector<StateTensor*> tensor_of_;
  std::set<std::string> always_copied_;
};

}  // namespace shoal::survival
