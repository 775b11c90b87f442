#include "checkpoint/format/folder.hpp"

#include <algorithm>
#include <cstdio>
#include <iomanip>
#include <map>
#include <ranges>
#include <set>
#include <system_error>

#include "checkpoint/format/checksum.hpp"
#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/local_files.hpp"
#include "checkpoint/format/safetensors.hpp"

namespace shoal::checkpoint {
namespace {

constexpr std::string_view kNumberedPrefix = "shoal-";
constexpr std::string_view kDraftPrefix = "shoal-draft-";
constexpr std::string_view kTorchMetadata = ".metadata";
constexpr std::string_view kDecimal = "0123456789";

/// Whether `name` is the prefix, from `least` to 16 characters of the alphabet, and the suffix.
bool is_spelled(std::string_view name, std::string_view prefix, std::string_view alphabet, std::size_t least,
                std::string_view suffix = "") {
  if (name.size() < prefix.size() + least + suffix.size() || !name.starts_with(prefix) || !name.ends_with(suffix)) {
    return false;
  }
  const auto middle = name.substr(prefix.size(), name.size() - prefix.size() - suffix.size());
  return middle.size() <= 16 && middle.find_first_not_of(alphabet) == middle.npos;
}

bool is_draft(std::string_view name) { return is_spelled(name, kDraftPrefix, kHexDigits, kChecksumDigits); }

bool is_rank_file(std::string_view name) {
  const auto dot = name.rfind('.');
  if (dot != name.npos && is_spelled(name.substr(dot), ".", kDecimal, 5)) name = name.substr(0, dot);
  return is_spelled(name, "rank-", kDecimal, 5, ".safetensors") ||
         is_spelled(name, "rank-", kDecimal, 5, kReceiptExtension);
}

/// A link leads to something that a user put aside, which is not Shoal's to delete.
bool is_real_folder(const fs::path& path) {
  std::error_code ignored;
  return is_url(path) || fs::is_directory(fs::symlink_status(path, ignored));
}

struct Numbered {
  std::int64_t number = 0;
  std::string name;
  /// Whether it had this name from the start, and so is a checkpoint only once it has a manifest.
  bool may_be_draft = false;

  auto operator<=>(const Numbered&) const = default;
};

/// The highest number first.
using NumberedFolders = std::set<Numbered, std::greater<>>;

NumberedFolders numbered_among(const std::vector<std::string>& names) {
  NumberedFolders numbered;
  for (const std::string& name : names) {
    const auto dash = name.find('-', kNumberedPrefix.size());
    if (is_spelled(name.substr(0, dash), kNumberedPrefix, kDecimal, 8) &&
        (dash == name.npos || is_spelled(name.substr(dash), "-", kHexDigits, kChecksumDigits))) {
      numbered.insert({std::stoll(name.substr(kNumberedPrefix.size())), name, dash != name.npos});
    }
  }
  return numbered;
}

/// SeaweedFS makes an empty object of a request whose connection is reset before its body.
bool has_manifest(const fs::path& root, const Numbered& entry) {
  const fs::path path = root / entry.name / kManifestName;
  return is_present(path) && (!entry.may_be_draft || File(path).size() > 0);
}

/// Empty if none is committed.
std::string newest_among(const fs::path& root, const std::vector<std::string>& names) {
  for (const Numbered& entry : numbered_among(names)) {
    if (!entry.may_be_draft || has_manifest(root, entry)) return entry.name;
  }
  return "";
}

std::string next_name(const NumberedFolders& numbered) {
  return concat(kNumberedPrefix, std::setfill('0'), std::setw(8), numbered.empty() ? 1 : numbered.begin()->number + 1);
}

/// Also a checkpoint that has lost files counts. A manifest.json alone may be anybody's.
bool is_one_checkpoint(const fs::path& path, const std::vector<std::string>& names) {
  if (std::any_of(names.begin(), names.end(), is_rank_file)) return true;
  if (!std::binary_search(names.begin(), names.end(), kManifestName)) return false;
  const File manifest(path / kManifestName);
  std::string start(std::min<std::int64_t>(manifest.size(), 128), '\0');
  manifest.read(0, start.data(), std::ssize(start));
  return start.find("\"shoal-checkpoint\"") != start.npos;
}

void remove_files(const fs::path& folder, const std::vector<std::string>& names) {
  Requests removals;
  for (const std::string& name : names) {
    const auto remove = [path = folder / name] { remove_file(path); };
    is_url(folder) ? removals.add(remove) : remove();
  }
  removals.finish();
}

/// The manifest goes first, so that a folder which still has one is whole.
void remove_own_files(const fs::path& folder) {
  if (!is_real_folder(folder)) return;
  remove_file(folder / kManifestName);
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [](std::string_view name) {
    if (name.ends_with(kUnfinishedSuffix)) name.remove_suffix(kUnfinishedSuffix.size());
    return !is_rank_file(name) && name != kManifestName;
  });
  remove_files(folder, names);
  storage_of(folder).remove_empty_folder(folder);
}

/// Tidying never fails a save.
template <typename Action>
void tidy(const Action& action) noexcept {
  try {
    action();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "shoal: warning: files of an earlier save remain: %s\n", error.what());
  }
}

