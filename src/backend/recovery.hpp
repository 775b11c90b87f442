#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "comm/group/side_channel.hpp"
#include "shoal/backend/launch.hpp"

/// All that a job needs of this layer, beyond its public headers, to go on after a fault.
namespace shoal::backend {

/// Fails all groups of this process, also those that are still forming. Any thread may call it.
void abort_all_groups(const std::string& reason);
/// That of the group that was made last, or the default.
std::chrono::milliseconds latest_timeout();

/// Makes open_store() hand out parts of `store`, in place of the launcher's. Null ends that.
void override_store(c10::intrusive_ptr<c10d::Store> store, std::string host = {});
/// All ranks call it. It has the environment's settings.
comm::SideChannel open_side_channel(const Launch& launch);

/// Null for another backend than Shoal's.
std::shared_ptr<comm::Communicator> communicator_of(const c10d::Backend& backend);
/// Runs code that uses a communicator. Its errors come out as those of the backend's calls do.
void with_torch_errors(const std::function<void()>& call);

/// Runs signal handlers, and throws what they do. A wait calls it at least once in kSignalPoll.
void check_signals();
inline constexpr std::chrono::milliseconds kSignalPoll{50};

}  // namespace shoal::backend
