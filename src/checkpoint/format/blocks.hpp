#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/format/checksum.hpp"
#include "checkpoint/format/file.hpp"
#include "checkpoint/format/manifest.hpp"
#include "checkpoint/format/parallel.hpp"
#include "checkpoint/format/progress.hpp"

/// Writing and reading files whose every block has a checksum.
namespace shoal::checkpoint {

class BlockWriter {
 public:
  /// For a file of `bytes`, in the blocks and parts that `manifest` gives.
  BlockWriter(const fs::path& path, std::int64_t bytes, const Manifest& manifest);

  void append(std::string_view bytes, Progress* progress = nullptr);
  /// Makes the file durable, and returns its checksums.
  std::vector<std::uint64_t> finish();

 private:
  std::unique_ptr<Storage::Writer> file_;
  std::int64_t block_bytes_;
  std::int64_t written_ = 0;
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

/// The reads that hold a subset of a tensor. The sink's `done` counts among those elements.
void add_reads(std::vector<FileRead>& reads, const StoredTensor& tensor, const Subset& subset, const Sink& sink);

/// Verified bytes that are kept for a second reading, for as long as there is room.
struct KeptBlocks {
  std::int64_t room = 0;
  /// By file and first byte.
  std::map<std::pair<int, std::int64_t>, std::shared_ptr<std::string>> spans;
};

/// Reads in any order, and keeps the file and the *span* that it read last: one block, or from a store several.
class CheckpointReader {
 public:
  explicit CheckpointReader(const Checkpoint& checkpoint, KeptBlocks* kept = nullptr)
      : checkpoint_(checkpoint), is_remote_(is_url(checkpoint.folder)), kept_(kept) {}

  /// From a store, starts fetching for these reads, which are sorted and will follow.
  void expect(const std::vector<FileRead>& reads);
  void read(const FileRead& wanted);
  void read(const StoredTensor& tensor, Range range, char* destination);

 private:
  struct Span {
    int file = -1;
    Range bytes;

    bool holds(int other_file, std::int64_t byte) const {
      return file == other_file && bytes.first <= byte && byte < bytes.end();
    }
  };

  /// The first span of those bytes of a file.
  Span span_of(int file, Range bytes) const;
  Excerpt locate(const Span& span) const;
  bool is_kept(const Span& span) const;
  void hold(int file, Range wanted);
  void fetch(const Span& span);
  void verify(const Span& span, std::string_view bytes) const;

  const Checkpoint& checkpoint_;
  bool is_remote_;
  KeptBlocks* kept_;
  std::optional<File> file_;
  Span held_;
  std::shared_ptr<std::string> buffer_ = std::make_shared<std::string>();
  /// The last comes first.
  std::vector<Span> expected_;
  std::optional<ReadAhead> ahead_;
};

/// Reads in file order, each block once, and gives the sinks only bytes that matched their checksum. With a
/// title, it shows its progress.
void run_reads(const Checkpoint& checkpoint, std::vector<FileRead> reads, const std::string& title = "",
               KeptBlocks* kept = nullptr);

/// The whole of a small tensor.
std::string read_bytes(const Checkpoint& checkpoint, const StoredTensor& tensor);

/// Verifies one of `shares` shares of the checkpoint. With one share for each file, share N is file N.
void verify_share(const Checkpoint& checkpoint, int share, int shares, const std::string& title = "");
/// For a reader that verifies only what it reads: checks that no slice lies in the header of one of a share's files.
void verify_headers(const Checkpoint& checkpoint, int share, int shares);

}  // namespace shoal::checkpoint
