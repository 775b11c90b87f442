#include "checkpoint/format/blocks.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

constexpr std::int64_t kFlushBytes = std::int64_t{8} << 20;

/// One file of a checkpoint, with the block that was read last.
class BlockReader {
 public:
  BlockReader(const Checkpoint& checkpoint, int file)
      : file_(File::open(checkpoint.folder / rank_file_name(file))),
        stored_(checkpoint.manifest.files[file]),
        block_bytes_(checkpoint.manifest.block_bytes) {
    if (const auto bytes = file_.size(); bytes != stored_.bytes) {
      fail(Kind::Damaged, file_.path().string(), bytes < stored_.bytes ? " is truncated" : " is too long", ": it has ",
           bytes, " bytes, and was written with ", stored_.bytes);
    }
  }

  void read(Range bytes, const Sink& sink) {
    for (auto next = bytes.first; next < bytes.end();) {
      const auto portion = block(next / block_bytes_).substr(next % block_bytes_, bytes.end() - next);
      if (sink) sink(next - bytes.first, portion);
      next += std::ssize(portion);
    }
  }

 private:
  std::string_view block(std::int64_t index) {
    if (index != held_) {
      const Range range = intersect({index * block_bytes_, block_bytes_}, {0, stored_.bytes});
      buffer_.resize(range.count);
      file_.read(range.first, buffer_.data(), range.count);
      if (checksum(buffer_) != stored_.checksums[index]) {
        fail(Kind::Damaged, file_.path().string(), " is damaged: bytes ", range.first, " to ", range.end() - 1,
             " do not match their checksum");
      }
      held_ = index;
    }
    return buffer_;
  }

  File file_;
  const StoredFile& stored_;
  std::int64_t block_bytes_;
  std::int64_t held_ = -1;
  std::string buffer_;
};

}  // namespace

BlockWriter::BlockWriter(const fs::path& path, std::int64_t block_bytes)
    : file_(File::create(path)), block_bytes_(block_bytes) {}

void BlockWriter::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const auto portion = bytes.substr(0, block_bytes_ - written_ % block_bytes_);
    running_.add(portion);
    file_.write(written_, portion);
    written_ += std::ssize(portion);
    bytes.remove_prefix(portion.size());
    if (written_ % block_bytes_ != 0) continue;
    checksums_.push_back(running_.take());
    if (written_ - flushed_ >= kFlushBytes) {
      file_.start_flushing(flushed_, written_ - flushed_);
      flushed_ = written_;
    }
  }
}

std::vector<std::uint64_t> BlockWriter::finish() {
  if (written_ % block_bytes_ != 0) checksums_.push_back(running_.take());
  file_.finish();
  return std::move(checksums_);
}

void add_reads(std::vector<FileRead>& reads, const StoredTensor& tensor, Range range, const Sink& sink) {
  const auto width = tensor.type.element_bytes();
  for (const Piece& piece : tensor.pieces) {
    const Range common = intersect(piece.range, range);
    if (common.count == 0) continue;
    const auto before = (common.first - range.first) * width;
    reads.push_back({piece.file,
                     {piece.offset + (common.first - piece.range.first) * width, common.count * width},
                     [sink, before](std::int64_t done, std::string_view bytes) { sink(before + done, bytes); }});
  }
}

void run_reads(const Checkpoint& checkpoint, std::vector<FileRead> reads) {
  std::sort(reads.begin(), reads.end(),
            [](const FileRead& a, const FileRead& b) { return std::tie(a.file, a.bytes) < std::tie(b.file, b.bytes); });
  for (auto wanted = reads.begin(); wanted != reads.end();) {
    const int file = wanted->file;
    BlockReader reader(checkpoint, file);
    for (; wanted != reads.end() && wanted->file == file; ++wanted) reader.read(wanted->bytes, wanted->sink);
  }
}

std::string read_bytes(const Checkpoint& checkpoint, const StoredTensor& tensor) {
  std::string contents(tensor.type.bytes(), '\0');
  std::vector<FileRead> reads;
  add_reads(reads, tensor, {0, tensor.type.elements()},
            [&](std::int64_t done, std::string_view bytes) { bytes.copy(contents.data() + done, bytes.size()); });
  run_reads(checkpoint, std::move(reads));
  return contents;
}

void verify_share(const Checkpoint& checkpoint, int share, int shares) {
  const Manifest& manifest = checkpoint.manifest;
  const std::int64_t files = std::ssize(manifest.files);
  // Every file is cut into `shares` slices, and a share is `files` consecutive slices.
  const Range mine{share * files, files};
  std::vector<FileRead> reads;
  for (int file = 0; file < files; ++file) {
    const std::int64_t start = std::int64_t{file} * shares;
    const Range slices = intersect(mine, {start, shares});
    if (slices.count == 0) continue;
    const StoredFile& stored = manifest.files[file];
    const auto edge = [&](std::int64_t slice) {
      return std::min(manifest.blocks_in(stored) * (slice - start) / shares * manifest.block_bytes, stored.bytes);
    };
    reads.push_back({file, {edge(slices.first), edge(slices.end()) - edge(slices.first)}});
  }
  run_reads(checkpoint, std::move(reads));
}

}  // namespace shoal::checkpoint
