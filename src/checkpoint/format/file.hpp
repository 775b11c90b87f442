#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

/// Files and folders. Every failure is a CheckpointError that names the path.
namespace shoal::checkpoint {

namespace fs = std::filesystem;

class File {
 public:
  /// Opens a regular file for reading. One that does not exist counts as damage.
  static File open(const fs::path& path);
  /// Makes a file that must not exist yet.
  static File create(const fs::path& path);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const fs::path& path() const { return path_; }
  std::int64_t size() const;
  void read(std::int64_t offset, char* destination, std::int64_t bytes) const;
  void write(std::int64_t offset, std::string_view bytes);
  /// Lets the disk start on a written range now, so that finish() has little left to wait for.
  void start_flushing(std::int64_t offset, std::int64_t bytes);
  /// Makes the contents durable and closes the file.
  void finish();

 private:
  File(fs::path path, int flags, std::string_view action);

  fs::path path_;
  int descriptor_;
};

std::string read_file(const fs::path& path, std::int64_t max_bytes);
/// Makes a new file with durable contents.
void write_file(const fs::path& path, std::string_view contents);

/// Throws for a path such as s3://bucket/run, which would otherwise name a local folder called "s3:".
void refuse_url(const fs::path& path);
/// Whether the name can only mean an entry of the folder that it is joined to.
bool is_plain_name(std::string_view name);

/// Whether a path leads anywhere. Not being allowed to look is an error, not a no. NFS remembers for up to a minute
/// that a name was not found, so a no is checked against the folder's listing, and one that is out of date is waited
/// out. To watch for a file that another host will make, list the folder instead: that leaves nothing to remember.
bool is_present(const fs::path& path);
/// The names in a folder, sorted; none if it does not exist.
std::vector<std::string> list_folder(const fs::path& folder);
/// Makes a folder and its missing parents, durably.
void make_folders(const fs::path& folder);
void sync_folder(const fs::path& folder);
void rename_path(const fs::path& from, const fs::path& to);
void remove_file(const fs::path& path);
/// Leaves a folder alone if anything is in it.
void remove_empty_folder(const fs::path& folder);

}  // namespace shoal::checkpoint
