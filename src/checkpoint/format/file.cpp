#include "checkpoint/format/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <system_error>
#include <thread>
#include <utility>

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

[[noreturn]] void refused(std::string_view action, const fs::path& path, int code = errno) {
  fail(Kind::System, "cannot ", action, " ", path.string(), ": ", std::generic_category().message(code));
}

bool means_absent(int code) { return code == ENOENT || code == ENOTDIR; }

/// Half as long again as NFS remembers by default.
constexpr auto kLongestStaleness = std::chrono::seconds(90);
constexpr auto kStaleInterval = std::chrono::milliseconds(50);

bool can_look_up(const fs::path& path) {
  struct stat status {};
  return ::lstat(path.c_str(), &status) == 0;
}

/// Whether the path fails at a name that its folder lists. Opening a folder asks the server for its present state,
/// which on Linux also makes the host forget its stale answers.
bool is_hidden(const fs::path& path) {
  fs::path folder = ".";
  for (const fs::path& name : path) {
    if (can_look_up(folder / name)) {
      folder /= name;
      continue;
    }
    std::error_code error;
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
      if (entry->path().filename() == name) return true;
    }
    return false;
  }
  return false;
}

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

void refuse_url(const fs::path& path) {
  // Python's paths squeeze the two slashes into one.
  const std::string& text = path.native();
  const auto slash = text.find('/');
  if (slash == text.npos || slash < 2 || text[slash - 1] != ':') return;
  if (std::isalpha(static_cast<unsigned char>(text[0])) == 0) return;
  fail(Kind::Unfit, text, " is a URL, and Shoal uses only file systems; give the path where that store is mounted, or ",
       "put ./ before a local name");
}

bool is_plain_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." && name.find_first_of(std::string_view("/\0", 2)) == name.npos;
}

bool is_present(const fs::path& path) {
  const auto reaches = [&] {
    if (::access(path.c_str(), F_OK) == 0) return true;
    if (!means_absent(errno)) refused("reach", path);
    return false;
  };
  const auto deadline = std::chrono::steady_clock::now() + kLongestStaleness;
  for (bool first = true; !reaches(); first = false) {
    // The stale answer may have been forgotten between the two looks.
    if (!is_hidden(path)) return reaches();
    if (std::chrono::steady_clock::now() > deadline) {
      fail(Kind::System, "the file system lists ", path.string(), " but has not found it for ",
           kLongestStaleness.count(), " s; on NFS, mount it with lookupcache=positive");
    }
    if (!first) std::this_thread::sleep_for(kStaleInterval);
  }
  return true;
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  if (!is_present(folder)) return names;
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
