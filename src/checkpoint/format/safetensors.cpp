#include "checkpoint/format/safetensors.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <unordered_set>
#include <utility>

#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/json.hpp"

namespace shoal::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr std::int64_t kLengthBytes = 8;
constexpr std::int64_t kDataAlignment = 64;

/// Names the files that are most often mistaken for safetensors.
std::string_view guess_other_format(std::string_view start) {
  if (start.starts_with("version ")) return "; it looks like a Git LFS pointer, so run `git lfs pull`";
  if (start.starts_with("PK\3\4") || start.starts_with("\x80\2")) return "; it looks like a file from torch.save";
  return "";
}

fs::path find_weights(const fs::path& path) {
  if (!is_present(path)) fail(Kind::NotFound, path.string(), " does not exist");
  if (!is_folder(path)) return path;
  for (const char* name : {kWeightsName, kIndexName}) {
    if (is_present(path / name)) return path / name;
  }
  const bool pickled = is_present(path / "pytorch_model.bin") || is_present(path / "pytorch_model.bin.index.json");
  const char* advice = pickled ? "; Shoal reads no pickled weights, so convert them with save_pretrained"
                               : "; for weights under another name, give the path of their file or index";
  fail(Kind::NotFound, path.string(), " holds neither ", kWeightsName, " nor ", kIndexName, advice);
}

}  // namespace

std::string with_zeros_for_digits(std::string name) {
  for (char& character : name) character = character > '0' && character <= '9' ? '0' : character;
  return name;
}

FileLayout lay_out_entries(const std::vector<HeaderEntry>& entries) {
  std::vector<FileLayout::Slot> slots;
  std::string bytes = std::string(kLengthBytes, '\0') + R"({"__metadata__":{"format":"pt"})";
  std::unordered_set<std::string_view> names({"__metadata__"}, entries.size());
  std::int64_t next = 0;
  // Wide elements come first, because the format allows no padding between tensors.
  for (std::int64_t width = 16; width > 0; width /= 2) {
    for (std::size_t i = 0; i < entries.size(); ++i) {
      const HeaderEntry& entry = entries[i];
      if (entry.type.element_bytes() != width) continue;
      if (!names.insert(entry.name).second) fail(Kind::Unfit, "the name ", entry.name, " is used twice");
      slots.push_back({i, std::exchange(next, next + entry.type.bytes())});
      bytes += ',' + json_string(entry.name) + R"(:{"data_offsets":)" + json_numbers({slots.back().offset, next}) +
               R"(,"dtype":)" + json_string(entry.type.dtype) + R"(,"shape":)" + json_numbers(entry.type.shape) + '}';
    }
  }
  bytes += '}';
  bytes.resize((bytes.size() + kDataAlignment - 1) / kDataAlignment * kDataAlignment, ' ');
  const std::int64_t length = std::ssize(bytes) - kLengthBytes;
  if (length > kMaxHeaderBytes) fail(Kind::Unfit, entries.size(), " tensors are too many for one safetensors file");
  std::memcpy(bytes.data(), &length, kLengthBytes);
  for (FileLayout::Slot& slot : slots) slot.offset += std::ssize(bytes);
  return {std::move(bytes), std::move(slots), kLengthBytes + length + next};
}

std::vector<HeaderEntry> parse_header(std::string_view json, std::int64_t file_bytes) {
  const Json header = parse_json(json);
  const std::int64_t data_start = kLengthBytes + std::ssize(json);
  std::vector<HeaderEntry> entries;
  std::vector<Range> ranges;
  for (const auto& [name, value] : as_object(header, "the header")) {
    if (name == "__metadata__") continue;
    const TensorType type = read_type(value);
    const auto& offsets = as_array(member(value, "data_offsets"), "data_offsets");
    if (offsets.size() != 2) fail(Kind::Damaged, name, " does not have two offsets");
    const auto first = as_size(offsets[0], "an offset");
    const Range range{first, as_size(offsets[1], "an offset") - first};
    if (range.count < 0 || (type.is_known() && range.count != type.bytes())) {
      fail(Kind::Damaged, "the offsets of ", name, " do not fit its shape");
    }
    if (data_start + range.end() > file_bytes) fail(Kind::Damaged, "it is truncated before the end of ", name);
    entries.push_back({name, type, data_start + range.first});
    ranges.push_back(range);
  }
  if (!tiles(ranges, file_bytes - data_start)) fail(Kind::Damaged, "its tensors overlap or leave bytes unused");
  return entries;
}

std::string read_header_text(const File& file) {
  char start[kLengthBytes];
  file.read(0, start, kLengthBytes);
  const auto length = std::bit_cast<std::uint64_t>(start);
  if (length > kMaxHeaderBytes) {
    fail(Kind::Damaged, file.path().string(), " is not a safetensors file with a header of at most ", kMaxHeaderBytes,
         " bytes", guess_other_format({start, kLengthBytes}));
  }
  const auto file_bytes = file.size();
  if (std::cmp_greater(kLengthBytes + length, file_bytes)) {
    fail(Kind::Damaged, file.path().string(), " is truncated within its header");
  }
  std::string json(length, '\0');
  file.read(kLengthBytes, json.data(), std::ssize(json));
  return json;
}

std::map<std::string, std::string> parse_index(std::string_view json) {
  const Json index = parse_json(json);
  std::map<std::string, std::string> files;
  for (const auto& [name, value] : as_object(member(index, "weight_map"), "weight_map")) {
    const std::string& file = as_string(value, "a file name");
    if (!is_plain_name(file)) {
      fail(Kind::Damaged, "the file of ", name, " is not in the index's own folder");
    }
    files.emplace(name, file);
  }
  return files;
}

std::map<std::string, PretrainedTensor> list_pretrained(const fs::path& path) {
  const auto list_file = [](const fs::path& file) {
    std::map<std::string, PretrainedTensor> tensors;
    const File opened(file);
    const std::string json = read_header_text(opened);
    reading(file, [&] {
      for (const HeaderEntry& entry : parse_header(json, opened.size())) tensors[entry.name] = {file, entry};
    });
    return tensors;
  };
  const fs::path weights = find_weights(path);
  if (weights.extension() != ".json") return list_file(weights);

  const std::string index = read_file(weights, kMaxHeaderBytes);
  std::map<std::string, std::map<std::string, PretrainedTensor>> parts;
  std::map<std::string, PretrainedTensor> tensors;
  for (const auto& [name, file] : reading(weights, [&] { return parse_index(index); })) {
    if (!parts.contains(file)) parts[file] = list_file(weights.parent_path() / file);
    auto tensor = parts[file].extract(name);
    if (!tensor) fail(Kind::Damaged, weights.string(), " puts ", name, " in ", file, ", which does not hold it");
    tensors.insert(std::move(tensor));
  }
  return tensors;
}

}  // namespace shoal::checkpoint
