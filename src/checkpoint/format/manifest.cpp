#include "checkpoint/format/manifest.hpp"

#include <charconv>
#include <iomanip>
#include <unordered_set>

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

/// The version stands within this many bytes of the start.
constexpr std::size_t kHeadBytes = 128;

std::string five_digits(std::int64_t number) { return concat(std::setfill('0'), std::setw(5), number); }

/// One item to a line, so that grep finds a tensor.
void add_line(std::string& lines, const std::string& item) { (lines += lines.empty() ? "\n  " : ",\n  ") += item; }

void check_version(std::int64_t version) {
  if (version > kFormatVersion) {
    fail(Kind::Unfit, "its format version ", version, " is newer than this Shoal reads (", kFormatVersion,
         "); upgrade Shoal");
  }
  if (version < 1) fail(Kind::Damaged, "there is no format version 0");
}

int version_for(const StoredTensor& tensor) {
  const std::string_view name = common_name(tensor.names[0]);
  if (!tensor.digests.empty() || tensor.copy != Copies::None || name.starts_with(kShardedPrefix)) return 3;
  return std::ranges::all_of(tensor.slices, [](const StoredSlice& slice) { return slice.subset.region.empty(); }) ? 1
                                                                                                                  : 2;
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

Region parse_region(const Json& entry, const StoredTensor& tensor) {
  Region region;
  for (const Json& along_one : entry) {
    region.emplace_back();
    for (const Json& run : as_array(along_one, "a region's dimension")) {
      if (as_array(run, "a run").size() != 2) fail(Kind::Damaged, "a run of ", tensor.names[0], " is not two numbers");
      region.back().push_back({as_size(run[0], "a run's start"), as_size(run[1], "a run's length")});
    }
  }
  if (!fits(region, tensor.type.shape)) fail(Kind::Damaged, "a region of ", tensor.names[0], " does not fit its shape");
  return region;
}

std::string print_slice(const StoredSlice& slice) {
  if (slice.subset.region.empty())
    return json_numbers({slice.file, slice.offset, slice.subset.range.first, slice.subset.range.count});
  Json region;
  for (const std::vector<Range>& runs : slice.subset.region) {
    Json& along_one = region.emplace_back();
    for (const Range& run : runs) along_one.push_back({run.first, run.count});
  }
  return Json{slice.file, slice.offset, region}.dump();
}

std::string print_stored_tensor(const StoredTensor& tensor) {
  std::string text = R"({"dtype":)" + json_string(tensor.type.dtype) + R"(,"names":)" + json_strings(tensor.names);
  if (tensor.digests.empty()) {
    text += R"(,"pieces":[)";
    for (const StoredSlice& slice : tensor.slices) (text += text.back() == '[' ? "" : ",") += print_slice(slice);
    text += ']';
  } else {
    Json digests;
    for (const auto& [dtype, value] : tensor.digests) digests[dtype] = to_hex(value);
    text += R"(,"digests":)" + digests.dump();
  }
  if (tensor.copy != Copies::None)
    text += tensor.copy == Copies::InItsMesh ? R"(,"copy":"replica")" : R"(,"copy":true)";
  return text + R"(,"shape":)" + json_numbers(tensor.type.shape) + '}';
}

StoredSlice parse_slice(const Json& entry, const StoredTensor& tensor, const Manifest& manifest) {
  const auto& numbers = as_array(entry, "a piece");
  const bool has_region = numbers.size() == 3 && numbers[2].is_array();
  if (numbers.size() != 4 && !has_region) {
    fail(Kind::Damaged, "a piece of ", tensor.names[0], " is neither four numbers, nor two and a region");
  }
  const auto file = as_size(numbers[0], "a piece's file");
  const auto offset = as_size(numbers[1], "a piece's offset");
  Subset subset = has_region
                      ? subset_of(parse_region(numbers[2], tensor), tensor.type.shape)
                      : Subset{{as_size(numbers[2], "a piece's start"), as_size(numbers[3], "a piece's length")}};
  const auto width = tensor.type.element_bytes();
  if (file >= std::ssize(manifest.files) || subset.range.count == 0 || offset % width != 0 ||
      offset + subset.range.count * width > manifest.files[file].bytes) {
    fail(Kind::Damaged, "a piece of ", tensor.names[0], " is empty, misaligned or outside its file");
  }
  return {static_cast<int>(file), offset, std::move(subset)};
}

StoredTensor parse_stored_tensor(const Json& entry, const Manifest& manifest) {
  StoredTensor tensor{.type = read_type(entry)};
  for (const Json& name : as_array(member(entry, "names"), "names")) tensor.names.push_back(as_string(name, "a name"));
  if (tensor.names.empty()) fail(Kind::Damaged, "a tensor has no name");
  tensor.type.element_bytes();
  tensor.type.elements();
  if (entry.contains("copy")) tensor.copy = entry["copy"] == "replica" ? Copies::InItsMesh : Copies::InOtherMeshes;
  if (entry.contains("digests")) {
    for (const auto& [dtype, digits] : as_object(entry["digests"], "digests")) {
      tensor.digests[dtype] = digest_from_hex(as_string(digits, "a digest"));
    }
    if (!tensor.digests.contains(tensor.type.dtype) || !std::ranges::all_of(tensor.names, is_frozen)) {
      fail(Kind::Damaged, tensor.names[0], " has digests, but is not frozen or lacks that of its own dtype");
    }
    return tensor;
  }
  std::vector<Subset> subsets;
  for (const Json& slice : as_array(member(entry, "pieces"), "pieces")) {
    const StoredSlice& parsed = tensor.slices.emplace_back(parse_slice(slice, tensor, manifest));
    subsets.push_back(parsed.subset);
  }
  if (!tiles(subsets, tensor.type.shape)) {
    fail(Kind::Damaged, "the pieces of ", tensor.names[0], " do not cover it exactly once");
  }
  return tensor;
}

/// Pieces that shared bytes would let a small checkpoint stand for tensors of any size.
void check_disjoint(const Manifest& manifest) {
  std::vector<std::pair<int, Range>> reads;
  for (const StoredTensor& tensor : manifest.tensors) {
    const auto width = tensor.type.element_bytes();
    for (const StoredSlice& slice : tensor.slices)
      reads.push_back({slice.file, {slice.offset, slice.subset.range.count * width}});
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
  return "rank-" + five_digits(rank) + std::string(extension);
}

std::string part_name(const std::string& file, std::int64_t part) { return file + '.' + five_digits(part); }

std::string attachment_name(const std::string& document, std::size_t number) {
  return document + '/' + std::to_string(number);
}

std::string own_name(int rank, const std::string& name) {
  return std::string(kOwnPrefix) + std::to_string(rank) + "/" + name;
}

std::string_view common_name(std::string_view name) {
  const auto slash = name.find('/', kOwnPrefix.size());
  return name.starts_with(kOwnPrefix) && slash != name.npos ? name.substr(slash + 1) : name;
}

std::string name_in_model(const StoredTensor& stored) {
  const std::string_view name = common_name(stored.names[0]);
  return std::string(name.substr(name.find('/') + 1));
}

void seal_manifest(std::string& text) {
  if (text.size() < kSealedFrom) return;
  text.replace(kOpening.size(), kChecksumDigits, to_hex(checksum(std::string_view(text).substr(kSealedFrom))));
}

void check_seal(std::string_view text) {
  if (text.starts_with(kOpening) && text.size() >= kSealedFrom &&
      text.substr(kOpening.size(), kChecksumDigits) == to_hex(checksum(text.substr(kSealedFrom)))) {
    return;
  }
  // A later version may be sealed in another way.
  constexpr std::string_view kLabel = R"("version": )";
  const std::string_view head = text.substr(0, kHeadBytes);
  std::int64_t version = kFormatVersion;
  if (const auto at = head.find(kLabel); at != head.npos) {
    std::from_chars(head.data() + at + kLabel.size(), head.data() + head.size(), version);
  }
  check_version(version);
  fail(Kind::Damaged, "it does not match its checksum, so it was changed or cut short");
}

std::string print_manifest(const Manifest& manifest) {
  std::string files;
  for (int rank = 0; rank < std::ssize(manifest.files); ++rank) {
    Json::array_t checksums;
    for (const auto value : manifest.files[rank].checksums) checksums.emplace_back(to_hex(value));
    const Json file{{"name", rank_file_name(rank)}, {"bytes", manifest.files[rank].bytes}, {"checksums", checksums}};
    add_line(files, file.dump());
  }
  std::string tensors;
  int version = manifest.part_bytes > 0 ? 3 : 1;
  for (const StoredTensor& tensor : manifest.tensors) {
    add_line(tensors, print_stored_tensor(tensor));
    version = std::max(version, version_for(tensor));
  }
  const std::string parts = manifest.part_bytes > 0 ? concat(",\n \"part_bytes\": ", manifest.part_bytes) : "";
  std::string text = concat(kOpening, to_hex(0), "\",\n \"format\": \"", kFormatName, "\",\n \"version\": ", version,
                            ",\n \"block_bytes\": ", manifest.block_bytes, parts, ",\n \"files\": [", files,
                            "\n ],\n \"tensors\": [", tensors, "\n ]}\n");
  seal_manifest(text);
  return text;
}

Manifest parse_manifest(std::string_view text) {
  if (std::ssize(text) > kMaxManifestBytes) fail(Kind::Damaged, "it has over ", kMaxManifestBytes, " bytes");
  check_seal(text);
  check_json_limits(text);
  Json root = Json::object();
  std::map<std::string, std::string_view> lists;
  for_each_member(text, [&](const std::string& key, std::string_view value) {
    if (key == "files" || key == "tensors") lists[key] = value;
    if (key == "format" || key == "version" || key == "block_bytes" || key == "part_bytes") {
      root[key] = parse_json(value, kMaxEntryValues);
    }
  });
  if (member(root, "format") != kFormatName) fail(Kind::Damaged, "its format is not ", kFormatName);
  check_version(as_size(member(root, "version"), "the version"));

  Manifest manifest{.block_bytes = as_size(member(root, "block_bytes"), "block_bytes")};
  // No element may straddle two blocks.
  if (manifest.block_bytes == 0 || manifest.block_bytes % 16 != 0 || manifest.block_bytes > kMaxBlockBytes) {
    fail(Kind::Damaged, "block_bytes is not a multiple of 16 up to ", kMaxBlockBytes);
  }
  if (root.contains("part_bytes")) manifest.part_bytes = as_size(root["part_bytes"], "part_bytes");
  if (manifest.part_bytes % manifest.block_bytes != 0) fail(Kind::Damaged, "part_bytes is no multiple of block_bytes");
  for_each_item(lists["files"], "files", [&](std::string_view entry) {
    manifest.files.push_back(parse_stored_file(parse_json(entry, kMaxEntryValues), manifest));
  });
  if (manifest.files.empty()) fail(Kind::Damaged, "it lists no files");
  for_each_item(lists["tensors"], "tensors", [&](std::string_view entry) {
    manifest.tensors.push_back(parse_stored_tensor(parse_json(entry, kMaxEntryValues), manifest));
  });
  std::unordered_set<std::string_view> names(manifest.tensors.size());
  for (const StoredTensor& tensor : manifest.tensors) {
    for (const std::string& name : tensor.names) {
      if (!names.insert(name).second) fail(Kind::Damaged, "the name ", name, " is used twice");
    }
    for (const StoredSlice& slice : tensor.slices) {
      std::int64_t& first = manifest.files[slice.file].first_slice;
      first = std::min(first, slice.offset);
    }
  }
  check_disjoint(manifest);
  return manifest;
}

}  // namespace shoal::checkpoint
