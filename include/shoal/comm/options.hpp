#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shoal::comm {

enum class Transport : std::uint8_t {
  Auto,       ///< Shared memory inside a host. TCP between hosts.
  Tcp,        ///< TCP everywhere.
  Libfabric,  ///< Shared memory inside a host. libfabric between hosts, with the provider that FI_PROVIDER chooses.
};

/// Settings that a group has for itself, also when it is split from another.
struct GroupOptions {
  /// Connect in the constructor instead of in the first collective.
  bool eager = false;
  /// How long start-up, and each call, may wait for other ranks. A call warns once, after half of it or a minute.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  /// For a subgroup, an optional name that is new among its parent's. Ranks that give one name to different lists of
  /// members then get a Mismatch within a second, instead of waiting for each other until the timeout.
  /// Ranks that meet in a store must give the same one, or all their calls fail with a Mismatch.
  std::string name;
  /// Accepts what Gloo does, and so reports less. All ranks must give the same value.
  ///
  /// - Calls that only move data need agree only in bytes, not in type, and a receive may be longer than its message.
  /// - The loss of a rank fails the messages to and from it, but neither the group nor its other messages.
  /// - A rank that got an error for a lost rank may take as long as any other to make its next call.
  bool permissive = false;
};

/// Settings of a group made from a store. Groups split from it inherit all but `group`. An empty optional is taken
/// from the environment variable named beside it.
struct Options {
  GroupOptions group;
  /// SHOAL_TRANSPORT: "auto" (the default), "tcp" or "libfabric".
  std::optional<Transport> transport;
  /// SHOAL_SOCKET_IFNAME: the network interface to listen on, or several with commas between them, over which large
  /// transfers are spread. By default, the one that routes to `store_host`.
  std::optional<std::string> interface;
  /// The name or address of the store's machine. If it is empty and no interface is set, ranks listen on loopback.
  std::string store_host;
  /// SHOAL_PEER_TIMEOUT, in seconds: a host that is unreachable for this long is reported lost. By default 30 s.
  std::optional<std::chrono::milliseconds> peer_timeout;
  /// SHOAL_HOST: ranks share memory only if they also agree on this, so one machine can stand in for several.
  std::optional<std::string> host;
  /// SHOAL_ISA: "baseline", "avx2" or "avx512". By default, the best that the processor has.
  std::optional<std::string> instruction_set;
  /// The step in which large calls move through shared memory: a multiple of 64, the same on all ranks.
  std::size_t chunk_bytes = std::size_t{256} << 10;
  /// The number that reports use for each rank, such as its rank in the whole job. By default, its rank here.
  /// All ranks must give the same list, or they do not meet.
  std::vector<int> names;
  /// Polled about every 50 ms on a caller's thread while it is blocked. Returning true aborts the group.
  std::function<bool()> interrupted;
  /// Receives warnings, on any thread. By default they go to standard error.
  std::function<void(const std::string&)> warn;
  /// SHOAL_KEY_FILE: a file with a key that every rank must have in order to join. Without one, ranks make keys of
  /// their own, and admit whoever can write the store. An empty name, which the variable may not have, means no file.
  std::optional<std::string> key_file;
  /// SHOAL_SOCKET_STREAMS: the most TCP flows on each interface over which a rank spreads what it sends to one
  /// peer, from 1 to 16. Each opens only once the others are full.
  std::optional<int> streams;
  /// SHOAL_ENCRYPT: whether ranks that do not share memory talk through TLS 1.3, as they do by default. All ranks must
  /// agree on it. With a key file, false is an error.
  std::optional<bool> encrypt;
};

struct CallOptions {
  /// Shown in reports. It is part of the call's signature, so all ranks must pass the same one.
  std::string_view label;
  /// By default, the group's.
  std::optional<std::chrono::milliseconds> timeout;
};

}  // namespace shoal::comm
