#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "comm/kernels/kernels.hpp"

/// The words that the algorithms share. An *extent* is a run of bytes. A *list* of extents, or scatter-gather list, is
/// read or written as if it were contiguous, which is how single, coalesced and uneven calls become one case.
namespace shoal::comm {

struct Extent {
  std::byte* data = nullptr;  ///< Null reads as zeros. An input's bytes are never written, although the type allows it.
  std::size_t bytes = 0;
  bool accumulate = false;  ///< A reduction adds to this output.
};

using ExtentList = std::span<const Extent>;

inline std::size_t bytes_in(ExtentList list) {
  std::size_t bytes = 0;
  for (const Extent& extent : list) bytes += extent.bytes;
  return bytes;
}

/// A position in a list.
class Cursor {
 public:
  Cursor() = default;
  explicit Cursor(ExtentList list) : rest_(list) {}

  /// The next contiguous bytes, at most `limit` of them. Empty at the end of the list.
  Extent peek(std::size_t limit) const {
    if (rest_.empty()) return {};
    const Extent& extent = rest_.front();
    return {extent.data ? extent.data + offset_ : nullptr, std::min(limit, extent.bytes - offset_), extent.accumulate};
  }

  Extent take(std::size_t limit) {
    const Extent taken = peek(limit);
    offset_ += taken.bytes;
    if (!rest_.empty() && offset_ == rest_.front().bytes) {
      rest_ = rest_.subspan(1);
      offset_ = 0;
    }
    return taken;
  }

  /// Passes each extent of the next `bytes` to `visit`, stopping early at the end of the list.
  template <class Visit>
  void walk(std::size_t bytes, Visit visit) {
    while (bytes > 0 && !rest_.empty()) {
      const Extent extent = take(bytes);
      if (extent.bytes > 0) visit(extent);
      bytes -= extent.bytes;
    }
  }

  void skip(std::size_t bytes) {
    walk(bytes, [](const Extent&) {});
  }

 private:
  ExtentList rest_;
  std::size_t offset_ = 0;
};

/// Several lists, usually one for each rank. Clearing keeps the capacity, so a steady call allocates nothing.
///
/// Entries are written field by field, in place. Copying one that was just built makes the processor wait for its own
/// stores, and that is a large part of a small call.
class ExtentLists {
 public:
  void clear() {
    extents_.clear();
    lists_.clear();
  }

  /// Starts a further list, to which `add` appends.
  [[gnu::flatten]] ExtentLists& open() {
    lists_.emplace_back(extents_.size());
    return *this;
  }

  [[gnu::flatten]] void add(const Extent& extent) {
    if (extent.bytes == 0) return;
    Extent& added = extents_.emplace_back();
    added.data = extent.data;
    added.bytes = extent.bytes;
    added.accumulate = extent.accumulate;
    lists_.back().extents += 1;
    lists_.back().bytes += extent.bytes;
  }

  void add(Cursor& from, std::size_t bytes) {
    from.walk(bytes, [this](const Extent& extent) { add(extent); });
  }

  void add(ExtentList list) {
    for (const Extent& extent : list) add(extent);
  }

  int size() const { return static_cast<int>(lists_.size()); }
  ExtentList operator[](int index) const { return all().subspan(lists_[index].first, lists_[index].extents); }
  std::size_t bytes(int index) const { return lists_[index].bytes; }
  /// All the lists, end to end.
  ExtentList all() const { return extents_; }

  std::size_t longest() const {
    std::size_t bytes = 0;
    for (const Entry& list : lists_) bytes = std::max(bytes, list.bytes);
    return bytes;
  }

 private:
  struct Entry {
    explicit Entry(std::size_t first) : first(first) {}

    std::size_t first;
    std::size_t extents = 0;
    std::size_t bytes = 0;
  };
  std::vector<Extent> extents_;
  std::vector<Entry> lists_;
};

/// The part of `total` bytes that lies in [offset, offset + limit).
inline std::size_t clip(std::size_t total, std::size_t offset, std::size_t limit) {
  return offset < total ? std::min(total - offset, limit) : 0;
}

/// Runs the kernels over lists.
class ExtentKernels {
 public:
  explicit ExtentKernels(const Kernels& kernels) : kernels_(kernels) {}

  const Kernels& plain() const { return kernels_; }

  /// Each of these moves up to `bytes` and advances its cursors. `non_temporal` bypasses the cache.
  void pack(std::byte* to, Cursor& from, std::size_t bytes) const;
  void unpack(Cursor& to, const std::byte* from, std::size_t bytes, bool non_temporal = false) const;
  /// Skips what is already in place.
  void copy(Cursor& to, Cursor& from, std::size_t bytes, bool non_temporal = false) const;

  void copy(ExtentList to, ExtentList from, bool non_temporal = false) const {
    Cursor target(to);
    Cursor source(from);
    copy(target, source, bytes_in(from), non_temporal);
  }

  /// Reduces lists of equal length, and advances `output`. `factors` is as in Operands.
  void reduce(const Formula& formula, const ExtentLists& inputs, const double* factors, Cursor& output,
              bool non_temporal = false);

 private:
  const Kernels& kernels_;
  std::vector<Cursor> cursors_;
  std::vector<const std::byte*> pointers_;
  std::vector<std::byte> block_;
};

}  // namespace shoal::comm
