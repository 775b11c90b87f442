#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/checksum.hpp"
#include "checkpoint/format/file.hpp"
#include "checkpoint/format/manifest.hpp"

/// Writing and reading files whose every block has a checksum.
namespace shoal::checkpoint {

class BlockWriter {
 public:
  BlockWriter(const fs::path& path, std::int64_t block_bytes);

  void append(std::string_view bytes);
  /// Makes the file durable, and returns its checksums.
  std::vector<std::uint64_t> finish();

 private:
  File file_;
  std::int64_t block_bytes_;
  std::int64_t written_ = 0;
  std::int64_t flushed_ = 0;
  RunningChecksum running_;
  std::vector<std::uint64_t> checksums_;
};

/// A range of bytes to read from one of the files.
struct FileRead {
  int file = 0;
  Range bytes;
  Sink sink;
};

struct Checkpoint {
  fs::path folder;
  Manifest manifest;
  /// For one that is not on disk. Its `folder` is only a name for messages, and a file of no bytes is a rank that was
  /// lost.
  std::function<void(const FileRead&)> read_from_memory;
};

/// The reads that hold `range` of a tensor, or `grid`. The sink's `done` counts among those elements.
void add_reads(std::vector<FileRead>& reads, const StoredTensor& tensor, Range range, const Sink& sink,
               const Grid& grid = {});

/// Reads in any order, and keeps the file and the block that it read last.
class CheckpointReader {
 public:
  explicit CheckpointReader(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {}

  void read(const FileRead& wanted);
  void read(const StoredTensor& tensor, Range range, char* destination);

 private:
  const File& open(int file);
  std::string_view block(int file, std::int64_t index);

  const Checkpoint& checkpoint_;
  std::optional<File> file_;
  int open_file_ = -1;
  std::int64_t held_block_ = -1;
  std::string buffer_;
};

/// Reads in file order, each block once, and gives the sinks only bytes that matched their checksum. With a
/// title, it shows its progress.
void run_reads(const Checkpoint& checkpoint, std::vector<FileRead> reads, const std::string& title = "");

/// The whole of a small tensor.
std::string read_bytes(const Checkpoint& checkpoint, const StoredTensor& tensor);

/// Verifies one of `shares` shares of the checkpoint. With one share for each file, share N is file N.
void verify_share(const Checkpoint& checkpoint, int share, int shares, const std::string& title = "");

}  // namespace shoal::checkpoint
