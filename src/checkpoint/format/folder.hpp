#pragma once

#include <string>

#include "checkpoint/format/blocks.hpp"
#include "checkpoint/format/file.hpp"
#include "checkpoint/format/manifest.hpp"

/// The folder that users save to, called the root. A save fills a *draft* and commits it in one step. The highest
/// number is the current checkpoint, so nothing that a load may need is ever overwritten, and no pointer file has to
/// agree with the folders.
///
/// On a file system the draft is root/shoal-draft-<random>, and the commit renames it to root/shoal-<number>. A store
/// cannot rename, so there the draft is root/shoal-<number>-<random> from the start, and the commit writes its
/// manifest.
namespace shoal::checkpoint {

inline constexpr std::string_view kReceiptExtension = ".receipt";

/// The name of the root's newest checkpoint, or an empty name if `path` is itself a checkpoint.
std::string find_checkpoint(const fs::path& path);
/// Whether torch.distributed.checkpoint wrote the folder, and Shoal has committed nothing to it since.
bool holds_torch_checkpoint(const fs::path& path);
/// The folder that find_checkpoint() meant.
fs::path checkpoint_folder(const fs::path& path, const std::string& name);

std::string read_manifest_text(const fs::path& folder);
Checkpoint open_checkpoint(const fs::path& folder, std::string_view manifest_text);
Checkpoint open_newest(const fs::path& path);

/// Makes a draft and returns its name. What earlier saves left unfinished is deleted now, or in a store after the
/// commit.
std::string begin_draft(const fs::path& root);
/// Commits a draft whose ranks' files are all durable, and then deletes all but the newest `keep_last` checkpoints,
/// and those that hold what it has left out.
/// If it throws, the newest checkpoint is still the old one, unless a store took the manifest and failed to say so.
void commit_draft(const fs::path& root, const std::string& draft, const Manifest& manifest, int keep_last);
/// Deletes as much of a draft as it can. In a store, its commit must not have been tried: the manifest may yet arrive.
void discard_draft(const fs::path& root, const std::string& draft) noexcept;

}  // namespace shoal::checkpoint
