#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/kernels/kernels.hpp"
#include "comm/os/clock.hpp"
#include "comm/transport/tls/key.hpp"
#include "shoal/comm/options.hpp"

namespace shoal::comm {

inline constexpr std::size_t kMostLinks = 16;
inline constexpr std::size_t kMostFlows = 16;
inline constexpr int kDefaultFlows = 4;

/// Options with the environment applied, the defaults filled in and every value checked.
struct Settings {
  /// Throws std::invalid_argument. A subgroup passes its parent's, whose key and encryption it has unless it says
  /// otherwise.
  Settings(int rank, int size, const Options& options, const Settings* parent = nullptr);

  int rank;
  int size;
  Transport transport = Transport::Auto;
  std::vector<std::string> interfaces;
  std::optional<int> flows;  ///< Options::streams.
  std::optional<Key> key;    ///< A key file's.
  bool encrypts;
  std::optional<int> spare_cores;  ///< If they are known from a larger group, whose other ranks also take some.
  std::string group_name;
  std::string store_host;
  Milliseconds peer_timeout = std::chrono::seconds(30);
  std::string host;
  const Kernels* kernels;
  std::size_t chunk_bytes;
  std::vector<int> names;
  std::function<bool()> interrupted;
  std::function<void(const std::string&)> warn;
};

/// The key in the file that `option` or else SHOAL_KEY_FILE names, if either does. A process reads each file once.
/// Throws as read_key.
std::optional<Key> key_from(const std::optional<std::string>& option);

/// A warning for a variable that begins with SHOAL_ and is none of Shoal's. Empty for any other.
std::string warning_about_variable(std::string_view name);

/// Throws std::invalid_argument unless `timeout` is positive.
Milliseconds checked_timeout(Milliseconds timeout);

}  // namespace shoal::comm
