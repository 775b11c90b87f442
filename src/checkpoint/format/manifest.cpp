#include "checkpoint/format/manifest.hpp"

#include <set>

#include "checkpoint/format/checksum.hpp"
#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/json.hpp"

namespace shoal::checkpoint {
namespace {

constexpr const char* kFormatName = "shoal-checkpoint";
constexpr std::string_view kOwnPrefix = "rank/";
/// The checksum follows these bytes, and covers all bytes after itself.
constexpr std::string_view kOpening = R"({"checksum": ")";
constexpr std::size_t kSealedFrom = kOpening.size() + kChecksumDigits;

/// One item to a line, so that grep finds a tensor.
std::string print_lines(const Json::array_t& items) {
  std::string text;
  for (const Json& item : items) text += (text.empty() ? "\n  " : ",\n  ") + item.dump();
  return "[" + text + "\n ]";
}

void check_version(const Json& root) {
  if (member(root, "format") != kFormatName) fail(Kind::Damaged, "its format is not ", kFormatName);
  const auto version = as_size(member(root, "version"), "the version");
  if (version > kFormatVersion) {
    fail(Kind::Unfit, "its format version ", version, " is newer than this Shoal reads (", kFormatVersion,
         "); upgrade Shoal");
  }
  if (version < 1) fail(Kind::Damaged, "there is no format version 0");
}

StoredFile parse_stored_file(const Json& entry, const Manifest& manifest) {
  const std::string name = rank_file_name(static_cast<int>(manifest.files.size()));
  if (member(entry, "name") != name) fail(Kind::Damaged, "the next file is not ", name);
  StoredFile file{.bytes = as_size(member(entry, "bytes"), "a file's size")};
  for (const Json& digits : as_array(member(entry, "checksums"), "checksums")) {
    file.checksums.push_back(from_hex(as_string(digits, "a checksum")));
  }
  if (std::ssize(file.checksums) != manifest.blocks_in(file)) {
    fail(Kind::Damaged, name, " does not have one checksum for each block");
  }
  return file;
}

Grid parse_grid(const Json& entry, const StoredTensor& tensor) {
  Grid grid;
  for (const Json& along_one : entry) {
    grid.emplace_back();
    for (const Json& run : as_array(along_one, "a grid's dimension")) {
      if (as_array(run, "a run").size() != 2) fail(Kind::Damaged, "a run of ", tensor.names[0], " is not two numbers");
      grid.back().push_back({as_size(run[0], "a run's start"), as_size(run[1], "a run's length")});
    }
  }
  if (!fits(grid, tensor.type.shape)) fail(Kind::Damaged, "a grid of ", tensor.names[0], " does not fit its shape");
  return grid;
}

Json print_piece(const Piece& piece) {
  if (piece.grid.empty()) return {piece.file, piece.offset, piece.range.first, piece.range.count};
  return {piece.file, piece.offset, piece.grid};
}

Piece parse_piece(const Json& entry, const StoredTensor& tensor, const Manifest& manifest) {
  const auto& numbers = as_array(entry, "a piece");
  const bool has_grid = numbers.size() == 3 && numbers[2].is_array();
  if (numbers.size() != 4 && !has_grid) {
    fail(Kind::Damaged, "a piece of ", tensor.names[0], " is neither four numbers, nor two and a grid");
  }
  const auto file = as_size(numbers[0], "a piece's file");
  const auto offset = as_size(numbers[1], "a piece's offset");
  auto [range, grid] = has_grid
                           ? holding_of(parse_grid(numbers[2], tensor), tensor.type.shape)
                           : Holding{{as_size(numbers[2], "a piece's start"), as_size(numbers[3], "a piece's length")}};
  const auto width = tensor.type.element_bytes();
  if (file >= std::ssize(manifest.files) || range.count == 0 || offset % width != 0 ||
      offset + range.count * width > manifest.files[file].bytes) {
    fail(Kind::Damaged, "a piece of ", tensor.names[0], " is empty, misaligned or outside its file");
  }
  return {static_cast<int>(file), offset, range, std::move(grid)};
}

StoredTensor parse_stored_tensor(const Json& entry, const Manifest& manifest) {
  StoredTensor tensor{.type = read_type(entry)};
  for (const Json& name : as_array(member(entry, "names"), "names")) tensor.names.push_back(as_string(name, "a name"));
  if (tensor.names.empty()) fail(Kind::Damaged, "a tensor has no name");
  tensor.type.element_bytes();
  tensor.type.elements();
  std::vector<Holding> holdings;
  for (const Json& piece : as_array(member(entry, "pieces"), "pieces")) {
    const Piece& parsed = tensor.pieces.emplace_back(parse_piece(piece, tensor, manifest));
    holdings.push_back({parsed.range, parsed.grid});
  }
  if (!tiles(holdings, tensor.type.shape)) {
    fail(Kind::Damaged, "the pieces of ", tensor.names[0], " do not cover it exactly once");
  }
  return tensor;
}

/// Pieces that shared bytes would let a small checkpoint stand for tensors of any size.
void check_disjoint(const Manifest& manifest) {
  std::vector<std::pair<int, Range>> reads;
  for (const StoredTensor& tensor : manifest.tensors) {
    const auto width = tensor.type.element_bytes();
    for (const Piece& piece : tensor.pieces) reads.push_back({piece.file, {piece.offset, piece.range.count * width}});
  }
  std::sort(reads.begin(), reads.end());
  const auto overlap = std::adjacent_find(reads.begin(), reads.end(), [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.end() > b.second.first;
  });
  if (overlap != reads.end()) fail(Kind::Damaged, "pieces overlap in ", rank_file_name(overlap->first));
}

}  // namespace

