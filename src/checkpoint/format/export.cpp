#include <algorithm>
#include <iomanip>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "checkpoint/format/export_plan.hpp"
#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/folder.hpp"
#include "checkpoint/format/json.hpp"
#include "checkpoint/format/local_files.hpp"
#include "checkpoint/format/progress.hpp"
#include "checkpoint/format/safetensors.hpp"
#include "shoal/checkpoint/offline.hpp"

namespace shoal::checkpoint {
namespace {

constexpr const char* kOverwriteAdvice = "; choose another folder, or overwrite it: overwrite=True, or --overwrite";

std::string shard_name(std::size_t number, std::size_t parts) {
  return concat(std::setfill('0'), "model-", std::setw(5), number, "-of-", std::setw(5), parts, ".safetensors");
}

/// Whether the file holds or lists weights of the same kind as the bundle's.
bool is_weights_of(const Bundle& bundle, const std::string& name) {
  if (bundle.is_adapter) return name == kAdapterName;
  return name == kWeightsName || name == kIndexName || with_zeros_for_digits(name) == shard_name(0, 0);
}

/// Whether it holds or lists a whole model's weights, in any format or variant.
bool is_any_models_weights(const std::string& name) {
  const bool has_stem = name.starts_with("model.") || name.starts_with("model-") || name.starts_with("pytorch_model");
  return has_stem && (name.ends_with(".safetensors") || name.ends_with(".bin") || name.find(".index.") != name.npos);
}

/// Whether a reader of the bundle would take the file for a part of it.
bool is_configuration_of(const Bundle& bundle, const std::string& name) {
  return bundle.files.contains(name) || name == "config.json" ||
         (!bundle.is_adapter && name == "generation_config.json");
}

/// Writes a bundle's files under other names, and gives them their own only when all are whole. A store cannot rename,
/// so there the old export goes first.
class BundleWriter {
 public:
  BundleWriter(const Checkpoint& checkpoint, const ExportPlan& plan, const Bundle& bundle, fs::path folder,
               Progress& progress)
      : checkpoint_(checkpoint),
        plan_(plan),
        bundle_(bundle),
        folder_(std::move(folder)),
        renames_(!is_url(folder_)),
        progress_(progress) {}
  BundleWriter(const BundleWriter&) = delete;
  BundleWriter& operator=(const BundleWriter&) = delete;

  ~BundleWriter() {
    std::error_code ignored;
    for (const std::string& name : names_) {
      if (renames_) fs::remove(unfinished(name), ignored);
    }
  }

  void write(const ExportOptions& options) {
    if (renames_) make_folders(folder_);
    before_ = list_folder(folder_);
    for (const std::string& name : before_) {
      const auto stem = name.substr(0, name.rfind('.'));
      if (name.ends_with(kUnfinishedSuffix) && is_weights_of(bundle_, stem)) remove_file(folder_ / name);
    }
    if (!renames_) {
      if (std::ranges::any_of(before_, [&](const auto& name) { return is_weights_of(bundle_, name); }))
        verify_sources();
      withdraw_old_export();
    }
    for (const auto& [name, text] : bundle_.files) write_text(name, text);
    // PEFT reads an adapter only from one file.
    write_weights(bundle_.is_adapter ? kMaxBytes : options.max_shard_size);
    renames_ ? rename_new_files() : check_new_files();
    for (const std::string& name : before_) {
      if (is_weights_of(bundle_, name) && std::ranges::count(names_, name) == 0) remove_file(folder_ / name);
    }
    if (renames_) sync_folder(folder_);
  }

 private:
  fs::path unfinished(const std::string& name) const { return folder_ / concat(name, kUnfinishedSuffix); }

  std::unique_ptr<Storage::Writer> create(const std::string& name, std::int64_t bytes) {
    names_.push_back(name);
    sizes_.push_back(bytes);
    if (renames_) remove_file(unfinished(name));
    return storage_of(folder_).create(renames_ ? unfinished(name) : folder_ / name, bytes);
  }

  /// An old export must not give way to one that cannot be finished.
  void verify_sources() const {
    std::vector<FileRead> reads;
    for (const auto& [name, stored] : plan_.sources) {
      add_reads(reads, *stored, {{0, stored->type.elements()}}, ignore_bytes);
    }
    run_reads(checkpoint_, std::move(reads));
  }

