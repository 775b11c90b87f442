#include "checkpoint/format/published.hpp"

#include <algorithm>
#include <vector>

#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/json.hpp"

namespace shoal::checkpoint {
namespace {

struct ScatteredBlock {
  Shape corner;
  Recipe source;
};

/// Puts blocks that agree in all dimensions before `dimension` together, as the cells of a grid.
Recipe join_blocks(const std::vector<ScatteredBlock>& blocks, std::size_t dimension) {
  // Any others are replicas.
  if (dimension == blocks[0].corner.size()) return blocks[0].source;
  std::map<std::int64_t, std::vector<ScatteredBlock>> slabs;
  for (const ScatteredBlock& block : blocks) slabs[block.corner[dimension]].push_back(block);
  Recipe join{.step = Recipe::Step::Join, .dimension = dimension};
  std::int64_t length = 0;
  for (const auto& [start, slab] : slabs) {
    Shape shape = join.inputs.emplace_back(join_blocks(slab, dimension + 1)).shape;
    const auto thickness = std::exchange(shape[dimension], 0);
    if (join.inputs.size() == 1) join.shape = shape;
    if (start != length || shape != join.shape) fail(Kind::Damaged, "its blocks overlap or leave a gap");
    length += thickness;
  }
  join.shape[dimension] = length;
  return join.inputs.size() == 1 ? join.inputs[0] : join;
}

Shape corner_of(const HeaderEntry& entry, const Json& corners) {
  Shape corner = as_sizes(member(member(corners, entry.name.c_str()), "saved_offsets"), "saved_offsets");
  if (corner.size() != entry.type.shape.size()) fail(Kind::Damaged, entry.name, " lacks an offset for each dimension");
  return corner;
}

}  // namespace

void PublishedFiles::add(const fs::path& path) {
  std::vector<fs::path> scattered;
  for (const std::string& name : list_folder(path)) {
    if (with_zeros_for_digits(name) == kScatteredPattern) scattered.push_back(path / name);
  }
  if (!scattered.empty()) return add_scattered(scattered);
  for (const auto& [name, tensor] : list_pretrained(path)) {
    if (types_.emplace(name, tensor.entry.type).second) entries_[name] = tensor;
  }
}

void PublishedFiles::add_scattered(const std::vector<fs::path>& files) {
  std::map<std::string, std::vector<ScatteredBlock>> blocks;
  for (const fs::path& path : files) {
    const File file(path);
    const std::string header = read_header_text(file);
    reading(path, [&] {
      const Json metadata = member(parse_json(header), "__metadata__");
      const Json corners = parse_json(as_string(member(metadata, "DCP_SHARDING_INFO"), "DCP_SHARDING_INFO"));
      for (const HeaderEntry& entry : parse_header(header, file.size())) {
        if (types_.emplace(entry.name, entry.type).first->second.dtype != entry.type.dtype ||
            types_[entry.name].shape.size() != entry.type.shape.size()) {
          fail(Kind::Damaged, entry.name, " has another dtype or other dimensions than in the files before it");
        }
        const std::string key = concat(path.filename().string(), '/', entry.name);
        entries_[key] = {path, entry};
        blocks[entry.name].push_back({corner_of(entry, corners), {.shape = entry.type.shape, .source = key}});
      }
    });
  }
  for (auto& [name, found] : blocks) {
    const auto is_empty = [](const ScatteredBlock& block) { return block.source.elements() == 0; };
    if (!std::ranges::all_of(found, is_empty)) std::erase_if(found, is_empty);
    const auto& cells = found;
    joined_[name] =
        reading(concat(name, " in ", files[0].parent_path().string()), [&] { return join_blocks(cells, 0); });
    types_[name].shape = joined_[name].shape;
  }
}

std::pair<fs::path, std::int64_t> PublishedFiles::place_of(const std::string& name) const {
  const auto joined = joined_.find(name);
  const auto& [file, entry] = entries_.at(joined == joined_.end() ? name : joined->second.sources()[0]->source);
  return {file, entry.offset};
}

void PublishedFiles::read(const std::string& name, Range range, char* destination) {
  const auto joined = joined_.find(name);
  if (joined == joined_.end()) return read_entry(name, range, destination);
  assemble(
      joined->second, range, types_.at(name).element_bytes(),
      [&](const std::string& key, Range wanted, char* into) { read_entry(key, wanted, into); }, copy_to(destination));
}

void PublishedFiles::rehearse(const std::function<void()>& action) {
  rehearsing_ = true;
  action();
  rehearsing_ = false;
  ahead_.emplace(std::exchange(noted_, {}));
}

void PublishedFiles::read_entry(const std::string& key, Range range, char* destination) {
  // Fetching this much that is not needed takes less time than another request.
  constexpr std::int64_t kWidestGap = std::int64_t{256} << 10;
  const auto& [path, entry] = entries_.at(key);
  const auto width = entry.type.element_bytes();
  const Range bytes{entry.offset + range.first * width, range.count * width};
  if (bytes.count == 0) return;
  if (rehearsing_) {
    std::fill_n(destination, bytes.count, 0);
    Range* last = !noted_.empty() && noted_.back().path == path ? &noted_.back().bytes : nullptr;
    if (last != nullptr && bytes.first >= last->first && bytes.first <= last->end() + kWidestGap &&
        bytes.end() - last->first <= kRequestBytes) {
      last->count = std::max(last->count, bytes.end() - last->first);
    } else {
      noted_.push_back({path, bytes});
    }
  } else if (ahead_) {
    while (held_.path != path || intersect(held_.bytes, bytes) != bytes) {
      held_ = ahead_->front();
      held_bytes_ = ahead_->take();
    }
    held_bytes_.copy(destination, bytes.count, bytes.first - held_.bytes.first);
  } else {
    if (!open_ || open_->path() != path) open_.emplace(path);
    open_->read(bytes.first, destination, bytes.count);
  }
}

}  // namespace shoal::checkpoint
