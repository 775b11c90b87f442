#include "shoal/checkpoint/offline.hpp"

#include <algorithm>
#include <functional>
#include <iomanip>
#include <system_error>
#include <utility>

#include "checkpoint/format/blocks.hpp"
#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/folder.hpp"
#include "checkpoint/format/inspect.hpp"
#include "checkpoint/format/safetensors.hpp"

namespace shoal::checkpoint {
namespace {

Checkpoint open_newest(const fs::path& path) {
  const fs::path folder = checkpoint_folder(path, find_checkpoint(path));
  return open_checkpoint(folder, read_manifest_text(folder));
}

const StoredTensor* find_stored(const Manifest& manifest, std::string_view name) {
  const auto found = std::find_if(manifest.tensors.begin(), manifest.tensors.end(),
                                  [&](const StoredTensor& tensor) { return tensor.names[0] == name; });
  return found == manifest.tensors.end() ? nullptr : &*found;
}

/// The file appears whole or not at all.
void replace_file(const fs::path& path, const std::function<void(File&)>& fill) {
  const fs::path draft = path.string() + ".shoal-draft";
  remove_file(draft);
  try {
    File file = File::create(draft);
    fill(file);
    file.finish();
    rename_path(draft, path);
  } catch (...) {
    std::error_code ignored;
    fs::remove(draft, ignored);
    throw;
  }
  sync_folder(path.parent_path());
}

void export_weights(const Checkpoint& checkpoint, bool repeat_tied, File& file) {
  std::vector<HeaderEntry> entries;
  std::vector<const StoredTensor*> sources;
  for (const StoredTensor& tensor : checkpoint.manifest.tensors) {
    for (const std::string& name : tensor.names) {
      if (!name.starts_with(kModelPrefix)) continue;
      entries.push_back({name.substr(kModelPrefix.size()), tensor.type});
      sources.push_back(&tensor);
      if (!repeat_tied) break;
    }
  }
  file.write(0, make_header(entries));
  std::vector<FileRead> reads;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    add_reads(reads, *sources[i], {0, sources[i]->type.elements()},
              [&, i](std::int64_t done, std::string_view bytes) { file.write(entries[i].offset + done, bytes); });
  }
  run_reads(checkpoint, std::move(reads));
}

}  // namespace

void inspect(const fs::path& path, bool all_tensors, std::ostream& out) {
  const Checkpoint checkpoint = open_newest(path);
  const Manifest& manifest = checkpoint.manifest;
  const auto field = [&](const char* name) -> std::ostream& { return out << std::left << std::setw(12) << name; };
  std::int64_t file_bytes = 0;
  for (const StoredFile& file : manifest.files) file_bytes += file.bytes;
  field("checkpoint") << checkpoint.folder.string() << '\n';
  field("ranks") << manifest.files.size() << '\n';
  field("bytes") << file_bytes << '\n';
  for (const auto& [title, prefix] : {std::pair{"model", kModelPrefix}, {"optimizer", "optimizer/"}}) {
    std::int64_t tensors = 0;
    std::int64_t elements = 0;
    for (const StoredTensor& tensor : manifest.tensors) {
      if (!tensor.names[0].starts_with(prefix)) continue;
      ++tensors;
      elements += tensor.type.elements();
    }
    field(title) << tensors << " tensors, " << elements << " elements\n";
  }
  if (const StoredTensor* extra = find_stored(manifest, kExtraName)) {
    constexpr std::int64_t kMaxShown = 4096;
    const auto bytes = extra->type.bytes();
    field("extra") << (bytes <= kMaxShown ? read_bytes(checkpoint, *extra) : concat(bytes, " bytes")) << '\n';
  }
  out << '\n';
  for (const StoredTensor& tensor : manifest.tensors) {
    if (!all_tensors && !tensor.names[0].starts_with(kModelPrefix)) continue;
    out << std::setw(8) << tensor.type.dtype << ' ' << std::setw(20) << to_string(tensor.type.shape);
    for (const std::string& name : tensor.names) out << (&name == tensor.names.data() ? " " : " = ") << name;
    out << '\n';
  }
}

}  // namespace shoal::checkpoint

namespace shoal {

std::filesystem::path verify_checkpoint(const std::filesystem::path& path) {
  const auto opened = checkpoint::open_newest(path);
  checkpoint::verify_share(opened, 0, 1);
  return opened.folder;
}

void export_checkpoint(const std::filesystem::path& path, const std::filesystem::path& folder,
                       const ExportOptions& options) {
  using namespace checkpoint;
  const Checkpoint opened = open_newest(path);
  const fs::path target = folder.empty() ? "." : folder;
  const fs::path weights = target / "model.safetensors";
  if (!options.overwrite && is_present(weights)) {
    fail(Kind::System, weights.string(), " exists; choose another folder, or ask to overwrite it");
  }
  const StoredTensor* config = find_stored(opened.manifest, kConfigName);
  const std::string config_text = config != nullptr ? read_bytes(opened, *config) : "";
  make_folders(target);
  // from_pretrained ties weights again as the configuration says, whereas load_state_dict wants every name.
  replace_file(weights, [&](File& file) { export_weights(opened, config == nullptr, file); });
  if (config != nullptr && (options.overwrite || !is_present(target / "config.json"))) {
    replace_file(target / "config.json", [&](File& file) { file.write(0, config_text); });
  }
}

}  // namespace shoal
