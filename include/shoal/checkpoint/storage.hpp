#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/checkpoint/error.hpp"

namespace shoal {

/// Where checkpoints are kept: local files, or an object store behind URLs such as s3://bucket/run.
///
/// Every path is a whole URL. Calls come from several threads at once. What has been written or removed must show at
/// once, to all ranks. Retrying is the implementation's task, and an exception fails the save or load on all ranks.
class Storage {
 public:
  enum class Entry : std::uint8_t { None, File, Folder };

  /// For a file that does not exist, throw a CheckpointError of the kind Damaged.
  class Reader {
   public:
    virtual ~Reader() = default;
    virtual std::int64_t size() const = 0;
    /// Returns how many bytes it read, which is fewer than asked for only at the end of the file.
    virtual std::int64_t read(std::int64_t offset, std::span<char> destination) const = 0;
  };

  /// In a store, the file appears whole with finish(), in place of any earlier one, or not at all. A save fills its
  /// files one after another, and finishes several at once. So keep a small file in memory, and send it in finish().
  class Writer {
   public:
    virtual ~Writer() = default;
    virtual void append(std::string_view bytes) = 0;
    /// Makes the file durable.
    virtual void finish() = 0;
  };

  virtual ~Storage() = default;

  /// In a store, a folder is there if a file's path begins with it. Not being allowed to look is an error.
  virtual Entry find(const std::string& path) = 0;
  /// The names of all files and folders directly in it, in any order. None if it is no folder.
  virtual std::vector<std::string> list(const std::string& folder) = 0;
  /// The sizes of the files in a checkpoint's folder, by name. This opens each, so override it if a listing has them.
  virtual std::map<std::string, std::int64_t> sizes(const std::string& folder);
  virtual std::unique_ptr<Reader> open(const std::string& path) = 0;
  /// The file will have `bytes` bytes. Only an export's weights and a large manifest exceed 16 MiB.
  virtual std::unique_ptr<Writer> create(const std::string& path, std::int64_t bytes) = 0;
  /// A file that does not exist is no error.
  virtual void remove(const std::string& path) = 0;
  /// For a store that keeps empty folders. It must leave any other alone.
  virtual void remove_empty_folder(const std::string& /*folder*/) {}
};

/// From now on, this process keeps the checkpoints under `scheme`:// in `storage`. Call it on all ranks.
void register_storage(const std::string& scheme, std::shared_ptr<Storage> storage);

}  // namespace shoal
