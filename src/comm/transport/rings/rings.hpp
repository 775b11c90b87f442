#pragma once

#include <cstddef>
#include <memory>

#include "comm/transport/connection.hpp"

/// The transport inside a host: a ring of shared memory for each direction. A Unix socket beside them hands the memory
/// over, wakes a side that sleeps, and tells of a side's death. While both sides are awake, no system call is made.
namespace shoal::comm {

/// No less than a Unix socket holds, since programs send that much to a rank that has not yet posted a receive.
inline constexpr std::size_t kRingBytes = 256 << 10;

/// Takes a new Unix connection, or null, which it gives back. The first `opening_bytes` must come in one piece. They go
/// over the socket, with the memory attached. `ring_bytes` is a power of two.
std::unique_ptr<Connection> dial_rings(std::unique_ptr<Connection> socket, std::size_t opening_bytes,
                                       std::size_t ring_bytes);
/// For the other side, once it has read the opening. Throws std::system_error if the memory cannot be had.
std::unique_ptr<Connection> accept_rings(std::unique_ptr<Connection> socket, const Descriptor& memory);

}  // namespace shoal::comm
