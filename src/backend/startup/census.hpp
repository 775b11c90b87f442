#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "shoal/comm/communicator.hpp"

/// The groups of this process, for a recovery that has to end them all.
namespace shoal::backend {

void count_group(const std::shared_ptr<comm::Communicator>& group, std::chrono::milliseconds timeout);
/// Any thread may call it.
void abort_all_groups(const std::string& reason);
/// That of the group that was made last, or the default.
std::chrono::milliseconds latest_timeout();

}  // namespace shoal::backend
