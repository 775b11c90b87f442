#pragma once

#include <filesystem>

#include "shoal/checkpoint/error.hpp"

/// What can be done with a checkpoint without a job. `path` is a folder that was saved to, which stands for its newest
/// checkpoint, or one checkpoint inside it. Memory does not grow with the size of the tensors.
namespace shoal {

/// Checks every byte against the checksums, and throws CheckpointError at the first fault. Returns the checkpoint's
/// own folder.
std::filesystem::path verify_checkpoint(const std::filesystem::path& path);

struct ExportOptions {
  /// Replace model.safetensors and config.json. Otherwise the former is an error and the latter is kept.
  bool overwrite = false;
};

/// Writes the model's whole tensors to `folder`/model.safetensors, and for a Hugging Face model also its config.json.
void export_checkpoint(const std::filesystem::path& path, const std::filesystem::path& folder,
                       const ExportOptions& options = {});

}  // namespace shoal