const StoredTensor* Manifest::find(std::string_view name) const {
  const auto found = std::ranges::find_if(tensors, [&](const StoredTensor& tensor) { return tensor.names[0] == name; });
  return found == tensors.end() ? nullptr : &*found;
}

std::string rank_file_name(int rank, std::string_view extension) {
  const std::string digits = std::to_string(rank);
  return concat("rank-", std::string(5 - std::min<std::size_t>(digits.size(), 5), '0'), digits, extension);
}

std::string own_name(int rank, const std::string& name) {
  return std::string(kOwnPrefix) + std::to_string(rank) + "/" + name;
}

std::optional<std::string_view> common_name(std::string_view name) {
  const auto slash = name.find('/', kOwnPrefix.size());
  if (!name.starts_with(kOwnPrefix) || slash == name.npos) return std::nullopt;
  return name.substr(slash + 1);
}

std::string name_in_model(const StoredTensor& stored) {
  const std::string_view name = common_name(stored.names[0]).value_or(stored.names[0]);
  return std::string(name.substr(name.find('/') + 1));
}

void seal_manifest(std::string& text) {
  if (text.size() < kSealedFrom) return;
  text.replace(kOpening.size(), kChecksumDigits, to_hex(checksum(std::string_view(text).substr(kSealedFrom))));
}

std::string print_manifest(const Manifest& manifest) {
  Json::array_t files;
  for (const StoredFile& file : manifest.files) {
    Json::array_t checksums;
    for (const auto value : file.checksums) checksums.emplace_back(to_hex(value));
    const std::string name = rank_file_name(static_cast<int>(files.size()));
    files.push_back({{"name", name}, {"bytes", file.bytes}, {"checksums", checksums}});
  }
  Json::array_t tensors;
  int version = 1;
  for (const auto& [names, type, stored] : manifest.tensors) {
    Json::array_t pieces;
    for (const Piece& piece : stored) {
      pieces.push_back(print_piece(piece));
      if (!piece.grid.empty()) version = kFormatVersion;
    }
    tensors.push_back({{"names", names}, {"dtype", type.dtype}, {"shape", type.shape}, {"pieces", pieces}});
  }
  std::string text = concat(kOpening, to_hex(0), "\",\n \"format\": \"", kFormatName, "\",\n \"version\": ", version,
                            ",\n \"block_bytes\": ", manifest.block_bytes, ",\n \"files\": ", print_lines(files),
                            ",\n \"tensors\": ", print_lines(tensors), "}\n");
  seal_manifest(text);
  return text;
}

Manifest parse_manifest(std::string_view text) {
  if (std::ssize(text) > kMaxManifestBytes) fail(Kind::Damaged, "it has over ", kMaxManifestBytes, " bytes");
  const Json root = parse_json(text);
  // A later version may be sealed in another way.
  check_version(root);
  if (!text.starts_with(kOpening) || text.size() < kSealedFrom ||
      text.substr(kOpening.size(), kChecksumDigits) != to_hex(checksum(text.substr(kSealedFrom)))) {
    fail(Kind::Damaged, "it does not match its checksum");
  }

  Manifest manifest{.block_bytes = as_size(member(root, "block_bytes"), "block_bytes")};
  // No element may straddle two blocks.
  if (manifest.block_bytes == 0 || manifest.block_bytes % 16 != 0 || manifest.block_bytes > kMaxBlockBytes) {
    fail(Kind::Damaged, "block_bytes is not a multiple of 16 up to ", kMaxBlockBytes);
  }
  for (const Json& entry : as_array(member(root, "files"), "files")) {
    manifest.files.push_back(parse_stored_file(entry, manifest));
  }
  if (manifest.files.empty()) fail(Kind::Damaged, "it lists no files");
  std::set<std::string> names;
  for (const Json& entry : as_array(member(root, "tensors"), "tensors")) {
    for (const std::string& name : manifest.tensors.emplace_back(parse_stored_tensor(entry, manifest)).names) {
      if (!names.insert(name).second) fail(Kind::Damaged, "the name ", name, " is used twice");
    }
  }
  check_disjoint(manifest);
  return manifest;
}

}  // namespace shoal::checkpoint
