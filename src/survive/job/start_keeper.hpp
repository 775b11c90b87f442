#pragma once

#include <sys/types.h>

#include "survive/keeper/protocol.hpp"

namespace shoal::survival {

/// Starts the keeper's program, which lies beside this library, on `listener`. See KeeperClient for `launcher`.
void start_keeper(const Descriptor& listener, pid_t launcher);

}  // namespace shoal::survival
