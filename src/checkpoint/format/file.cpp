#include "checkpoint/format/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

[[noreturn]] void refused(std::string_view action, const fs::path& path, int code = errno) {
  fail(Kind::System, "cannot ", action, " ", path.string(), ": ", std::generic_category().message(code));
}

bool means_absent(int code) { return code == ENOENT || code == ENOTDIR; }

}  // namespace

File::File(fs::path path, int flags, std::string_view action)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) refused(action, path_);
}

File::File(File&& other) noexcept : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

File File::open(const fs::path& path) {
  if (!is_present(path)) fail(Kind::Damaged, path.string(), " is missing");
  // Opening a pipe would wait for a writer.
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) fail(Kind::Damaged, path.string(), " is not a regular file");
  return {path, O_RDONLY, "open"};
}

File File::create(const fs::path& path) { return {path, O_WRONLY | O_CREAT | O_EXCL, "create"}; }

std::int64_t File::size() const {
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0) refused("examine", path_);
  return status.st_size;
}

void File::read(std::int64_t offset, char* destination, std::int64_t bytes) const {
  for (std::int64_t done = 0; done < bytes;) {
    const auto got = ::pread(descriptor_, destination + done, bytes - done, offset + done);
    if (got == 0) fail(Kind::Damaged, path_.string(), " is truncated: it ends before byte ", offset + bytes);
    if (got < 0 && errno != EINTR) refused("read", path_);
    done += std::max<std::int64_t>(got, 0);
  }
}

void File::write(std::int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const auto put = ::pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (put < 0 && errno == EINTR) continue;
    if (put <= 0) refused("write", path_, put < 0 ? errno : ENOSPC);
    bytes.remove_prefix(put);
    offset += put;
  }
}

void File::start_flushing(std::int64_t offset, std::int64_t bytes) {
  // Only a hint: finish() reports any error.
  ::sync_file_range(descriptor_, offset, bytes, SYNC_FILE_RANGE_WRITE);
}

void File::finish() {
  if (::fsync(descriptor_) != 0) refused("flush", path_);
  if (::close(std::exchange(descriptor_, -1)) != 0 && errno != EINTR) refused("close", path_);
}

std::string read_file(const fs::path& path, std::int64_t max_bytes) {
  const File file = File::open(path);
  const auto bytes = file.size();
  if (bytes > max_bytes) fail(Kind::Damaged, path.string(), " has ", bytes, " bytes; the limit is ", max_bytes);
  std::string contents(bytes, '\0');
  file.read(0, contents.data(), bytes);
  return contents;
}

void write_file(const fs::path& path, std::string_view contents) {
  File file = File::create(path);
  file.write(0, contents);
  file.finish();
}

bool is_present(const fs::path& path) {
  if (::access(path.c_str(), F_OK) == 0) return true;
  if (!means_absent(errno)) refused("reach", path);
  return false;
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && !means_absent(error.value())) refused("list", folder, error.value());
  std::sort(names.begin(), names.end());
  return names;
}

void make_folders(const fs::path& folder) {
  fs::path parent = ".";
  for (const fs::path& name : folder) {
    const fs::path child = parent / name;
    if (!is_present(child)) {
      if (::mkdir(child.c_str(), 0777) != 0 && errno != EEXIST) refused("make the folder", child);
      sync_folder(parent);
    }
    parent = child;
  }
}

void sync_folder(const fs::path& folder) {
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) refused("open", folder);
  const int code = ::fsync(descriptor) == 0 ? 0 : errno;
  ::close(descriptor);
  // Some network file systems cannot flush a folder, and have no need to.
  if (code != 0 && code != EINVAL && code != ENOTSUP) refused("flush", folder, code);
}

void rename_path(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) refused("rename", from);
}

void remove_file(const fs::path& path) {
  if (::unlink(path.c_str()) != 0 && errno != ENOENT) refused("delete", path);
}

void remove_empty_folder(const fs::path& folder) {
  if (::rmdir(folder.c_str()) != 0 && errno != ENOENT && errno != ENOTEMPTY && errno != EEXIST) {
    refused("delete", folder);
  }
}

}  // namespace shoal::checkpoint
