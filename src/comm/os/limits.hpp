#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>

/// What this process may use of its machine. Its control group counts, and every one above that, in both versions of
/// control groups. `root` is where /proc and /sys are found.
namespace shoal::comm {

/// How many cores' worth of time, if there is a limit.
std::optional<int> core_quota(const std::filesystem::path& root = "/");

/// The machine's memory, or less under a control group's limit or `ulimit -m`, which batch systems set.
std::size_t memory_limit(const std::filesystem::path& root = "/");

}  // namespace shoal::comm
