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
#include "survive/memory/reversal.hpp"

/// A *record* is one rank's state between two turns of its loop, in a memory file that the keeper holds. It has a copy
/// of each tensor, or says in which other file the tensor lies *in place*. As the next turn changes those, the record
/// learns where their old values have gone, and which updates to take back.
///
/// Only processes of one build and one job ever read it, so the format is these structs.
namespace shoal::survival {

struct Location {
  /// 0 for the record's own file.
  std::uint64_t inode = 0;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
};

/// A tensor in place. Before a write that is no logged update, it moves to a copy.
struct MemoryRegion {
  Location live;
  Location copy;
  bool has_moved = false;
  /// By digest_of, once all updates are taken back.
  std::uint64_t digest = 0;

  const Location& home() const { return has_moved ? copy : live; }
  /// A death leaves it at one or the other.
  void move_to(const Location& filled) {
    copy = filled;
    std::atomic_ref<bool>{has_moved}.store(true);
  }
};

/// The bytes of an entry of a checkpoint::Listing.
struct Entry {
  static constexpr int kCopied = -1;

  int region = kCopied;
  /// In the region, or in the record's file.
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  /// The tensor has been written unannounced, so no later record may leave it in place.
  bool must_copy = false;
};

/// AdamW's step of one parameter.
struct Update {
  std::array<int, kChangedOperands> regions{};
  MemoryRegion gradient;
  /// See reversal.hpp.
  Location codes;
  c10::ScalarType dtype = c10::kFloat;
  fsdp::AdamSettings settings;
  /// It is the first of a call, and so starts a chunk.
  bool is_first = false;
};

enum class RecordState : std::uint8_t {
  Empty,      ///< Half written, or outdated.
  Written,    ///< Whole.
  Committed,  ///< All ranks have written theirs.
  Invalid,    ///< It was committed, and has turned out to lack something.
};

class Record {
 public:
  struct Section {
    std::int64_t offset = 0;
    std::int64_t bytes = 0;
  };

  struct Contents {
    /// Counts the job's recoveries, and the records since the last. Two may follow the same step.
    std::int64_t generation = 0;
    std::int64_t serial = 0;
    std::int64_t step = 0;
    int rank = 0;
    int ranks = 0;
    /// Of each operand, in one chunk of an update.
    std::int64_t chunk_bytes = 0;
    /// Of two checkpoint::Listings. `entries` has one for each of both.
    std::array<Section, 2> indexes;
    Section entries;
    Section regions;
    /// Has room for an update of all regions.
    Section updates;
    /// The old values of the chunk that is half done.
    Section undo;
    std::int64_t bytes = 0;
  };

  struct Header {
    std::uint64_t magic = 0;
    std::atomic<RecordState> state;
    std::atomic<std::size_t> update_count;
    /// Twice the number of chunks that are updated, and one more while the next is half done.
    std::atomic<std::int64_t> progress;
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

  std::span<Entry> entries() const { return array<Entry>(contents().entries); }
  std::span<MemoryRegion> regions() const { return array<MemoryRegion>(contents().regions); }
  std::span<Update> room_for_updates() const { return array<Update>(contents().updates); }
  std::span<Update> updates() const { return room_for_updates().first(header().update_count); }
  std::string_view index(std::size_t listing) const;
  Location location_of(std::size_t entry) const;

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

/// Of all the bytes, to tell when a tensor has been written unannounced. With `copy` it also copies them there.
std::uint64_t digest_of(std::span<const std::byte> bytes, std::byte* copy = nullptr);

}  // namespace shoal::survival
