#include "checkpoint/format/folder.hpp"

#include <algorithm>
#include <cstdio>
#include <iomanip>
#include <map>
#include <random>
#include <system_error>

#include "checkpoint/format/checksum.hpp"
#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

constexpr std::string_view kNumberedPrefix = "shoal-";
constexpr std::string_view kDraftPrefix = "shoal-draft-";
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

bool is_draft(std::string_view name) { return is_spelled(name, kDraftPrefix, "0123456789abcdef", kChecksumDigits); }

bool is_rank_file(std::string_view name) {
  return is_spelled(name, "rank-", kDecimal, 5, ".safetensors") ||
         is_spelled(name, "rank-", kDecimal, 5, kReceiptExtension);
}

/// A link leads to something that a user put aside, which is not Shoal's to delete.
bool is_real_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(fs::symlink_status(path, ignored));
}

std::map<std::int64_t, std::string> list_numbered(const fs::path& root) {
  std::map<std::int64_t, std::string> numbered;
  for (const std::string& name : list_folder(root)) {
    if (is_spelled(name, kNumberedPrefix, kDecimal, 8))
      numbered[std::stoll(name.substr(kNumberedPrefix.size()))] = name;
  }
  return numbered;
}

/// Also a checkpoint that has lost files counts. A manifest.json alone may be anybody's.
bool is_one_checkpoint(const fs::path& path) {
  const auto names = list_folder(path);
  if (std::any_of(names.begin(), names.end(), is_rank_file)) return true;
  if (!std::binary_search(names.begin(), names.end(), kManifestName)) return false;
  const File manifest = File::open(path / kManifestName);
  std::string start(std::min<std::int64_t>(manifest.size(), 128), '\0');
  manifest.read(0, start.data(), std::ssize(start));
  return start.find("\"shoal-checkpoint\"") != start.npos;
}

std::string new_draft_name() {
  // The generators that training uses must not be advanced.
  std::random_device entropy;
  return concat(kDraftPrefix, to_hex(std::uniform_int_distribution<std::uint64_t>()(entropy)));
}

/// The manifest goes first, so that a folder which still has one is whole.
void remove_own_files(const fs::path& folder) {
  if (!is_real_folder(folder)) return;
  remove_file(folder / kManifestName);
  for (const std::string& name : list_folder(folder)) {
    if (is_rank_file(name)) remove_file(folder / name);
  }
  remove_empty_folder(folder);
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

void prune(const fs::path& root, int keep_last) {
  const auto numbered = list_numbered(root);
  int kept = 0;
  for (auto entry = numbered.rbegin(); entry != numbered.rend(); ++entry) {
    const fs::path folder = root / entry->second;
    tidy([&] {
      if (kept < keep_last && is_present(folder / kManifestName)) {
        ++kept;
      } else {
        remove_own_files(folder);
      }
    });
  }
}

}  // namespace

std::string find_checkpoint(const fs::path& path) {
  refuse_url(path);
  if (const auto numbered = list_numbered(path); !numbered.empty()) return numbered.rbegin()->second;
  if (is_one_checkpoint(path)) return "";
  std::error_code ignored;
  // A job that took these for "no checkpoint yet" would start again from nothing.
  if (is_present(path) && !fs::is_directory(path, ignored)) {
    fail(Kind::Unfit, path.string(), " is a file; a checkpoint is a folder");
  }
  if (is_present(path / ".metadata")) {
    fail(Kind::Unfit, path.string(), " holds a checkpoint of torch.distributed.checkpoint, which only that can load");
  }
  fail(Kind::NotFound, "there is no checkpoint in ", path.string(),
       is_present(path / "model.safetensors") ? "; load_pretrained reads the model.safetensors there" : "");
}

fs::path checkpoint_folder(const fs::path& path, const std::string& name) { return name.empty() ? path : path / name; }

std::string read_manifest_text(const fs::path& folder) { return read_file(folder / kManifestName, kMaxManifestBytes); }

Checkpoint open_checkpoint(const fs::path& folder, std::string_view manifest_text) {
  return {folder, reading(folder / kManifestName, [&] { return parse_manifest(manifest_text); })};
}

Checkpoint open_newest(const fs::path& path) {
  const fs::path folder = checkpoint_folder(path, find_checkpoint(path));
  return open_checkpoint(folder, read_manifest_text(folder));
}

std::string begin_draft(const fs::path& root) {
  if (list_numbered(root).empty() && is_one_checkpoint(root)) {
    fail(Kind::Unfit, root.string(), " is a single checkpoint; save to the folder that holds it, or to a new one");
  }
  for (const std::string& name : list_folder(root)) {
    if (is_draft(name)) discard_draft(root, name);
  }
  std::string draft = new_draft_name();
  make_folders(root / draft);
  return draft;
}

void commit_draft(const fs::path& root, const std::string& draft, const Manifest& manifest, int keep_last) {
  const fs::path folder = root / draft;
  const std::string text = print_manifest(manifest);
  // The old checkpoint must not give way to one that is beyond the reader's limits.
  reading("the new manifest", [&] { return parse_manifest(text); });
  for (int rank = 0; rank < std::ssize(manifest.files); ++rank) {
    const fs::path file = folder / rank_file_name(rank);
    if (!is_present(file) || File::open(file).size() != manifest.files[rank].bytes) {
      fail(Kind::System, file.string(), " is not there as it was written. All ranks must share one file system, and ",
           "only one job may save to a folder");
    }
    remove_file(folder / rank_file_name(rank, kReceiptExtension));
  }
  // This may be a second attempt.
  remove_file(folder / kManifestName);
  write_file(folder / kManifestName, text);
  sync_folder(folder);

  const auto numbered = list_numbered(root);
  const auto number = numbered.empty() ? 1 : numbered.rbegin()->first + 1;
  const fs::path committed = root / concat(kNumberedPrefix, std::setfill('0'), std::setw(8), number);
  rename_path(folder, committed);
  try {
    sync_folder(root);
  } catch (const CheckpointError&) {
    rename_path(committed, folder);
    throw;
  }
  tidy([&] { prune(root, keep_last); });
}

void discard_draft(const fs::path& root, const std::string& draft) noexcept {
  tidy([&] {
    if (!is_real_folder(root / draft)) return;
    // Should the draft's job still be alive, it can no longer commit what is about to lose files.
    const fs::path doomed = root / new_draft_name();
    rename_path(root / draft, doomed);
    remove_own_files(doomed);
  });
}

}  // namespace shoal::checkpoint
