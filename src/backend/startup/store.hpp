#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <memory>

#include "shoal/comm/communicator.hpp"
#include "shoal/comm/options.hpp"

namespace shoal::backend {

/// Makes a communicator whose ranks meet in a c10d store. Its waits can be interrupted, and it throws torch's errors.
std::shared_ptr<comm::Communicator> meet(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                         comm::Options options, std::chrono::milliseconds timeout);

}  // namespace shoal::backend
