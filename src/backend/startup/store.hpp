#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "shoal/backend/launch.hpp"
#include "shoal/comm/communicator.hpp"
#include "shoal/comm/options.hpp"

namespace shoal::backend {

/// The address towards which ranks that meet in a store listen, which is usually its server's, or nothing for a store
/// that has none.
std::string host_of(c10::intrusive_ptr<c10d::Store> store);

/// shoal::open_store, for ranks that may have their interface or their key file in code.
c10::intrusive_ptr<c10d::Store> open_store_with(const Launch& launch, const comm::Options& options);

/// Makes a communicator whose ranks meet in a c10d store. Its waits can be interrupted, and it throws torch's errors.
std::shared_ptr<comm::Communicator> meet(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                         comm::Options options, std::chrono::milliseconds timeout);

/// The same for a subgroup of `parent`, whose ranks keep their names. `name` is as in comm::GroupOptions.
std::shared_ptr<comm::Communicator> meet(comm::Communicator& parent, const std::vector<int>& members,
                                         const c10::intrusive_ptr<c10d::Store>& store, comm::Options options,
                                         std::chrono::milliseconds timeout, const std::string& name);

}  // namespace shoal::backend
