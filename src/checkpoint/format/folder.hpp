#pragma once

#include <string>

#include "checkpoint/format/blocks.hpp"
#include "checkpoint/format/file.hpp"
#include "checkpoint/format/manifest.hpp"

/// The folder that users save to, called the root. A save fills a draft, root/shoal-draft-<random>, and commits it
/// with one rename to root/shoal-<number>. The highest number is the current checkpoint, so nothing that a load may
/// need is ever overwritten, and no pointer file has to agree with the folders.
namespace shoal::checkpoint {

inline constexpr std::string_view kReceiptExtension = ".receipt";

/// The name of the root's newest checkpoint, or an empty name if `path` is itself a checkpoint.
std::string find_checkpoint(const fs::path& path);
/// The folder that find_checkpoint() meant.
fs::path checkpoint_folder(const fs::path& path, const std::string& name);

std::string read_manifest_text(const fs::path& folder);
Checkpoint open_checkpoint(const fs::path& folder, std::string_view manifest_text);
Checkpoint open_newest(const fs::path& path);

/// Deletes what earlier saves left unfinished, makes a draft and returns its name.
std::string begin_draft(const fs::path& root);
/// Commits a draft whose ranks' files are all durable, and then deletes all but the newest `keep_last` checkpoints.
/// If it throws, the newest checkpoint is still the old one.
void commit_draft(const fs::path& root, const std::string& draft, const Manifest& manifest, int keep_last);
/// Deletes as much of a draft as it can.
void discard_draft(const fs::path& root, const std::string& draft) noexcept;

}  // namespace shoal::checkpoint
