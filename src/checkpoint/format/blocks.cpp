#include "checkpoint/format/blocks.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

/// Writes a file as parts that are files themselves, several at a time. Unlike the parts of a multipart upload, those
/// of a killed save can be listed and deleted in any store.
class PartWriter : public Storage::Writer {
 public:
  PartWriter(fs::path path, std::int64_t bytes, std::int64_t part_bytes)
      : path_(std::move(path)), left_(bytes), part_bytes_(part_bytes) {}

  void append(std::string_view bytes) override {
    while (!bytes.empty()) {
      if (!part_) begin_part();
      const auto portion = bytes.substr(0, room_);
      part_->append(portion);
      room_ -= std::ssize(portion);
      bytes.remove_prefix(portion.size());
      if (room_ == 0) send();
    }
  }

  void finish() override { uploads_.finish(); }

 private:
  void begin_part() {
    if (left_ == 0) throw std::logic_error(path_.string() + " is longer than was planned");
    room_ = std::min(left_, part_bytes_);
    left_ -= room_;
    part_ = storage_of(path_).create(part_name(path_, parts_++), room_);
  }

  void send() {
    // The task outlives its request, and the part's memory should not.
    uploads_.add([part = std::exchange(part_, {})]() mutable { std::exchange(part, {})->finish(); });
  }

  fs::path path_;
  /// The bytes of the parts that have not begun.
  std::int64_t left_;
  std::int64_t part_bytes_;
  std::int64_t parts_ = 0;
  std::shared_ptr<Storage::Writer> part_;
  std::int64_t room_ = 0;
  Requests uploads_;
};

}  // namespace

BlockWriter::BlockWriter(const fs::path& path, std::int64_t bytes, const Manifest& manifest)
    : file_(manifest.part_bytes > 0 ? std::make_unique<PartWriter>(path, bytes, manifest.part_bytes)
                                    : storage_of(path).create(path, bytes)),
      block_bytes_(manifest.block_bytes) {}

void BlockWriter::append(std::string_view bytes, Progress* progress) {
  while (!bytes.empty()) {
    const auto portion = bytes.substr(0, block_bytes_ - written_ % block_bytes_);
    running_.add(portion);
    file_->append(portion);
    written_ += std::ssize(portion);
    if (progress != nullptr) progress->advance(std::ssize(portion));
    bytes.remove_prefix(portion.size());
    if (written_ % block_bytes_ == 0) checksums_.push_back(running_.take());
  }
}

std::vector<std::uint64_t> BlockWriter::finish() {
  if (written_ % block_bytes_ != 0) checksums_.push_back(running_.take());
  file_->finish();
  return std::move(checksums_);
}

void add_reads(std::vector<FileRead>& reads, const StoredTensor& tensor, const Subset& subset, const Sink& sink) {
  const Range range = subset.range;
  const Region& region = subset.region;
  const auto width = tensor.type.element_bytes();
  const Range span = region.empty() ? range : Selection(tensor.type.shape, subset).span();
  for (const StoredSlice& slice : tensor.slices) {
    if (slice.subset.region.empty() ? intersect(slice.subset.range, span).count == 0
                                    : are_apart(slice.subset.region, region))
      continue;
    if (slice.subset.region.empty() && region.empty()) {
      const Range common = intersect(slice.subset.range, range);
      const auto shift = [sink, before = (common.first - range.first) * width](
                             std::int64_t done, std::string_view bytes) { sink(before + done, bytes); };
      reads.push_back({slice.file,
                       {slice.offset + (common.first - slice.subset.range.first) * width, common.count * width},
                       shift});
      continue;
    }
    const Selection stored(tensor.type.shape, slice.subset);
    const Selection wanted(tensor.type.shape, subset);
    const Range positions = stored.positions_in(span);
    if (positions.count == 0) continue;
    // Takes the slice's bytes run by run, each at its place in the whole tensor.
    const auto scatter = [stored, positions, width, whole = wanted.sieve(0, width, sink)](std::int64_t done,
                                                                                          std::string_view bytes) {
      const Range given{positions.first + done / width, std::ssize(bytes) / width};
      stored.for_each_run(given, [&](Range run, std::int64_t position) {
        whole(run.first * width, bytes.substr((position - given.first) * width, run.count * width));
      });
    };
    const bool same = !region.empty() && slice.subset.region == region;
    reads.push_back(
        {slice.file, {slice.offset + positions.first * width, positions.count * width}, same ? sink : Sink(scatter)});
  }
}

