#pragma once

#include <filesystem>

/// Makes this process behave like an NFS client at its worst: once a name was not found, it stays hidden although
/// another process makes it, and although its folder is listed. The program defines the C library's look-ups for this.
namespace shoal::test {

inline constexpr int kForEver = 1 << 30;

/// From now on, a name under `folder` that is not found stays so for the next `lookups` of it.
void remember_absences(const std::filesystem::path& folder, int lookups);
/// How often a file that exists was reported as absent.
int stale_answers();

/// For the other stand-ins of the C library. A host knows at once of what it makes itself.
int open_unless_hidden(int folder, const char* path, int flags);
void forget_absence(const char* path);

}  // namespace shoal::test
