#pragma once

#include <functional>
#include <string>
#include <vector>

#include "comm/kernels/kernels.hpp"
#include "comm/os/clock.hpp"
#include "shoal/comm/options.hpp"

namespace shoal::comm {

/// Options with the environment applied, the defaults filled in and every value checked.
struct Settings {
  /// Throws std::invalid_argument.
  Settings(int rank, int size, const Options& options);

  int rank;
  int size;
  Transport transport = Transport::Auto;
  std::string interface;
  std::string store_host;
  Milliseconds peer_timeout = std::chrono::seconds(30);
  std::string host;
  const Kernels* kernels;
  std::size_t chunk_bytes;
  std::vector<int> names;
  std::function<bool()> interrupted;
  std::function<void(const std::string&)> warn;
};

/// Throws std::invalid_argument unless `timeout` is positive.
Milliseconds checked_timeout(Milliseconds timeout);

}  // namespace shoal::comm
