#include "checkpoint/recovery.hpp"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <mutex>
#include <utility>

#include "checkpoint/draft.hpp"
#include "checkpoint/folder_locks.hpp"
#include "checkpoint/format/checksum.hpp"
#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/folder.hpp"

namespace shoal::checkpoint {
namespace {

/// A rank that was lost has an empty index.
std::vector<WriteItem> parse_items(std::string_view index) {
  return index.empty() ? std::vector<WriteItem>() : comm::codec::decode<std::vector<WriteItem>>(index).value();
}

Listing list_with(void (*add)(Outgoing&, const JobState&), const JobState& state) {
  Outgoing outgoing(Outgoing::Compare::Later);
  add(outgoing, state);
  Listing listing{.index = comm::codec::encode(outgoing.items())};
  for (const Outgoing::Source& source : outgoing.sources()) {
    listing.entries.push_back({outgoing.items()[listing.entries.size()].names[0], source.tensor, source.range});
  }
  return listing;
}

/// The files that a checkpoint of these items would have, as a way to the entries.
struct VirtualFiles {
  explicit VirtualFiles(const std::vector<std::vector<WriteItem>>& items) {
    SavePlan plan = plan_save(items);
    manifest = std::move(plan.manifest);
    for (int rank = 0; rank < std::ssize(items); ++rank) {
      slots.push_back(lay_out_file(rank, items[rank], plan.duties[rank]).slots);
      std::erase_if(slots.back(), [&](const auto& slot) { return items[rank][slot.item].subset.range.count == 0; });
      if (items[rank].empty()) manifest.files[rank].bytes = 0;
    }
  }

  EntryRange find(const FileRead& read) const {
    const auto after = std::ranges::upper_bound(slots[read.file], read.bytes.first, {}, &FileLayout::Slot::offset);
    const FileLayout::Slot& slot = *std::prev(after);
    return {read.file, static_cast<std::int64_t>(slot.item), {read.bytes.first - slot.offset, read.bytes.count}};
  }

  Manifest manifest;
  std::vector<std::vector<FileLayout::Slot>> slots;
};

Describe adopting(Describe describe, const MemoryCheckpoint& source, const std::vector<WriteItem>& own) {
  std::map<std::string, std::size_t> by_name;
  for (std::size_t entry = 0; entry < own.size(); ++entry) by_name[own[entry].names[0]] = entry;
  const auto inherit = [&source, &own, by_name](const ShardSlice& slice, at::ScalarType dtype) {
    const auto found = by_name.find(slice.names[0]);
    if (found == by_name.end()) return at::Tensor();
    const WriteItem& item = own[found->second];
    const bool fits = item.subset == subset_of(slice) && torch_dtype(item.type.dtype) == dtype;
    const std::shared_ptr<std::byte> memory = fits ? source.adopt(found->second) : nullptr;
    const auto keep = [memory](void* /*data*/) {};
    return memory ? at::from_blob(memory.get(), {slice.count}, keep, at::TensorOptions(dtype)) : at::Tensor();
  };
  return [describe = std::move(describe), inherit] {
    JobState state = describe();
    state.inherit_state = inherit;
    return state;
  };
}

}  // namespace

Listing list_tensors(const JobState& state) { return list_with(add_tensors, state); }

Listing list_documents(const JobState& state) { return list_with(add_documents, state); }

Documents generator_states(const std::optional<at::Device>& accelerator) {
  Documents states;
  for (auto& [name, generator] : generators_of({.accelerator = accelerator})) {
    const std::scoped_lock lock(generator.mutex());
    states[name] = {"{}", {generator.get_state()}};
  }
  return states;
}

void set_generator_states(const std::optional<at::Device>& accelerator, const Documents& states) {
  for (auto& [name, generator] : generators_of({.accelerator = accelerator})) {
    const std::scoped_lock lock(generator.mutex());
    if (states.contains(name)) generator.set_state(states.at(name).tensors.at(0));
  }
}

bool is_generator(const std::string& document) { return document.starts_with(kRandomPrefix); }

std::string complete_index(std::span<const std::string_view> indexes,
                           const std::function<std::string_view(std::size_t entry, const std::string& name)>& bytes) {
  std::vector<WriteItem> items;
  for (const std::string_view index : indexes) std::ranges::move(parse_items(index), std::back_inserter(items));
  for (std::size_t entry = 0; entry < items.size(); ++entry) {
    const std::string_view own = bytes(entry, items[entry].names[0]);
    if (items[entry].checksum) items[entry].checksum = digest(own).folded();
  }
  return comm::codec::encode(items);
}

void load_from_memory(const Ranks& ranks, const MemoryCheckpoint& source, LoadSteps steps) {
  std::vector<std::vector<WriteItem>> items;
  std::ranges::transform(source.indexes, std::back_inserter(items), parse_items);
  const VirtualFiles files(items);
  if (source.adopt) steps.describe = adopting(std::move(steps.describe), source, items.at(ranks.rank()));
  JobState state;
  ranks.together([&] { state = steps.describe(); });
  const auto read = [&](const FileRead& wanted) { source.read(files.find(wanted), wanted.sink); };
  const auto open = [&] { return Checkpoint{"the protected memory", files.manifest, read}; };
  load_from(ranks, std::move(state), open, steps);
}

std::shared_ptr<void> reserve_folder(const Ranks& ranks, const fs::path& root) {
  const std::set<std::string> job = identities_of_job(ranks);
  std::shared_ptr<FolderLock> lock;
  ranks.together([&] {
    try {
      if (ranks.leads() && !root.empty()) lock = use_folder(ranks, root, job);
    } catch (const CheckpointError& error) {
      // A job may resume from a folder that it cannot write. A save would say why.
      if (error.kind() != Kind::System) throw;
    }
  });
  return lock;
}

std::optional<std::string> read_newest_document(const Ranks& ranks, const fs::path& root, const std::string& name,
                                                const std::string& fallback) {
  std::optional<std::string> text;
  ranks.together([&] {
    if (!ranks.leads() || root.empty()) return;
    try {
      text = Incoming(open_newest(root), 0, ranks.size()).read_document(name).value_or(Document{fallback}).text;
    } catch (const CheckpointError& error) {
      if (error.kind() != Kind::NotFound) throw;
    }
  });
  return ranks.broadcast(text);
}

}  // namespace shoal::checkpoint
