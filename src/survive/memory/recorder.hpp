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
#include "fsdp/runtime/fused_route.hpp"
#include "shoal/comm/request.hpp"
#include "survive/keeper/held_files.hpp"
#include "survive/memory/journal.hpp"
#include "survive/memory/record.hpp"
#include "survive/memory/spent_gradients.hpp"
#include "survive/memory/tensor_files.hpp"

namespace shoal::survival {

/// A rank's state, as its front describes it between two turns.
struct Snapshot {
  /// Without `is_new`, only its documents and its accelerator count, and the tensors are those of the last one.
  checkpoint::JobState state;
  bool is_new = true;
};

/// Writes a rank's records. It takes turns between two, so that the last whole one is never touched.
class Recorder final : public fsdp::StepObserver {
 public:
  Recorder(std::shared_ptr<HeldFilesClient> held_files, int rank, int ranks);
  ~Recorder() override { tensor_files_.keep_contents(); }
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  HeldFilesClient& held_files() { return *held_files_; }
  TensorFiles& tensor_files() { return tensor_files_; }
  SpentGradients& spent_gradients() { return spent_gradients_; }
  /// `always_copied` has the names of tensors that must be copied.
  void begin_generation(std::int64_t generation, std::set<std::string> always_copied);

  /// Before the first turn, which needs no record. It shows which tensors the program writes unannounced.
  void survey(const Snapshot& snapshot);
  void write(std::int64_t serial, std::int64_t step, const Snapshot& snapshot);
  /// Once all ranks have written. It does nothing a second time.
  void commit();
  /// For a program that goes on before that: the same, if `all_written` has ended when the older record needs a copy.
  void commit_after(comm::Request all_written) { all_written_ = std::move(all_written); }
  bool has_written_parameters() const { return journal() != nullptr && journal()->has_written_parameters(); }

  /// Gives the job's tensors the values of the first record, which is still the last. Returns whether any parameter had
  /// others.
  bool revert(const Snapshot& snapshot);
  /// Ends the run. Its last record gets a copy of what it has in place, so that the program may go on to write that.
  void seal();

  /// Makes `record` a copy of the last one, which has had no update, with nothing in place.
  void write_whole(std::optional<Record>& record);
  /// Leaves an empty record that the keeper holds, and that has room for `bytes`.
  void make_room(std::optional<Record>& record, std::int64_t bytes);

  void before_write(const at::Tensor& tensor, fsdp::Write write) override;
  void step(const fsdp::FusedBatch& batch) override;

 private:
  /// A parameter, or optimizer state of its shape.
  struct StateTensor {
    at::Tensor tensor;
    /// Of its parameter. If that is copied, whatever writes it unannounced may write its state too.
    const StateTensor* owner = nullptr;
    std::string name;
    int region = Entry::kCopied;
  };

  Journal* journal() const { return journals_.at(newest_).get(); }
  void adopt(const checkpoint::JobState& state);
  bool must_copy(const StateTensor& tracked) const;
  /// Adds the tensors that may stay in place to `next`, and returns their regions.
  std::vector<MemoryRegion> place_tensors(Journal& next);
  void fill(std::optional<Record>& record, Record::Contents contents, const std::vector<MemoryRegion>& regions);
  void release_older_for(std::span<const std::byte> written);

  std::shared_ptr<HeldFilesClient> held_files_;
  int rank_;
  int ranks_;
  std::int64_t generation_ = 0;
  int records_written_ = 0;

  TensorFiles tensor_files_;
  SpentGradients spent_gradients_;
  std::set<std::string> always_copied_;
  std::array<std::optional<Record>, 2> records_;
  /// The older is null once the newer record is committed.
  std::array<std::unique_ptr<Journal>, 2> journals_;
  std::size_t newest_ = 0;
  std::optional<comm::Request> all_written_;

  /// The tensors, and then the documents.
  std::array<checkpoint::Listing, 2> listings_;
  std::vector<StateTensor> tensors_;
  /// For each of the first listing's entries.
  std::vector<StateTensor*> tensor_of_;
  /// For each entry of the first record, while that is the last.
  std::vector<std::string> names_;
};

}  // namespace shoal::survival
