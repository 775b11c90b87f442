#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <string>

#include "comm/os/process.hpp"

namespace shoal::survival {

/// For a connection to a store, and at first for each of its answers.
inline constexpr std::chrono::seconds kAnswerTime{3};

/// `address` is numeric. Empty, with errno set, if it has failed already.
comm::Descriptor begin_connecting(const std::string& address, int port);
/// Null if no StoreServer answers there soon.
c10::intrusive_ptr<c10d::Store> join_store(const std::string& address, int port);

}  // namespace shoal::survival
