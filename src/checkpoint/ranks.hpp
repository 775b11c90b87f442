#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "comm/codec.hpp"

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

  /// Returns every rank's value to the leader, and nothing to the others. Values are any that the codec takes.
  template <class T>
  std::vector<T> gather(const T& value) const {
    return exchange(Collective::Gather, value, 0);
  }
  /// The same to all.
  template <class T>
  std::vector<T> all_gather(const T& value) const {
    return exchange(Collective::AllGather, value, 0);
  }
  template <class T>
  T broadcast(const T& value, int root = 0) const {
    return std::move(exchange(Collective::Broadcast, value, root).front());
  }
  /// Returns the names that any rank has to all.
  std::set<std::string> unite(const std::set<std::string>& names) const;

  /// Runs `step`. If it throws on any rank, all run `undo` and then throw a CheckpointError with the message of the
  /// lowest such rank. A rank whose own exception is of another type gets that back instead.
  void together(const std::function<void()>& step, const std::function<void()>& undo = {}) const;

 private:
  enum class Collective : std::uint8_t { Gather, AllGather, Broadcast };

  template <class T>
  std::vector<T> exchange(Collective collective, const T& value, int root) const {
    if (size() == 1) return {value};
    std::vector<T> values;
    exchange_bytes(collective, comm::codec::frame(value), root, [&](std::string_view bytes) {
      values.push_back(comm::codec::take_frame<T>(bytes, bytes.size()).value());
    });
    return values;
  }
  /// What `receive` gets has zeros behind it, up to the length of the longest.
  void exchange_bytes(Collective collective, std::string bytes, int root,
                      const std::function<void(std::string_view)>& receive) const;
  std::int64_t largest(std::int64_t value) const;

  c10::intrusive_ptr<c10d::Backend> backend_;
  at::Device device_;
};

}  // namespace shoal::checkpoint