CheckpointReader::Span CheckpointReader::span_of(int file, Range bytes) const {
  const Manifest& manifest = checkpoint_.manifest;
  const auto block = manifest.block_bytes;
  const auto first = bytes.first / block * block;
  const auto blocks = std::min((bytes.end() - first + block - 1) / block, is_remote_ ? kRequestBytes / block : 1);
  auto end = std::min(first + std::max<std::int64_t>(blocks, 1) * block, manifest.files[file].bytes);
  if (manifest.part_bytes > 0) end = std::min(end, (first / manifest.part_bytes + 1) * manifest.part_bytes);
  return {file, {first, end - first}};
}

Excerpt CheckpointReader::locate(const Span& span) const {
  const std::string name = rank_file_name(span.file);
  const auto part_bytes = checkpoint_.manifest.part_bytes;
  if (part_bytes == 0) return {checkpoint_.folder / name, span.bytes};
  return {checkpoint_.folder / part_name(name, span.bytes.first / part_bytes),
          {span.bytes.first % part_bytes, span.bytes.count}};
}

bool CheckpointReader::is_kept(const Span& span) const {
  if (kept_ == nullptr) return false;
  const auto found = kept_->spans.find({span.file, span.bytes.first});
  return found != kept_->spans.end() && std::ssize(*found->second) == span.bytes.count;
}

void CheckpointReader::expect(const std::vector<FileRead>& reads) {
  if (!is_remote_ || checkpoint_.read_from_memory) return;
  const auto block = checkpoint_.manifest.block_bytes;
  std::vector<Span> runs;
  for (const auto& [file, bytes, sink] : reads) {
    if (bytes.count == 0) continue;
    const bool adjoins =
        !runs.empty() && runs.back().file == file && bytes.first / block <= (runs.back().bytes.end() - 1) / block + 1;
    if (!adjoins) runs.push_back({file, bytes});
    runs.back().bytes.count = std::max(runs.back().bytes.count, bytes.end() - runs.back().bytes.first);
  }
  std::vector<Excerpt> excerpts;
  for (const auto& [file, bytes] : runs) {
    for (auto next = bytes.first; next < bytes.end(); next = expected_.back().bytes.end()) {
      const Span& span = expected_.emplace_back(span_of(file, {next, bytes.end() - next}));
      if (!is_kept(span)) excerpts.push_back(locate(span));
    }
  }
  std::ranges::reverse(expected_);
  ahead_.emplace(std::move(excerpts));
}

void CheckpointReader::fetch(const Span& span) {
  const auto [path, bytes] = locate(span);
  if (!file_ || file_->path().native() != path.native()) {
    File opened(path);
    const auto part_bytes = checkpoint_.manifest.part_bytes;
    const auto rest = checkpoint_.manifest.files[span.file].bytes - (span.bytes.first - bytes.first);
    const auto written = part_bytes > 0 ? std::min(rest, part_bytes) : rest;
    // From a store, asking would take a request. A file that is too short fails when it is read.
    if (const auto size = is_remote_ ? written : opened.size(); size != written) {
      fail(Kind::Damaged, path.string(), size < written ? " is truncated" : " is too long", ": it has ", size,
           " bytes, and was written with ", written);
    }
    file_ = std::move(opened);
  }
  if (buffer_.use_count() > 1) buffer_ = std::make_shared<std::string>();
  buffer_->resize(bytes.count);
  file_->read(bytes.first, buffer_->data(), bytes.count);
}

