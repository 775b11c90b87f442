#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "comm/hosts/exchange.hpp"
#include "comm/hosts/shares.hpp"
#include "comm/shm/host.hpp"

namespace shoal::comm {

/// What a pipeline remembers of a window from one stage to the next.
struct Window {
  // Set by the caller before the first stage. `inputs` and `outputs` have a list for each member.
  ExtentLists inputs;
  ExtentLists outputs;
  Scratch unwanted;

  std::vector<std::size_t> counts;  // Of the elements that each host owns in this rank's lane.
  Shares shares;
  ExtentLists owned;  // By host.
  ExtentLists held;   // By block.
  Extent incoming;
  Extent totals;
  bool written = false;
};

/// The memory of the large calls, kept so that a steady call allocates nothing.
class Workspace {
 public:
  void prepare(int stages) {
    in_flight_ = Exchanger::kDepth * stages + 1;
    if (windows_.size() < in_flight_) windows_.resize(in_flight_);
    if (std::ssize(buffers_) < stages) buffers_.resize(stages);
  }

  Window& window(std::size_t index) { return windows_[index % in_flight_]; }

  /// A stage's buffers last until the window's next stage has run.
  struct Buffers {
    Scratch sums;
    Scratch incoming;
  };
  Buffers& buffers(std::size_t window, int stage) { return buffers_[stage][window % (Exchanger::kDepth + 1)]; }

 private:
  std::size_t in_flight_ = 1;
  std::vector<Window> windows_;
  std::vector<std::array<Buffers, Exchanger::kDepth + 1>> buffers_;
};

/// Cuts lists into windows that each take the same fraction of every list.
class WindowCutter {
 public:
  /// Cuts fall between elements of `size` bytes.
  WindowCutter(const ExtentLists& lists, std::size_t size, std::size_t windows)
      : lists_(lists), size_(size), windows_(windows) {
    cursors_.reserve(lists.size());
    for (int index = 0; index < lists.size(); ++index) cursors_.emplace_back(lists[index]);
  }

  void cut_next(ExtentLists& window) {
    window.clear();
    for (int index = 0; index < lists_.size(); ++index) {
      const std::size_t count = (lists_.bytes(index) / size_ + windows_ - 1) / windows_;
      window.open().add(cursors_[index], round_up(count, 16) * size_);
    }
  }

 private:
  const ExtentLists& lists_;
  std::size_t size_;
  std::size_t windows_;
  std::vector<Cursor> cursors_;
};

}  // namespace shoal::comm
