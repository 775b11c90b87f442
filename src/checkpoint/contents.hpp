#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "checkpoint/format/blocks.hpp"
#include "checkpoint/format/plan.hpp"
#include "checkpoint/random_sources.hpp"
#include "checkpoint/state.hpp"
#include "checkpoint/tensors.hpp"

/// A checkpoint's named tensors as one rank sees them: on their way out, and on their way in.
namespace shoal::checkpoint {

/// All that a rank could write.
class Outgoing {
 public:
  struct Source {
    at::Tensor tensor;
    Range range;
  };

  /// Whether tensors that are not synchronized get a checksum, by which ranks that differ are found.
  enum class Compare : std::uint8_t {
    Never,
    Now,
    Later,  ///< Their items have one, which is not yet theirs.
  };

  explicit Outgoing(Compare compare) : compare_(compare) {}

  /// Adds every slice, with the prefix before each of its names. Of one that is left out it adds only digests.
  void add(std::string_view prefix, const LocalTensor& local);
  void add(const std::string& name, const at::Tensor& whole);
  void add(const std::string& name, const Document& document);

  const std::vector<WriteItem>& items() const { return items_; }
  /// One for each item.
  const std::vector<Source>& sources() const { return sources_; }

 private:
  Compare compare_;
  std::vector<WriteItem> items_;
  std::vector<Source> sources_;
};

/// Finds stored tensors for a rank, and reads them in batches.
class Incoming {
 public:
  Incoming(Checkpoint checkpoint, int rank, int size, bool takes_first_copy = false);

  const Checkpoint& checkpoint() const { return checkpoint_; }
  int rank() const { return rank_; }
  /// Whether the job has another number of ranks than the one that saved.
  bool resized() const { return resized_; }
  /// Whether some ranks saved values of their own under this name.
  bool varies(const std::string& name) const { return varied_.contains(name); }
  /// The same for a document, with its tensors.
  bool differs(const std::string& document) const;

  /// The value of the lowest rank that had one. Null if there is none.
  const StoredTensor* find_common(const std::string& name) const;
  /// The value for this rank: its own in a job of the same size, and otherwise the common one. Random states follow
  /// choose_random_source.
  const StoredTensor* find(const std::string& name) const;
  /// RandomSource::salt, or 0 if several ranks saved and all had the same state of that name, as all then go on to.
  std::uint64_t salt_for(const std::string& name) const;
  /// The same for a slice. Ranks that must stay synchronized all get the common value, unless they hold the very copy
  /// that they saved.
  const StoredTensor* find(const std::string& name, const LocalTensor& local, const ShardSlice& slice) const;
  /// Whether this rank saved exactly this slice of it, in a job of the same size.
  bool wrote(const StoredTensor& stored, const ShardSlice& slice) const;
  /// Returns whether ranks saved copies of the tensor's shards that differ. Unless the load takes the first copy, it
  /// throws if this rank cannot have its own back.
  bool check_copies(const std::string& name, const LocalTensor& local, const ShardSlice& slice) const;

  at::Tensor read_whole(const StoredTensor& stored) const;
  /// With a `rank`, the one that it saved.
  std::optional<Document> read_document(const std::string& name, std::optional<int> rank = {}) const;

  /// Has the next read_queued() copy the slice of `stored` into `tensor`.
  void queue(const StoredTensor& stored, const at::Tensor& tensor, const ShardSlice& slice);
  /// `what` is for the leader's line of progress.
  void read_queued(const std::string& what);
  /// Verifies what these reads need, and keeps some of it for read_queued().
  void verify_ahead(std::vector<FileRead> reads);

 private:
  /// Whether the slice may take one of several copies. Replicas do not take those of different meshes.
  bool may_take_copy(const std::string& name, const LocalTensor& local) const;

  Checkpoint checkpoint_;
  int rank_;
  bool resized_;
  bool takes_first_copy_;
  std::vector<int> saved_ranks_;
  RandomSource random_source_;
  std::unordered_map<std::string, const StoredTensor*> by_name_;
  /// By common name, for the tensors whose copies differed.
  std::map<std::string, Copies> copies_;
  std::set<std::string> varied_;
  std::vector<FileRead> extents_;
  Filler filler_;
  KeptBlocks kept_;
};

/// What comes before the names of the sharded tensors of a document or an optimizer.
std::string shard_prefix(const std::string& owner);

}  // namespace shoal::checkpoint
