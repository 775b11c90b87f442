#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <optional>

#include "survive/keeper/protocol.hpp"

namespace shoal::survival {

/// Whether a fork of this process would be as good as the process: it has one thread, and no file or socket of its own
/// open, whose position the two would share. `known` is a descriptor to overlook.
bool can_fork(int known);

/// Forks a process each time that the keeper asks for one, so that a new spare need not load the program again. Returns
/// the Fork's id in such a process, and nothing in this one, once the job is done.
std::optional<std::int64_t> fork_spares(const Descriptor& socket, const std::function<pid_t()>& fork_process);

}  // namespace shoal::survival
