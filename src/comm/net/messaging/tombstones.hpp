#pragma once

#include <cstdint>
#include <deque>
#include <unordered_set>

namespace shoal::comm {

/// The groups that were closed most recently, so that what still arrives for them is dropped instead of kept.
class Tombstones {
 public:
  void add(std::uint64_t context) {
    if (!contexts_.insert(context).second) return;
    order_.push_back(context);
    if (order_.size() <= kMost) return;
    contexts_.erase(order_.front());
    order_.pop_front();
  }

  bool contains(std::uint64_t context) const { return contexts_.contains(context); }

 private:
  static constexpr std::size_t kMost = 1024;
  std::unordered_set<std::uint64_t> contexts_;
  std::deque<std::uint64_t> order_;
};

}  // namespace shoal::comm
