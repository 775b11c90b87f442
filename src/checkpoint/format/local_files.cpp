#include "checkpoint/format/local_files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <system_error>
#include <thread>

#include "checkpoint/format/fail.hpp"
#include "comm/os/process.hpp"

namespace shoal::checkpoint {
namespace {

namespace fs = std::filesystem;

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

bool exists_by_now(const fs::path& path) {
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

comm::Descriptor open_file(const fs::path& path, int flags, std::string_view action) {
  comm::Descriptor file(::open(path.c_str(), flags | O_CLOEXEC, 0666));
  if (!file) refused(action, path);
  return file;
}

class LocalReader : public Storage::Reader {
 public:
  explicit LocalReader(const fs::path& path) : path_(path), file_(open_file(path, O_RDONLY, "open")) {}

  std::int64_t size() const override {
    struct stat status {};
    if (::fstat(file_.get(), &status) != 0) refused("examine", path_);
    return status.st_size;
  }

  std::int64_t read(std::int64_t offset, std::span<char> destination) const override {
    std::int64_t done = 0;
    while (done < std::ssize(destination)) {
      const auto got = ::pread(file_.get(), &destination[done], destination.size() - done, offset + done);
      if (got == 0) break;
      if (got < 0 && errno != EINTR) refused("read", path_);
      done += std::max<std::int64_t>(got, 0);
    }
    return done;
  }

 private:
  fs::path path_;
  comm::Descriptor file_;
};

class LocalWriter : public Storage::Writer {
 public:
  explicit LocalWriter(const fs::path& path)
      : path_(path), file_(open_file(path, O_WRONLY | O_CREAT | O_EXCL, "create")) {}

  void append(std::string_view bytes) override {
    while (!bytes.empty()) {
      const auto put = ::pwrite(file_.get(), bytes.data(), bytes.size(), written_);
      if (put < 0 && errno == EINTR) continue;
      if (put <= 0) refused("write", path_, put < 0 ? errno : ENOSPC);
      bytes.remove_prefix(put);
      written_ += put;
    }
    if (written_ - flushed_ < kFlushBytes) return;
    // The disk starts now, so that finish() has little left to wait for. It is only a hint: finish() reports any error.
    ::sync_file_range(file_.get(), flushed_, written_ - flushed_, SYNC_FILE_RANGE_WRITE);
    flushed_ = written_;
  }

  void finish() override {
    if (::fsync(file_.get()) != 0) refused("flush", path_);
    file_ = {};
  }

 private:
  static constexpr std::int64_t kFlushBytes = std::int64_t{8} << 20;

  fs::path path_;
  comm::Descriptor file_;
  std::int64_t written_ = 0;
  std::int64_t flushed_ = 0;
};

class LocalFiles : public Storage {
 public:
  Entry find(const std::string& path) override {
    if (!exists_by_now(path)) return Entry::None;
    std::error_code ignored;
    return fs::is_directory(path, ignored) ? Entry::Folder : Entry::File;
  }

  std::vector<std::string> list(const std::string& folder) override {
    std::vector<std::string> names;
    if (!exists_by_now(folder)) return names;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (error && !means_absent(error.value())) refused("list", folder, error.value());
    return names;
  }

  std::unique_ptr<Reader> open(const std::string& path) override {
    if (!exists_by_now(path)) fail(Kind::Damaged, path, " is missing");
    // Opening a pipe would wait for a writer.
    std::error_code ignored;
    if (!fs::is_regular_file(path, ignored)) fail(Kind::Damaged, path, " is not a regular file");
    return std::make_unique<LocalReader>(path);
  }

  std::unique_ptr<Writer> create(const std::string& path, std::int64_t /*bytes*/) override {
    return std::make_unique<LocalWriter>(path);
  }

  void remove(const std::string& path) override {
    if (::unlink(path.c_str()) != 0 && errno != ENOENT) refused("delete", path);
  }

  void remove_empty_folder(const std::string& folder) override {
    if (::rmdir(folder.c_str()) != 0 && errno != ENOENT && errno != ENOTEMPTY && errno != EEXIST) {
      refused("delete", folder);
    }
  }
};

}  // namespace

Storage& local_files() {
  // Never destroyed, because a save may finish while the process exits.
  static auto* const files = new LocalFiles;
  return *files;
}

void make_folders(const fs::path& folder) {
  fs::path parent = ".";
  for (const fs::path& name : folder) {
    const fs::path child = parent / name;
    if (!exists_by_now(child)) {
      if (::mkdir(child.c_str(), 0777) != 0 && errno != EEXIST) refused("make the folder", child);
      sync_folder(parent);
    }
    parent = child;
  }
}

void sync_folder(const fs::path& folder) {
  const comm::Descriptor opened = open_file(folder, O_RDONLY | O_DIRECTORY, "open");
  // Some network file systems cannot flush a folder, and have no need to.
  if (::fsync(opened.get()) != 0 && errno != EINVAL && errno != ENOTSUP) refused("flush", folder);
}

void rename_path(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) refused("rename", from);
}

void refused(std::string_view action, const fs::path& path, int code) {
  fail(Kind::System, "cannot ", action, " ", path.string(), ": ", std::generic_category().message(code));
}

}  // namespace shoal::checkpoint
