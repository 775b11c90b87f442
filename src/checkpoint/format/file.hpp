#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/checkpoint/storage.hpp"

/// Files and folders, in whichever storage their path names. Every failure is a CheckpointError that names the path.
namespace shoal::checkpoint {

namespace fs = std::filesystem;

/// Ends the name of a file that is renamed once it is whole.
inline constexpr std::string_view kUnfinishedSuffix = ".shoal-draft";

bool is_url(const fs::path& path);
/// Throws for a URL that is malformed, holds credentials, or has no storage.
Storage& storage_of(const fs::path& path);
/// `open` makes the storage of a scheme that has none yet.
void set_storage_opener(std::function<std::shared_ptr<Storage>(const std::string& scheme)> open);

/// A file that is open for reading. One that does not exist counts as damage.
class File {
 public:
  explicit File(fs::path path) : path_(std::move(path)), reader_(storage_of(path_).open(path_)) {}

  const fs::path& path() const { return path_; }
  std::int64_t size() const { return reader_->size(); }
  void read(std::int64_t offset, char* destination, std::int64_t bytes) const;

 private:
  fs::path path_;
  std::unique_ptr<Storage::Reader> reader_;
};

std::string read_file(const fs::path& path, std::int64_t max_bytes);
/// Makes a new file with durable contents.
void write_file(const fs::path& path, std::string_view contents);

/// Throws unless the two are equal. A store may take a request that was cut off, and so put an empty file over the
/// whole one of its retry.
void check_stored_size(const fs::path& path, std::int64_t stored, std::int64_t sent);

/// Whether the name can only mean an entry of the folder that it is joined to.
bool is_plain_name(std::string_view name);

inline bool is_present(const fs::path& path) { return storage_of(path).find(path) != Storage::Entry::None; }
inline bool is_folder(const fs::path& path) { return storage_of(path).find(path) == Storage::Entry::Folder; }
/// The names in a folder, sorted; none if it does not exist.
std::vector<std::string> list_folder(const fs::path& folder);
inline void remove_file(const fs::path& path) { storage_of(path).remove(path); }

}  // namespace shoal::checkpoint
