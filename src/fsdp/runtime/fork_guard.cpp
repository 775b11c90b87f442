#include "fsdp/runtime/fork_guard.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <mutex>

namespace shoal::fsdp {
namespace {

/// Only a shared mapping can be mapped a second time in this way. Any other memory is the child's own already.
bool is_shared(std::byte* page, std::size_t bytes) {
  void* again = mremap(page, 0, bytes, MREMAP_MAYMOVE);
  return again != MAP_FAILED && munmap(again, bytes) == 0;
}

/// The shared pages that `ranges` touch, in rising order, with those that overlap joined.
std::vector<ForkGuard::Bytes> pages_of(std::vector<ForkGuard::Bytes> ranges) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  std::ranges::sort(ranges, {}, &ForkGuard::Bytes::data);
  std::vector<ForkGuard::Bytes> pages;
  for (const ForkGuard::Bytes range : ranges) {
    if (range.empty()) continue;
    const std::size_t before = reinterpret_cast<std::uintptr_t>(range.data()) % page;
    std::byte* const begin = range.data() - before;
    std::byte* const end = begin + (before + range.size() + page - 1) / page * page;
    if (!pages.empty() && begin < pages.back().data() + pages.back().size()) {
      pages.back() = {pages.back().data(), std::max(end, pages.back().data() + pages.back().size())};
    } else if (is_shared(begin, page)) {
      pages.emplace_back(begin, end);
    }
  }
  return pages;
}

}  // namespace

struct ForkGuard::Registry {
  /// Held from before a fork until after it.
  std::mutex mutex;
  std::vector<ForkGuard*> guards;
};

ForkGuard::Registry& ForkGuard::registry() {
  // Never destroyed, because models may outlive static objects.
  static Registry* const instance = [] {
    const auto before = [] {
      registry().mutex.lock();
      for (ForkGuard* guard : registry().guards) guard->make_copy();
    };
    const auto in_parent = [] { registry().mutex.unlock(); };
    const auto in_child = [] {
      for (ForkGuard* guard : registry().guards) guard->install_copy();
      registry().guards.clear();
      registry().mutex.unlock();
    };
    pthread_atfork(before, in_parent, in_child);
    return new Registry;
  }();
  return *instance;
}

ForkGuard::ForkGuard(const std::vector<Bytes>& own, const std::vector<Bytes>& others)
    : own_(pages_of(own)), others_(pages_of(others)) {
  const std::lock_guard lock(registry().mutex);
  registry().guards.push_back(this);
}

ForkGuard::~ForkGuard() {
  const std::lock_guard lock(registry().mutex);
  std::erase(registry().guards, this);
  unmap_copy();
}

void ForkGuard::drop_copy() {
  const std::lock_guard lock(registry().mutex);
  unmap_copy();
}

void ForkGuard::unmap_copy() {
  if (!copy_.empty()) munmap(copy_.data(), copy_.size());
  copy_ = {};
}

void ForkGuard::make_copy() {
  const bool fresh = copy_.empty();
  if (fresh) {
    std::size_t bytes = 0;
    for (const Bytes pages : own_) bytes += pages.size();
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return;
    copy_ = {static_cast<std::byte*>(memory), bytes};
  }
  std::byte* next = copy_.data();
  for (const Bytes pages : own_) {
    // A write would end the sharing with earlier children.
    if (fresh || std::memcmp(next, pages.data(), pages.size()) != 0) std::memcpy(next, pages.data(), pages.size());
    next += pages.size();
  }
}

void ForkGuard::install_copy() {
  for (const Bytes pages : others_) mprotect(pages.data(), pages.size(), PROT_READ);
  std::size_t offset = 0;
  for (const Bytes pages : own_) {
    const std::size_t bytes = pages.size();
    const int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
    // Without memory for a copy, the parent is still protected.
    if (copy_.empty() || mremap(copy_.data() + offset, bytes, bytes, flags, pages.data()) == MAP_FAILED) {
      mprotect(pages.data(), bytes, PROT_READ);
    }
    offset += bytes;
  }
  copy_ = {};
}

}  // namespace shoal::fsdp
