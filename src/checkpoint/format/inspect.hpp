#pragma once

#include <filesystem>
#include <ostream>

namespace shoal::checkpoint {

/// Describes a checkpoint for people to read. Of the shards it reads only the blocks that hold `extra`.
void inspect(const std::filesystem::path& path, bool all_tensors, std::ostream& out);

}  // namespace shoal::checkpoint
