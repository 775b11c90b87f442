#pragma once

#include <filesystem>
#include <string>

namespace shoal::checkpoint {

/// Describes a checkpoint for people to read. Of the shards it reads only the blocks that hold `extra`.
std::string inspect(const std::filesystem::path& path, bool all_tensors);

}  // namespace shoal::checkpoint
