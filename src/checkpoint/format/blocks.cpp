#include "checkpoint/format/blocks.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/progress.hpp"

namespace shoal::checkpoint {
namespace {

constexpr std::int64_t kFlushBytes = std::int64_t{8} << 20;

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

void add_reads(std::vector<FileRead>& reads, const StoredTensor& tensor, Range range, const Sink& sink,
               const Grid& grid) {
  const auto width = tensor.type.element_bytes();
  const Selection wanted(tensor.type.shape, {range, grid});
  const Range span = wanted.span();
  for (const Piece& piece : tensor.pieces) {
    if (piece.grid.empty() ? intersect(piece.range, span).count == 0 : are_apart(piece.grid, grid)) continue;
    const Selection stored(tensor.type.shape, {piece.range, piece.grid});
    const Range positions = stored.positions_in(span);
    if (positions.count == 0) continue;
    // Takes the piece's bytes run by run, each at its place in the whole tensor.
    const auto scatter = [stored, positions, width, whole = wanted.sieve(0, width, sink)](std::int64_t done,
                                                                                          std::string_view bytes) {
      const Range given{positions.first + done / width, std::ssize(bytes) / width};
      stored.for_each_run(given, [&](Range run, std::int64_t position) {
        whole(run.first * width, bytes.substr((position - given.first) * width, run.count * width));
      });
    };
    const bool same = !grid.empty() && piece.grid == grid;
    reads.push_back(
        {piece.file, {piece.offset + positions.first * width, positions.count * width}, same ? sink : Sink(scatter)});
  }
}

const File& CheckpointReader::open(int file) {
  if (file_ && file == open_file_) return *file_;
  File opened = File::open(checkpoint_.folder / rank_file_name(file));
  const auto written = checkpoint_.manifest.files[file].bytes;
  if (const auto bytes = opened.size(); bytes != written) {
    fail(Kind::Damaged, opened.path().string(), bytes < written ? " is truncated" : " is too long", ": it has ", bytes,
         " bytes, and was written with ", written);
  }
  open_file_ = file;
  held_block_ = -1;
  return file_.emplace(std::move(opened));
}

std::string_view CheckpointReader::block(int file, std::int64_t index) {
  const File& opened = open(file);
  if (index == held_block_) return buffer_;
  const StoredFile& stored = checkpoint_.manifest.files[file];
  const auto block_bytes = checkpoint_.manifest.block_bytes;
  const Range range = intersect({index * block_bytes, block_bytes}, {0, stored.bytes});
  held_block_ = -1;
  buffer_.resize(range.count);
  opened.read(range.first, buffer_.data(), range.count);
  if (checksum(buffer_) != stored.checksums[index]) {
    fail(Kind::Damaged, opened.path().string(), " is damaged: bytes ", range.first, " to ", range.end() - 1,
         " do not match their checksum");
  }
  held_block_ = index;
  return buffer_;
}

void CheckpointReader::read(const FileRead& wanted) {
  if (checkpoint_.read_from_memory) return checkpoint_.read_from_memory(wanted);
  open(wanted.file);
  const auto block_bytes = checkpoint_.manifest.block_bytes;
  for (auto next = wanted.bytes.first; next < wanted.bytes.end();) {
    const auto portion = block(wanted.file, next / block_bytes).substr(next % block_bytes, wanted.bytes.end() - next);
    wanted.sink(next - wanted.bytes.first, portion);
    next += std::ssize(portion);
  }
}

void CheckpointReader::read(const StoredTensor& tensor, Range range, char* destination) {
  std::vector<FileRead> reads;
  add_reads(reads, tensor, range,
            [&](std::int64_t done, std::string_view bytes) { bytes.copy(destination + done, bytes.size()); });
  for (const FileRead& wanted : reads) read(wanted);
}

void run_reads(const Checkpoint& checkpoint, std::vector<FileRead> reads, const std::string& title) {
  std::sort(reads.begin(), reads.end(),
            [](const FileRead& a, const FileRead& b) { return std::tie(a.file, a.bytes) < std::tie(b.file, b.bytes); });
  std::int64_t total = 0;
  for (const FileRead& wanted : reads) total += wanted.bytes.count;
  Progress progress(title, total);
  CheckpointReader reader(checkpoint);
  for (const FileRead& wanted : reads) {
    reader.read({wanted.file, wanted.bytes, [&](std::int64_t done, std::string_view bytes) {
                   if (wanted.sink) wanted.sink(done, bytes);
                   progress.advance(std::ssize(bytes));
                 }});
  }
}

std::string read_bytes(const Checkpoint& checkpoint, const StoredTensor& tensor) {
  std::string contents(tensor.type.bytes(), '\0');
  CheckpointReader(checkpoint).read(tensor, {0, tensor.type.elements()}, contents.data());
  return contents;
}

void verify_share(const Checkpoint& checkpoint, int share, int shares, const std::string& title) {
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
  run_reads(checkpoint, std::move(reads), title);
}

}  // namespace shoal::checkpoint
