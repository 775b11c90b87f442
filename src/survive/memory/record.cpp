#include "survive/memory/record.hpp"

#include <ATen/Parallel.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "comm/hash.hpp"
#include "survive/keeper/held_files.hpp"
#include "survive/memory/quick_digest.hpp"

namespace shoal::survival {
namespace {

/// Other files hold tensors, which may hold any bytes, but not those of their own inode.
std::uint64_t magic_of(std::uint64_t inode) { return comm::Hash().add(std::string_view("record")).add(inode).value(); }

}  // namespace

Record::Record(std::shared_ptr<comm::Mapping> file) : file_(std::move(file)), inode_(inode_of(file_->file())) {}

Record Record::make(std::int64_t capacity) {
  Record record(comm::Mapping::of(comm::make_memory_file("shoal-record", capacity), /*keeps_file=*/true));
  record.header().magic = magic_of(record.inode_);
  return record;
}

std::optional<Record> Record::open(std::shared_ptr<comm::Mapping> file) {
  if (file->bytes() < kHeaderBytes || !file->file()) return std::nullopt;
  Record record(std::move(file));
  return record.header().magic == magic_of(record.inode_) ? std::optional(std::move(record)) : std::nullopt;
}

std::string_view Record::index(std::size_t listing) const {
  const std::span<char> text = array<char>(contents().indexes.at(listing));
  return {text.data(), text.size()};
}

Location Record::location_of(std::size_t entry) const {
  const Entry& own = entries()[entry];
  const Location base = own.region == Entry::kCopied ? Location{} : regions()[own.region].home();
  return {base.inode, base.offset + own.offset, own.bytes};
}

std::span<std::byte> bytes_at(const Location& location, const Record& record, const Files& files) {
  std::byte* start = location.inode == 0 ? record.at(0) : files.at(location.inode)->data();
  return {start + location.offset, static_cast<std::size_t>(location.bytes)};
}

std::uint64_t digest_of(std::span<const std::byte> bytes, std::byte* copy) {
  const auto of_tiles = [&](std::int64_t first, std::int64_t end, std::uint64_t sum) {
    for (std::int64_t offset = first * kTileBytes; offset < end * kTileBytes; offset += kTileBytes) {
      const std::span<const std::byte> tile = bytes.subspan(offset, std::min(kTileBytes, std::ssize(bytes) - offset));
      if (copy != nullptr) std::ranges::copy(tile, copy + offset);
      sum += digest_part(tile, offset);
    }
    return sum;
  };
  constexpr std::int64_t kGrain = 64;
  const std::int64_t tiles = (std::ssize(bytes) + kTileBytes - 1) / kTileBytes;
  return at::parallel_reduce(0, tiles, kGrain, std::uint64_t{0}, of_tiles, std::plus<>());
}

}  // namespace shoal::survival
