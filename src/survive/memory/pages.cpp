#include "survive/memory/pages.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "comm/hash.hpp"
#include "survive/keeper/held_files.hpp"

namespace shoal::survival {
namespace {

std::uint64_t& first_word(const comm::Mapping& file) { return *reinterpret_cast<std::uint64_t*>(file.data()); }

/// The engine's files may begin with any bytes, but not with those of their own inode.
std::uint64_t scratch_mark(const comm::Mapping& file) {
  return comm::Hash().add(std::string_view("scratch")).add(inode_of(file.file())).value();
}

}  // namespace

/// Any thread may drop a block, also after the Pages.
struct Pages::FreeList {
  struct Block {
    std::shared_ptr<comm::Mapping> file;
    std::byte* data = nullptr;
  };

  std::mutex mutex;
  bool keeps_contents = false;
  std::multimap<std::size_t, Block> by_size;
  comm::OwnerProcess owner_process;

  void give(const Block& block, std::size_t bytes) {
    if (!owner_process.is_this_process()) return;
    const std::lock_guard lock(mutex);
    if (keeps_contents) return;
    give_back({block.data, bytes});
    by_size.emplace(bytes, block);
  }

  Block take(std::size_t bytes) {
    const std::lock_guard lock(mutex);
    const auto entry = by_size.extract(bytes);
    return entry ? entry.mapped() : Block{};
  }
};

Pages::Pages(bool is_scratch) : is_scratch_(is_scratch), free_list_(std::make_shared<FreeList>()) {}

bool Pages::is_scratch(const comm::Mapping& file) {
  return file.bytes() > comm::page_bytes() && first_word(file) == scratch_mark(file);
}

void Pages::keep_contents() {
  const std::lock_guard lock(free_list_->mutex);
  free_list_->keeps_contents = true;
}

std::shared_ptr<std::byte> Pages::allocate(std::size_t bytes, bool is_sparse) {
  // Pages that are never touched cost nothing.
  constexpr std::size_t kFileBytes = std::size_t{1} << 30;
  bytes = comm::round_up(bytes, comm::page_bytes());
  FreeList::Block block = free_list_->take(bytes);
  if (!block.file) {
    if (!file_ || used_ + bytes > file_->bytes()) {
      used_ = first_offset();
      file_ = comm::Mapping::of(comm::make_memory_file("shoal-state", std::max(used_ + bytes, kFileBytes)),
                                /*keeps_file=*/true);
      if (is_scratch_) first_word(*file_) = scratch_mark(*file_);
    }
    block = {file_, file_->data() + std::exchange(used_, used_ + bytes)};
  }
  if (!is_sparse) comm::make_present(block.data, bytes, /*for_writing=*/true);
  return {block.data, [block, bytes, free_list = free_list_](std::byte* /*data*/) { free_list->give(block, bytes); }};
}

std::shared_ptr<std::byte> Scratch::take(std::size_t bytes) {
  auto entry = idle_.extract(bytes);
  std::shared_ptr<std::byte> block = entry ? std::move(entry.mapped()) : pages_.allocate(bytes, is_sparse_);
  std::byte* const data = block.get();
  return {data, [this, bytes, block = std::move(block)](std::byte* /*data*/) mutable {
            idle_.emplace(bytes, std::move(block));
          }};
}

void give_back(std::span<std::byte> bytes) {
  void* first = bytes.data();
  std::size_t count = bytes.size();
  if (std::align(comm::page_bytes(), comm::page_bytes(), first, count) != nullptr)
    madvise(first, count - count % comm::page_bytes(), MADV_REMOVE);
}

}  // namespace shoal::survival
