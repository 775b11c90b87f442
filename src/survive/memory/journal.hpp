#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "survive/memory/record.hpp"
#include "survive/memory/tensor_files.hpp"

namespace shoal::survival {

/// The memory from a tensor's first element to its last.
std::span<const std::byte> extent_of(const at::Tensor& tensor);

/// Keeps one record true while the program changes the tensors that it has in place.
///
/// It also knows what their bytes should be, and so finds the ones that were written unannounced. A recovery from this
/// record then fails its digests, and later records copy those tensors.
class Journal {
 public:
  /// The names of tensors that were written unannounced go to `unannounced`. Without a record, it only finds those.
  Journal(TensorFiles& files, std::set<std::string>& unannounced) : files_(files), unannounced_(unannounced) {}

  /// The next region is `tensor`. Returns false, and adds nothing, if that overlaps an earlier one.
  bool add(const at::Tensor& tensor, const std::string& name, bool is_parameter, std::uint64_t digest);
  /// Follows the last add().
  void attach(const Record& record) { record_ = record; }

  /// Whether before_write() would have to copy anything.
  bool needs(std::span<const std::byte> written);
  void before_write(std::span<const std::byte> written);
  /// Logs the updates whose tensors are all in place and unchanged, and copies before the others.
  void step(const fsdp::FusedBatch& batch);
  bool has_written_parameters() const;

  /// The digest of a tensor as it is now. Unless `rereads`, that of a logged update's result is believed.
  std::uint64_t check(const at::Tensor& tensor, bool rereads);
  /// Leaves the record with copies of its own, in TensorFiles::copies(), and with no update.
  void detach();

 private:
  /// A region, or a gradient that an update needs.
  struct Place {
    /// Memory that is let go may be used again, or emptied.
    at::Tensor alive;
    std::size_t bytes = 0;
    std::string name;
    bool is_parameter = false;
    int region = Entry::kCopied;
    MemoryRegion* gradient = nullptr;
    /// Nothing after a write that was announced.
    std::optional<std::uint64_t> expected;
    bool is_updated = false;
    bool has_moved = false;
  };
  using Places = std::map<const std::byte*, Place>;

  std::ranges::subrange<Places::iterator> overlapping(std::span<const std::byte> bytes);
  /// Null unless the place is exactly the tensor.
  Place* find(const at::Tensor& tensor);
  void expect(Place& place, std::uint64_t actual);
  void move(const std::byte* data, Place& place);
  /// Returns the changed operands, or nothing if the update cannot be logged.
  std::optional<std::array<Place*, kChangedOperands>> log(const fsdp::FusedBatch& batch, std::size_t index,
                                                          bool is_first);

  TensorFiles& files_;
  std::set<std::string>& unannounced_;
  std::optional<Record> record_;
  Places places_;
  int regions_ = 0;
  std::vector<std::shared_ptr<std::byte>> copies_;
  std::vector<std::shared_ptr<std::byte>> codes_;
};

}  // namespace shoal::survival
