#pragma once

#include <filesystem>
#include <optional>

namespace shoal::cli {

/// How many cores' worth of time this process may use, if its control group or one above that sets a limit. Both
/// versions of control groups count. `root` is where /proc and /sys are found.
std::optional<int> core_quota(const std::filesystem::path& root = "/");

}  // namespace shoal::cli
