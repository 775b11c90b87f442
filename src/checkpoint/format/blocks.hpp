#pragma once

#include <cstdint>
#include <functional>
#include <optional>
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

/// One checkpoint on disk.
struct Checkpoint {
  fs::path folder;
  Manifest manifest;
};

/// Receives the bytes that start `done` bytes into what was asked for. They are whole elements.
using Sink = std::function<void(std::int64_t done, std::string_view bytes)>;

/// A range of bytes to read from one of the files.
struct FileRead {
  int file = 0;
  Range bytes;
  Sink sink;
};

/// The reads that hold `range` of a tensor. The sink's `done` counts from the start of the range.
void add_reads(std::vector<FileRead>& reads, const StoredTensor& tensor, Range range, const Sink& sink);

/// Reads in file order, each block once, and gives the sinks only bytes that matched their checksum.
void run_reads(const Checkpoint& checkpoint, std::vector<FileRead> reads);

/// The whole of a small tensor.
std::string read_bytes(const Checkpoint& checkpoint, const StoredTensor& tensor);

/// Verifies one of `shares` shares of the checkpoint. With one share for each file, share N is file N.
void verify_share(const Checkpoint& checkpoint, int share, int shares);

}  // namespace shoal::checkpoint
