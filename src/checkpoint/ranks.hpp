#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shoal::checkpoint {

/// The few collectives that checkpoints need, over any backend. Rank 0 leads.
class Ranks {
 public:
  /// Without a backend, a world of one. `device` is where the backend wants its tensors.
  Ranks(c10::intrusive_ptr<c10d::Backend> backend, at::Device device) : backend_(std::move(backend)), device_(device) {}

  int rank() const { return backend_ ? backend_->getRank() : 0; }
  int size() const { return backend_ ? backend_->getSize() : 1; }
  bool leads() const { return rank() == 0; }
  const c10::intrusive_ptr<c10d::Backend>& backend() const { return backend_; }

  /// Returns every rank's text to the leader, and nothing to the others.
  std::vector<std::string> gather(const std::string& text) const;
  /// The same to all.
  std::vector<std::string> all_gather(const std::string& text) const;
  std::string broadcast(const std::string& text, int root = 0) const;
  /// Returns the names that any rank has to all. A name holds no line end.
  std::set<std::string> unite(const std::set<std::string>& names) const;

  /// Runs `step`. If it throws on any rank, all run `undo` and then throw a CheckpointError with the message of the
  /// lowest such rank. A rank whose own exception is of another type gets that back instead.
  void together(const std::function<void()>& step, const std::function<void()>& undo = {}) const;

 private:
  std::int64_t largest(std::int64_t value) const;

  c10::intrusive_ptr<c10d::Backend> backend_;
  at::Device device_;
};

}  // namespace shoal::checkpoint
