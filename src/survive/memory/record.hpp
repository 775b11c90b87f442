#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "comm/os/memory.hpp"
#include "fsdp/nn/fused_batch.hpp"

/// A *record* is one rank's state after one step, in a memory file that the keeper holds. It has a copy of each tensor,
/// or says in which other file the tensor lies *in place*. It may also carry the update that turns those tensors into
/// the step's: whoever finds it can then finish the step, however far the rank had come.
///
/// Only processes of one build and one job ever read it, so the format is these structs.
namespace shoal::survival {

struct Location {
  /// 0 for the record's own file.
  std::uint64_t inode = 0;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  /// Of bytes in place, by digest_of.
  std::uint64_t digest = 0;
  /// The tensor has been written outside the update, so no later record may leave it in place.
  bool must_copy = false;
};

/// AdamW's step of one parameter.
struct Update {
  enum Operand : std::uint8_t { Parameter, Average, Square, Maximum, Gradient };
  std::array<Location, Gradient + 1> operands;
  c10::ScalarType dtype = c10::kFloat;
  fsdp::AdamSettings settings;
};

enum class RecordState : std::uint8_t {
  Empty,      ///< Half written, or outdated.
  Written,    ///< Whole, and no update has begun.
  Committed,  ///< All ranks have written theirs.
  Invalid,    ///< It was committed, and then a tensor in place was written.
};

class Record {
 public:
  struct Section {
    std::int64_t offset = 0;
    std::int64_t bytes = 0;
  };

  struct Contents {
    /// Counts the job's recoveries.
    std::int64_t generation = 0;
    std::int64_t step = 0;
    int rank = 0;
    int ranks = 0;
    /// Of each operand, in one chunk of the update.
    std::int64_t chunk_bytes = 0;
    /// Of two checkpoint::Listings. `locations` has one for each entry of both.
    std::array<Section, 2> indexes;
    Section locations;
    Section updates;
    /// The old values of the chunk that is being updated.
    Section undo;
    std::int64_t bytes = 0;
  };

  struct Header {
    std::uint64_t magic = 0;
    std::atomic<RecordState> state;
    /// Twice the number of chunks that are done, and one more while the next is half done.
    std::atomic<std::int64_t> progress;
    /// The update is done, and the locations have their digests.
    std::atomic<bool> settled;
    Contents contents;
  };

  /// The sections start here.
  static constexpr std::int64_t kHeaderBytes = 4096;

  /// An empty record.
  static Record make(std::int64_t capacity);
  /// Nothing if the file is no record.
  static std::optional<Record> open(std::shared_ptr<comm::Mapping> file);

  std::shared_ptr<const comm::Mapping> file() const { return file_; }
  std::uint64_t inode() const { return inode_; }
  Header& header() const { return *reinterpret_cast<Header*>(file_->data()); }
  Contents& contents() const { return header().contents; }
  std::byte* at(std::int64_t offset) const { return file_->data() + offset; }

  std::span<Location> locations() const { return array<Location>(contents().locations); }
  std::span<Update> updates() const { return array<Update>(contents().updates); }
  std::string_view index(std::size_t listing) const;
  bool has_any_in_place() const;

 private:
  explicit Record(std::shared_ptr<comm::Mapping> file);

  template <typename Item>
  std::span<Item> array(Section section) const {
    return {reinterpret_cast<Item*>(at(section.offset)), static_cast<std::size_t>(section.bytes) / sizeof(Item)};
  }

  std::shared_ptr<comm::Mapping> file_;
  std::uint64_t inode_;
};

/// Memory files by inode.
using Files = std::map<std::uint64_t, std::shared_ptr<comm::Mapping>>;

std::span<std::byte> bytes_at(const Location& location, const Record& record, const Files& files);

/// Of all the bytes, to tell when a tensor has been written by a route that moves no version counter.
std::uint64_t digest_of(std::span<const std::byte> bytes);

}  // namespace shoal::survival
