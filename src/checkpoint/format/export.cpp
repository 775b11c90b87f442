#include <algorithm>
#include <iomanip>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "checkpoint/format/export_plan.hpp"
#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/folder.hpp"
#include "checkpoint/format/json.hpp"
#include "checkpoint/format/progress.hpp"
#include "checkpoint/format/safetensors.hpp"
#include "shoal/checkpoint/offline.hpp"

namespace shoal::checkpoint {
namespace {

constexpr std::string_view kUnfinishedSuffix = ".shoal-draft";

std::string part_name(std::size_t number, std::size_t parts) {
  return concat(std::setfill('0'), "model-", std::setw(5), number, "-of-", std::setw(5), parts, ".safetensors");
}

/// Whether the file holds or lists weights of the same kind as the bundle's.
bool is_weights_of(const Bundle& bundle, const std::string& name) {
  if (bundle.is_adapter) return name == kAdapterName;
  return name == kWeightsName || name == kIndexName || with_zeros_for_digits(name) == part_name(0, 0);
}

/// Writes a bundle's files under other names, and gives them their own only when all are whole.
class BundleWriter {
 public:
  BundleWriter(const Checkpoint& checkpoint, const Bundle& bundle, fs::path folder, Progress& progress)
      : checkpoint_(checkpoint),
        stored_(model_tensors(checkpoint.manifest)),
        bundle_(bundle),
        folder_(std::move(folder)),
        progress_(progress) {}
  BundleWriter(const BundleWriter&) = delete;
  BundleWriter& operator=(const BundleWriter&) = delete;

  ~BundleWriter() {
    std::error_code ignored;
    for (const std::string& name : names_) fs::remove(unfinished(name), ignored);
  }

  void write(const ExportOptions& options) {
    make_folders(folder_);
    for (const std::string& name : list_folder(folder_)) {
      const auto stem = name.substr(0, name.rfind('.'));
      if (name.ends_with(kUnfinishedSuffix) && is_weights_of(bundle_, stem)) remove_file(folder_ / name);
    }
    for (const auto& [name, text] : bundle_.files) {
      if (options.overwrite || !is_present(folder_ / name)) write_text(name, text);
    }
    // PEFT reads an adapter only from one file.
    write_weights(bundle_.is_adapter ? kMaxBytes : options.max_shard_size);
    publish();
  }

 private:
  fs::path unfinished(const std::string& name) const { return folder_ / concat(name, kUnfinishedSuffix); }

  File create(const std::string& name) {
    remove_file(unfinished(names_.emplace_back(name)));
    return File::create(unfinished(name));
  }

  void write_text(const std::string& name, std::string_view text) {
    File file = create(name);
    file.write(0, text);
    file.finish();
  }

  void write_weights(std::int64_t limit) {
    std::vector<std::int64_t> bytes;
    std::int64_t total = 0;
    for (const ExportedTensor& tensor : bundle_.tensors) total += bytes.emplace_back(tensor.type.bytes());
    const auto parts = divide_into_parts(bytes, limit);
    if (parts.size() == 1) return write_part(bundle_.is_adapter ? kAdapterName : kWeightsName, parts[0]);
    Json places = Json::object();
    for (std::size_t i = 0; i < parts.size(); ++i) {
      write_part(part_name(i + 1, parts.size()), parts[i]);
      for (const auto member : parts[i]) places[bundle_.tensors[member].name] = names_.back();
    }
    const Json sizes{{"total_parameters", bundle_.parameters}, {"total_size", total}};
    write_text(kIndexName, Json{{"metadata", sizes}, {"weight_map", places}}.dump(2) + '\n');
  }

  void write_part(const std::string& name, const std::vector<std::size_t>& members) {
    std::vector<HeaderEntry> entries;
    entries.reserve(members.size());
    for (const auto member : members) entries.push_back({bundle_.tensors[member].name, bundle_.tensors[member].type});
    File file = create(name);
    file.write(0, make_header(entries));

    CheckpointReader reader(checkpoint_);
    const ReadSource read = [&](const std::string& source, Range range, char* destination) {
      reader.read(*stored_.at(source), range, destination);
    };
    std::vector<FileRead> plain;
    for (std::size_t i = 0; i < members.size(); ++i) {
      const auto& [ignored, type, recipe] = bundle_.tensors[members[i]];
      const Sink sink = [&, start = entries[i].offset](std::int64_t done, std::string_view bytes) {
        file.write(start + done, bytes);
        progress_.advance(std::ssize(bytes));
      };
      if (recipe.step == Recipe::Step::Source) {
        add_reads(plain, *stored_.at(recipe.source), {0, type.elements()}, sink);
      } else {
        assemble(recipe, {0, type.elements()}, type.element_bytes(), read, sink);
      }
    }
    run_reads(checkpoint_, std::move(plain));
    file.finish();
  }

  /// A reader starts from the single file or the index. The old one goes first and the new one comes last, so that
  /// no crash leaves one that leads to a mixture of two exports.
  void publish() {
    const std::vector<std::string> before = list_folder(folder_);
    if (!bundle_.is_adapter) {
      remove_file(folder_ / kIndexName);
      if (names_.back() == kIndexName) remove_file(folder_ / kWeightsName);
    }
    for (const std::string& name : names_) {
      if (&name == &names_.back()) sync_folder(folder_);
      rename_path(unfinished(name), folder_ / name);
    }
    for (const std::string& name : before) {
      if (is_weights_of(bundle_, name) && std::ranges::count(names_, name) == 0) remove_file(folder_ / name);
    }
    sync_folder(folder_);
  }

  const Checkpoint& checkpoint_;
  ModelTensors stored_;
  const Bundle& bundle_;
  fs::path folder_;
  Progress& progress_;
  /// In the order of writing.
  std::vector<std::string> names_;
};

void check_destination(const Bundle& bundle, const fs::path& folder, bool overwrite) {
  for (const std::string& name : list_folder(folder)) {
    if (!overwrite && is_weights_of(bundle, name)) {
      fail(Kind::System, (folder / name).string(), " exists; choose another folder, or ask to overwrite it");
    }
    if (!bundle.is_adapter && with_zeros_for_digits(name) == kScatteredPattern) {
      fail(Kind::System, folder.string(), " holds a distributed checkpoint, which from_pretrained would load in place ",
           "of the export; choose another folder");
    }
    if (!bundle.is_adapter && name == "adapter_config.json") {
      fail(Kind::System, folder.string(), " holds an adapter, which from_pretrained would apply to the exported ",
           "model; choose another folder");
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
  refuse_url(folder);
  const Checkpoint opened = open_newest(path);
  const std::vector<Bundle> bundles = plan_export(opened);
  const auto folder_of = [top = folder.empty() ? "." : folder](const Bundle& bundle) {
    return bundle.folder.empty() ? top : top / bundle.folder;
  };
  std::int64_t bytes = 0;
  for (const Bundle& bundle : bundles) {
    check_destination(bundle, folder_of(bundle), options.overwrite);
    for (const ExportedTensor& tensor : bundle.tensors) bytes += tensor.type.bytes();
  }
  Progress progress("exporting", bytes);
  for (const Bundle& bundle : bundles) BundleWriter(opened, bundle, folder_of(bundle), progress).write(options);
}

}  // namespace shoal
