#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <string>

#include "comm/group/side_channel.hpp"

namespace shoal::survival {

/// For a connection to a store, and at first for each of its answers.
inline constexpr std::chrono::seconds kAnswerTime{3};

/// A key has not come in time. A store that does not answer in time throws the base class.
struct KeyTimeout : c10::DistStoreError {
  using DistStoreError::DistStoreError;
};

/// Null if no StoreServer answers there in time.
c10::intrusive_ptr<c10d::Store> join_store(const comm::SideChannel& channel, const std::string& address, int port,
                                           std::chrono::milliseconds timeout = kAnswerTime);

}  // namespace shoal::survival