  void check_new_files() const {
    for (std::size_t i = 0; i < names_.size(); ++i) {
      check_stored_size(folder_ / names_[i], File(folder_ / names_[i]).size(), sizes_[i]);
    }
  }

  void write_text(const std::string& name, std::string_view text) {
    const auto file = create(name, std::ssize(text));
    file->append(text);
    file->finish();
  }

  void write_weights(std::int64_t limit) {
    std::vector<std::int64_t> bytes;
    std::int64_t total = 0;
    for (const ExportedTensor& tensor : bundle_.tensors) total += bytes.emplace_back(tensor.type.bytes());
    const auto parts = divide_into_parts(bytes, limit);
    if (parts.size() == 1) return write_part(bundle_.is_adapter ? kAdapterName : kWeightsName, parts[0]);
    Json places = Json::object();
    for (std::size_t i = 0; i < parts.size(); ++i) {
      write_part(shard_name(i + 1, parts.size()), parts[i]);
      for (const auto member : parts[i]) places[bundle_.tensors[member].name] = names_.back();
    }
    const Json sizes{{"total_parameters", bundle_.parameters}, {"total_size", total}};
    write_text(kIndexName, Json{{"metadata", sizes}, {"weight_map", places}}.dump(2) + '\n');
  }

  void write_part(const std::string& name, const std::vector<std::size_t>& members) {
    std::vector<HeaderEntry> entries;
    entries.reserve(members.size());
    for (const auto member : members) entries.push_back({bundle_.tensors[member].name, bundle_.tensors[member].type});
    const FileLayout layout = lay_out_entries(entries);
    const auto file = create(name, layout.bytes);
    file->append(layout.header);
    std::vector<const ExportedTensor*> tensors;
    tensors.reserve(members.size());
    for (const FileLayout::Slot& slot : layout.slots) tensors.push_back(&bundle_.tensors[members[slot.item]]);
    append_tensors(*file, tensors);
    file->finish();
  }

  /// A file is written in order, and the checkpoint is best read in its own. So the bytes pass through a window.
  void append_tensors(Storage::Writer& file, const std::vector<const ExportedTensor*>& tensors) {
    const std::int64_t window_bytes = is_url(checkpoint_.folder) ? kParallelRequests * kRequestBytes : kRequestBytes;
    std::string window;
    window.reserve(window_bytes);
    std::vector<FileRead> plain;
    const auto flush = [&] {
      run_reads(checkpoint_, std::exchange(plain, {}));
      file.append(window);
      progress_.advance(std::ssize(window));
      window.clear();
    };
    CheckpointReader reader(checkpoint_);
    const ReadSource read = [&](const std::string& source, Range range, char* destination) {
      reader.read(*plan_.sources.at(source), range, destination);
    };
    for (const ExportedTensor* tensor : tensors) {
      const auto& [name, type, recipe] = *tensor;
      const auto width = type.element_bytes();
      for (Range range; range.end() < type.elements();) {
        if (std::ssize(window) + width > window_bytes) flush();
        range = intersect({range.end(), (window_bytes - std::ssize(window)) / width}, {0, type.elements()});
        // The window has its room from the start, so it does not move.
        const Sink sink = copy_to(window.data() + window.size());
        window.resize(window.size() + range.count * width);
        if (recipe.step == Recipe::Step::Source) {
          add_reads(plain, *plan_.sources.at(recipe.source), {range}, sink);
        } else {
          assemble(recipe, range, width, read, sink);
        }
      }
    }
    flush();
  }

  /// A reader starts from the single file or the index. The old one goes first and the new one comes last, so that
  /// no crash leaves one that leads to a mixture of two exports, or to another model's configuration.
  void withdraw_old_export() {
    for (const std::string name : {kIndexName, kWeightsName, kAdapterName}) {
      // Renaming one file over another leaves no moment without either.
      const bool is_replaced_at_once = renames_ && names_ == std::vector{name} && !has_configuration();
      if (is_weights_of(bundle_, name) && !is_replaced_at_once) remove_file(folder_ / name);
    }
    for (const std::string& name : before_) {
      if (is_configuration_of(bundle_, name) && !bundle_.files.contains(name)) remove_file(folder_ / name);
    }
  }