void CheckpointReader::verify(const Span& span, std::string_view bytes) const {
  const StoredFile& stored = checkpoint_.manifest.files[span.file];
  const auto block = checkpoint_.manifest.block_bytes;
  for (std::int64_t done = 0; done < span.bytes.count; done += block) {
    const std::string_view one = bytes.substr(done, block);
    if (checksum(one) == stored.checksums[(span.bytes.first + done) / block]) continue;
    const auto [path, range] = locate({span.file, {span.bytes.first + done, std::ssize(one)}});
    fail(Kind::Damaged, path.string(), " is damaged: bytes ", range.first, " to ", range.end() - 1,
         " do not match their checksum");
  }
  if (span.bytes.first > 0) return;
  std::uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, bytes.data(), std::min(sizeof header_bytes, bytes.size()));
  if (std::cmp_less(stored.first_slice - std::int64_t{sizeof header_bytes}, header_bytes)) {
    fail(Kind::Damaged, (checkpoint_.folder / kManifestName).string(), " is damaged: a piece lies in the header of ",
         rank_file_name(span.file));
  }
}

void CheckpointReader::hold(int file, Range wanted) {
  held_ = {};
  const bool is_expected = !expected_.empty() && expected_.back().holds(file, wanted.first);
  // Reads that overlap go back to spans that were passed. Those must not run into the next that is expected.
  if (!is_expected && !expected_.empty() && expected_.back().file == file) {
    wanted.count = std::min(wanted.count, expected_.back().bytes.first - wanted.first);
  }
  const Span span = is_expected ? expected_.back() : span_of(file, wanted);
  if (is_expected) expected_.pop_back();
  if (is_expected && is_kept(span)) {
    buffer_ = kept_->spans.at({file, span.bytes.first});
  } else {
    if (is_expected) buffer_ = std::make_shared<std::string>(ahead_.value().take());
    if (!is_expected) fetch(span);
    verify(span, *buffer_);
    if (is_expected && kept_ != nullptr && kept_->room >= span.bytes.count) {
      kept_->room -= span.bytes.count;
      kept_->spans[{file, span.bytes.first}] = buffer_;
    }
  }
  held_ = span;
}

void CheckpointReader::read(const FileRead& wanted) {
  if (checkpoint_.read_from_memory) return checkpoint_.read_from_memory(wanted);
  for (auto next = wanted.bytes.first; next < wanted.bytes.end();) {
    if (!held_.holds(wanted.file, next)) hold(wanted.file, {next, wanted.bytes.end() - next});
    const auto portion = std::string_view(*buffer_).substr(next - held_.bytes.first, wanted.bytes.end() - next);
    wanted.sink(next - wanted.bytes.first, portion);
    next += std::ssize(portion);
  }
}

void CheckpointReader::read(const StoredTensor& tensor, Range range, char* destination) {
  std::vector<FileRead> reads;
  add_reads(reads, tensor, {range}, copy_to(destination));
  for (const FileRead& wanted : reads) read(wanted);
}

void run_reads(const Checkpoint& checkpoint, std::vector<FileRead> reads, const std::string& title, KeptBlocks* kept) {
  std::sort(reads.begin(), reads.end(),
            [](const FileRead& a, const FileRead& b) { return std::tie(a.file, a.bytes) < std::tie(b.file, b.bytes); });
  std::int64_t total = 0;
  for (const FileRead& wanted : reads) total += wanted.bytes.count;
  Progress progress(title, total);
  CheckpointReader reader(checkpoint, kept);
  reader.expect(reads);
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

void verify_headers(const Checkpoint& checkpoint, int share, int shares) {
  std::vector<FileRead> reads;
  for (int file = share; file < std::ssize(checkpoint.manifest.files); file += shares) {
    reads.push_back({file, intersect({0, 1}, {0, checkpoint.manifest.files[file].bytes})});
  }
  run_reads(checkpoint, std::move(reads));
}

}  // namespace shoal::checkpoint
