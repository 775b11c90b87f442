#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <cstdint>
#include <string>

#include "shoal/backend/launch.hpp"
#include "shoal/comm/options.hpp"

namespace shoal::backend {

/// Connects to the job's TCPStore. Unless the launcher serves it, rank 0 does: on the narrowest address that the others
/// can be known to use, and through TLS if the job has a key file and this version of LibTorch can.
c10::intrusive_ptr<c10d::Store> open_tcp_store(const Launch& launch, const comm::Options& options);

/// `host`, or loopback if that is the launcher's store and the launcher has put all ranks on this machine. torchrun's
/// store is open to the network even then, and whoever writes it must not be able to reach the ranks.
std::string host_to_listen_towards(const std::string& host, std::uint16_t port);

}  // namespace shoal::backend