  bool has_configuration() const {
    return std::ranges::any_of(before_, [&](const std::string& name) { return is_configuration_of(bundle_, name); });
  }

  void rename_new_files() {
    withdraw_old_export();
    for (const std::string& name : names_) {
      if (&name == &names_.back()) sync_folder(folder_);
      rename_path(unfinished(name), folder_ / name);
    }
  }

  const Checkpoint& checkpoint_;
  const ExportPlan& plan_;
  const Bundle& bundle_;
  fs::path folder_;
  bool renames_;
  Progress& progress_;
  /// What the folder held.
  std::vector<std::string> before_;
  /// In the order of writing.
  std::vector<std::string> names_;
  /// One for each name.
  std::vector<std::int64_t> sizes_;
};

/// Whether the file says what the bundle's does. JSON may be laid out in another way.
bool agrees_with(const Bundle& bundle, const fs::path& file) {
  const auto ours = bundle.files.find(file.filename());
  if (ours == bundle.files.end()) return false;
  const std::string theirs = read_file(file, kMaxHeaderBytes);
  if (theirs == ours->second) return true;
  try {
    return parse_json(theirs, kMaxEntryValues) == parse_json(ours->second);
  } catch (const CheckpointError&) {
    return false;
  }
}

void check_destination(const Bundle& bundle, const fs::path& folder, bool overwrite) {
  const std::vector<std::string> names = list_folder(folder);
  for (const std::string& name : names) {
    if (!overwrite && is_weights_of(bundle, name)) {
      fail(Kind::System, (folder / name).string(), " exists", kOverwriteAdvice);
    }
    if (!bundle.is_adapter && with_zeros_for_digits(name) == kScatteredPattern) {
      fail(Kind::System, folder.string(), " holds a distributed checkpoint, which from_pretrained would load in place ",
           "of the export; choose another folder");
    }
    if (!bundle.is_adapter && name == "adapter_config.json") {
      fail(Kind::System, folder.string(), " holds an adapter, which from_pretrained would apply to the exported ",
           "model; choose another folder");
    }
    if (!is_any_models_weights(name) || is_weights_of(bundle, name)) continue;
    if (bundle.is_adapter) {
      fail(Kind::System, folder.string(), " holds a whole model, which from_pretrained would take for the adapter's ",
           "base; choose another folder");
    }
    if (std::ranges::binary_search(names, "config.json") && !agrees_with(bundle, folder / "config.json")) {
      fail(Kind::System, (folder / name).string(),
           " belongs to another config.json than the saved model's; delete it, ", "or choose another folder");
    }
  }
  for (const std::string& name : names) {
    if (!overwrite && is_configuration_of(bundle, name) && !agrees_with(bundle, folder / name)) {
      fail(Kind::System, (folder / name).string(), " exists, and is not that of the saved model", kOverwriteAdvice);
    }
  }
}

}  // namespace
}  // namespace shoal::checkpoint

namespace shoal {

void export_checkpoint(const std::filesystem::path& path, const std::filesystem::path& folder,
                       const ExportOptions& options) {
  using namespace checkpoint;
  if (options.max_shard_size < 1) {
    throw std::invalid_argument(concat("max_shard_size must be at least 1, not ", options.max_shard_size));
  }
  const Checkpoint opened = open_newest(path);
  const ExportPlan plan = plan_export(opened, options.rank);
  const std::vector<Bundle>& bundles = plan.bundles;
  const auto folder_of = [top = folder.empty() ? "." : folder](const Bundle& bundle) {
    return bundle.folder.empty() ? top : top / bundle.folder;
  };
  std::int64_t bytes = 0;
  for (const Bundle& bundle : bundles) {
    check_destination(bundle, folder_of(bundle), options.overwrite);
    for (const ExportedTensor& tensor : bundle.tensors) bytes += tensor.type.bytes();
  }
  Progress progress("exporting", bytes);
  verify_headers(opened, 0, 1);
  for (const Bundle& bundle : bundles) BundleWriter(opened, plan, bundle, folder_of(bundle), progress).write(options);
}

}  // namespace shoal
