#pragma once

#include <sys/types.h>

#include <set>
#include <string>

namespace shoal::cli {

/// Makes descendants that lose their parent children of this process, so that kill_descendants finds them.
void adopt_orphans();

std::set<pid_t> list_children();

/// Kills and reaps all descendants, apart from the `spared` children and theirs. Needs adopt_orphans.
void kill_descendants(const std::set<pid_t>& spared = {});

/// For a status from waitpid: "exited with code 3", or "was killed by signal 9 (Killed)".
std::string describe_status(int status);

/// The exit code by which a shell would report a status from waitpid.
int shell_code(int status);

}  // namespace shoal::cli
