#include "survive/memory/record.hpp"

#include <ATen/Parallel.h>

#include <algorithm>
#include <utility>

#include "comm/digest.hpp"
#include "comm/hash.hpp"
#include "survive/keeper/held_files.hpp"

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
  constexpr std::int64_t kGrain = 1 << 20;
  const auto of_part = [&](std::int64_t first, std::int64_t end, comm::Digest sum) {
    for (; first < end; first += kTileBytes) {
      const std::span<const std::byte> tile = bytes.subspan(first, std::min(kTileBytes, end - first));
      if (copy != nullptr) std::ranges::copy(tile, copy + first);
      sum.add(tile, first);
    }
    return sum;
  };
  const auto add = [](comm::Digest sum, const comm::Digest& more) { return sum += more; };
  return at::parallel_reduce(0, std::ssize(bytes), kGrain, comm::Digest(), of_part, add).folded();
}

}  // namespace shoal::survival
