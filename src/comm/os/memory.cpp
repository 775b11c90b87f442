#include "comm/os/memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace shoal::comm {
namespace {

/// Guarded by process_mutex().
auto& mappings_by_file() {
  static auto& mapped = *new std::map<std::pair<dev_t, ino_t>, std::weak_ptr<Mapping>>;
  return mapped;
}

}  // namespace

Descriptor make_memory_file(const char* purpose, std::size_t bytes) {
  const std::string action = "making " + std::to_string(bytes) + " bytes of shared memory";
  // Past this limit ftruncate would raise SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    errno = EFBIG;
    throw_errno(action);
  }
  Descriptor file = Descriptor::from([&] { return memfd_create(purpose, MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (!file || fchmod(file.get(), S_IRUSR | S_IWUSR) != 0 || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    throw_errno(action);
  }
  fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL);
  return file;
}

std::shared_ptr<Mapping> Mapping::of(const Descriptor& file, bool keeps_file) {
  struct stat facts {};
  if (fstat(file.get(), &facts) != 0) throw_errno("inspecting shared memory");
  if (keeps_file) make_room_for_descriptors(1);
  Descriptor kept = keeps_file ? Descriptor::from([&] { return fcntl(file.get(), F_DUPFD_CLOEXEC, 0); }) : Descriptor();

  const std::lock_guard lock(process_mutex());
  auto& mapped = mappings_by_file();
  std::erase_if(mapped, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Mapping>& known = mapped[{facts.st_dev, facts.st_ino}];
  if (auto mapping = known.lock()) return mapping;
  const auto bytes = static_cast<std::size_t>(facts.st_size);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file.get(), 0);
  if (data == MAP_FAILED) throw_errno("mapping " + std::to_string(bytes) + " bytes of shared memory");
  // A core dump would fill in every page of a sparse file.
  madvise(data, bytes, MADV_DONTDUMP);
  auto mapping = std::make_shared<Mapping>(static_cast<std::byte*>(data), bytes);
  mapping->file_ = std::move(kept);
  known = mapping;
  return mapping;
}

std::shared_ptr<Mapping> Mapping::holding(const void* data, std::size_t bytes) {
  // Let go after the lock, which a mapping needs as it ends.
  std::vector<std::shared_ptr<Mapping>> all;
  const std::lock_guard lock(process_mutex());
  const auto* first = static_cast<const std::byte*>(data);
  for (const auto& [file, known] : mappings_by_file()) {
    const auto& mapping = all.emplace_back(known.lock());
    if (mapping && mapping->file_ && first >= mapping->data_ && first + bytes <= mapping->data_ + mapping->bytes_) {
      return mapping;
    }
  }
  return nullptr;
}

Mapping::~Mapping() { munmap(data_, bytes_); }

void make_present(const void* data, std::size_t bytes, bool for_writing) {
  // MADV_POPULATE_READ and _WRITE, which older C libraries do not declare.
  constexpr int kPopulateRead = 22;
  constexpr int kPopulateWrite = 23;
  const std::size_t before = reinterpret_cast<std::uintptr_t>(data) % page_bytes();
  madvise(const_cast<char*>(static_cast<const char*>(data)) - before, before + bytes,
          for_writing ? kPopulateWrite : kPopulateRead);
}

std::size_t page_bytes() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

std::size_t physical_memory_bytes() { return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * page_bytes(); }

}  // namespace shoal::comm