/// The stored names of the parameters that a checkpoint left out.
std::set<std::string> left_out_of(const Manifest& manifest) {
  std::set<std::string> names;
  for (const StoredTensor& tensor : manifest.tensors) {
    if (tensor.names[0].starts_with(kFrozenPrefix)) names.insert(concat(kModelPrefix, name_in_model(tensor)));
  }
  return names;
}

/// Takes those that the checkpoint in the folder holds out of `names`, and returns whether there were any.
bool supplies_any(const fs::path& folder, std::set<std::string>& names) {
  const std::size_t before = names.size();
  try {
    const Checkpoint older = open_checkpoint(folder, read_manifest_text(folder));
    for (const StoredTensor& tensor : older.manifest.tensors) names.erase(tensor.names[0]);
  } catch (const CheckpointError& error) {
    if (error.kind() != Kind::Damaged) throw;
  }
  return names.size() < before;
}

/// What the newest checkpoint has left out may have been trained, so the last one that holds it stays too.
void prune(const fs::path& root, const std::string& newest, int keep_last, std::set<std::string> left_out) {
  int kept = 0;
  for (const Numbered& entry : numbered_among(list_folder(root))) {
    const fs::path folder = root / entry.name;
    tidy([&] {
      const bool is_needed = entry.name == newest || (!left_out.empty() && supplies_any(folder, left_out));
      if (is_needed || (kept < keep_last && has_manifest(root, entry))) {
        ++kept;
      } else {
        remove_own_files(folder);
      }
    });
  }
}

/// Throws unless every rank's file is there with its size, and deletes the receipts.
void check_files(const fs::path& folder, const Manifest& manifest) {
  std::map<std::string, std::int64_t> listed;
  if (is_url(folder)) listed = storage_of(folder).sizes(folder);
  const auto is_there = [&](const std::string& name, std::int64_t bytes) {
    if (is_url(folder)) return listed.contains(name) && listed[name] == bytes;
    return is_present(folder / name) && File(folder / name).size() == bytes;
  };
  std::vector<std::string> receipts;
  for (int rank = 0; rank < std::ssize(manifest.files); ++rank) {
    const auto bytes = manifest.files[rank].bytes;
    const auto step = manifest.part_bytes > 0 ? manifest.part_bytes : bytes;
    for (std::int64_t first = 0; first < bytes; first += step) {
      const std::string name =
          manifest.part_bytes > 0 ? part_name(rank_file_name(rank), first / step) : rank_file_name(rank);
      if (is_there(name, std::min(step, bytes - first))) continue;
      if (listed.contains(name)) check_stored_size(folder / name, listed[name], std::min(step, bytes - first));
      fail(Kind::System, (folder / name).string(), " is not there as it was written. All ranks must save to the same ",
           "path, in a file system or store that they share");
    }
    std::string receipt = rank_file_name(rank, kReceiptExtension);
    if (!is_url(folder) || listed.contains(receipt)) receipts.push_back(std::move(receipt));
  }
  remove_files(folder, receipts);
}

/// These two return the name of the checkpoint.
std::string commit_by_manifest(const fs::path& folder, std::string_view manifest_text) {
  const fs::path path = folder / kManifestName;
  write_file(path, manifest_text);
  check_stored_size(path, File(path).size(), std::ssize(manifest_text));
  return folder.filename();
}

std::string commit_by_renaming(const fs::path& root, const fs::path& folder, std::string_view manifest_text) {
  // This may be a second attempt.
  remove_file(folder / kManifestName);
  write_file(folder / kManifestName, manifest_text);
  sync_folder(folder);
  const fs::path committed = root / next_name(numbered_among(list_folder(root)));
  rename_path(folder, committed);
  try {
    sync_folder(root);
  } catch (const CheckpointError&) {
    rename_path(committed, folder);
    throw;
  }
  return committed.filename();
}

/// A killed save looks the same as a copy that lost its manifest, and only the user can tell.
void warn_of_unfinished(const fs::path& root, const std::vector<std::string>& names, const std::string& newest) {
  const NumberedFolders numbered = numbered_among(names);
  if (numbered.empty() || numbered.begin()->name == newest) return;
  std::fprintf(stderr, "shoal: warning: passing over %s, which has no manifest: its save or its copy is unfinished\n",
               (root / numbered.begin()->name).c_str());
}

