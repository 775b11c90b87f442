#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/contents.hpp"
#include "checkpoint/format/lock.hpp"
#include "checkpoint/save.hpp"

namespace shoal::checkpoint {

/// The model and the optimizers.
void add_tensors(Outgoing& outgoing, const JobState& state);
/// The documents, and the generators' states as they are now.
void add_documents(Outgoing& outgoing, const JobState& state);

/// One rank's side of a checkpoint in the making. A rank's *receipt* is its file's checksums as text, and stands for
/// the promise that the file is durable.
class Draft {
 public:
  /// A collective that divides the work, locks the root and makes the draft. With `copy`, the state may change
  /// afterwards.
  Draft(const Ranks& ranks, const fs::path& root, const Describe& describe, int keep_last, bool copy);

  const fs::path& root() const { return root_; }
  bool leads() const { return rank_ == 0; }

  /// Writes this rank's file, lets go of the state, and returns the receipt.
  std::string write(bool shows_progress);

  /// Receipts can travel through the draft's folder, where no collective can be used.
  void post_receipt(const std::string& receipt) const;
  /// On the leader: adds the receipts that have been posted, in rank order. Returns whether it has all.
  bool collect_receipts(std::vector<std::string>& receipts) const;

  /// These act only on the leader. Each lets go of the root's lock, commit() only if it succeeds.
  void commit(const std::vector<std::string>& receipts);
  void discard() noexcept;
  void unlock() { lock_.reset(); }

 private:
  void take_sources(const Outgoing& outgoing, std::string_view duties, bool copy);

  fs::path root_;
  int rank_;
  int keep_last_;
  std::string name_;
  FileLayout layout_;
  /// In the order of the file.
  std::vector<Outgoing::Source> sources_;
  /// Only the leader's lists files and tensors.
  Manifest manifest_;
  std::shared_ptr<FolderLock> lock_;
  bool has_tried_commit_ = false;
};

}  // namespace shoal::checkpoint