/// A job that took any of these for "no checkpoint yet" would start again from nothing.
void refuse_what_was_meant(const fs::path& path, const std::vector<std::string>& names) {
  if (storage_of(path).find(path) == Storage::Entry::File) {
    fail(Kind::Unfit, path.string(), " is a file; a checkpoint is a folder");
  }
  if (std::ranges::binary_search(names, kTorchMetadata)) {
    fail(Kind::Unfit, path.string(), " holds a checkpoint of torch.distributed.checkpoint. Load it with shoal.load in ",
         "Python, and save it to another folder");
  }
  for (const std::string& name : std::views::reverse(names)) {
    if (name.ends_with(".distcp")) {
      fail(Kind::Unfit, path.string(), " holds files of torch.distributed.checkpoint, but no ", kTorchMetadata,
           ". That save is unfinished, or had use_collectives=False, which only torch can load");
    }
    if (with_zeros_for_digits(name) == kScatteredPattern) {
      fail(Kind::Unfit, path.string(), " holds published weights in shards; load_pretrained reads those");
    }
    const bool is_numbered = kDecimal.find(name.back()) != kDecimal.npos;
    if (is_numbered && !name.starts_with(kNumberedPrefix) && is_folder(path / name) &&
        std::ranges::binary_search(list_folder(path / name), kTorchMetadata)) {
      fail(Kind::Unfit, path.string(), " has checkpoints of torch.distributed.checkpoint in folders such as ", name,
           ". Load one of those, and save to another folder");
    }
  }
  const fs::path own = path.has_filename() ? path : path.parent_path();
  if (!is_spelled(own.filename().native(), kNumberedPrefix, kDecimal, 8)) return;
  for (const Numbered& entry : numbered_among(list_folder(own.has_parent_path() ? own.parent_path() : "."))) {
    if (entry.name.starts_with(own.filename().native() + '-')) {
      fail(Kind::Unfit, "the whole name of ", own.string(), " is ", entry.name);
    }
  }
}

}  // namespace

std::string find_checkpoint(const fs::path& path) {
  std::vector<std::string> names;
  std::string newest;
  // A save may commit its draft and delete the checkpoint before it between the looks at the two.
  for (int pass = 0; pass < 2 && newest.empty(); ++pass) {
    names = list_folder(path);
    newest = newest_among(path, names);
  }
  warn_of_unfinished(path, names, newest);
  if (!newest.empty() || is_one_checkpoint(path, names)) return newest;
  refuse_what_was_meant(path, names);
  fail(Kind::NotFound, "there is no checkpoint in ", path.string(),
       is_present(path / "model.safetensors") ? "; load_pretrained reads the model.safetensors there" : "");
}

bool holds_torch_checkpoint(const fs::path& path) {
  const std::vector<std::string> names = list_folder(path);
  return std::ranges::binary_search(names, kTorchMetadata) && newest_among(path, names).empty();
}

fs::path checkpoint_folder(const fs::path& path, const std::string& name) { return name.empty() ? path : path / name; }

std::string read_manifest_text(const fs::path& folder) {
  std::string text = read_file(folder / kManifestName, kMaxManifestBytes);
  reading(folder / kManifestName, [&] { check_seal(text); });
  return text;
}

Checkpoint open_checkpoint(const fs::path& folder, std::string_view manifest_text) {
  return {folder, reading(folder / kManifestName, [&] { return parse_manifest(manifest_text); })};
}

Checkpoint open_newest(const fs::path& path) {
  const fs::path folder = checkpoint_folder(path, find_checkpoint(path));
  return open_checkpoint(folder, read_manifest_text(folder));
}

std::string begin_draft(const fs::path& root) {
  const std::vector<std::string> names = list_folder(root);
  const NumberedFolders numbered = numbered_among(names);
  if (numbered.empty() && is_one_checkpoint(root, names)) {
    fail(Kind::Unfit, root.string(), " is a single checkpoint; save to the folder that holds it, or to a new one");
  }
  // The random part keeps a late write of a killed save out of the next.
  if (is_url(root)) return concat(next_name(numbered), '-', to_hex(random_number()));
  for (const std::string& name : names) {
    if (is_draft(name)) discard_draft(root, name);
  }
  std::string draft = concat(kDraftPrefix, to_hex(random_number()));
  make_folders(root / draft);
  return draft;
}

void commit_draft(const fs::path& root, const std::string& draft, const Manifest& manifest, int keep_last) {
  const fs::path folder = root / draft;
  const std::string text = print_manifest(manifest);
  // The old checkpoint must not give way to one that is beyond the reader's limits.
  reading("the new manifest", [&] { return parse_manifest(text); });
  check_files(folder, manifest);
  const std::string committed =
      is_url(root) ? commit_by_manifest(folder, text) : commit_by_renaming(root, folder, text);
  tidy([&] { prune(root, committed, keep_last, left_out_of(manifest)); });
}

void discard_draft(const fs::path& root, const std::string& draft) noexcept {
  tidy([&] {
    if (is_url(root)) return remove_own_files(root / draft);
    if (!is_real_folder(root / draft)) return;
    // Should the draft's job still be alive, it can no longer commit what is about to lose files.
    const fs::path doomed = root / concat(kDraftPrefix, to_hex(random_number()));
    rename_path(root / draft, doomed);
    remove_own_files(doomed);
  });
}

}  // namespace shoal::checkpoint
