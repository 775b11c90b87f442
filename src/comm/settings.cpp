#include "comm/settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>
#include <set>
#include <stdexcept>
#include <utility>

#include "comm/os/process.hpp"
#include "comm/os/unlocked.hpp"

namespace shoal::comm {
namespace {

// Those of all layers, as in docs/configuration.md.
constexpr auto kVariables = std::to_array<std::string_view>({
    "SHOAL_AVOID_RECORD_STREAMS",
    "SHOAL_ENCRYPT",
    "SHOAL_HOST",
    "SHOAL_ISA",
    "SHOAL_KEY_FILE",
    "SHOAL_PEER_TIMEOUT",
    "SHOAL_PROTECT",
    "SHOAL_REPLACE",
    "SHOAL_SHARED_WEIGHTS",
    "SHOAL_SOCKET_IFNAME",
    "SHOAL_SOCKET_STREAMS",
    "SHOAL_TRANSPORT",
});

/// Levenshtein's.
std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t at = 1; at < row.size(); ++at) {
      const std::size_t replaced = diagonal + (letter == to[at - 1] ? 0 : 1);
      diagonal = std::exchange(row[at], std::min({replaced, row[at] + 1, row[at - 1] + 1}));
    }
  }
  return row.back();
}

/// Each only once in a process.
void warn_of_unknown_variables(const std::function<void(const std::string&)>& warn) {
  static auto& given = *new std::set<std::string>;
  std::vector<std::string> warnings;
  for (char** entry = environ; entry && *entry; ++entry) {
    const std::string_view assignment = *entry;
    const std::string warning = warning_about_variable(assignment.substr(0, assignment.find('=')));
    if (warning.empty()) continue;
    const std::lock_guard lock(process_mutex());
    if (given.insert(warning).second) warnings.push_back(warning);
  }
  std::ranges::for_each(warnings, warn);
}

/// A job keeps the key that it began with, also in a recovery after the file has been replaced or removed.
Key read_key_once(const std::string& path) {
  static auto& keys = *new std::map<std::string, Key>;
  std::unique_lock lock(process_mutex());
  if (const auto known = keys.find(path); known != keys.end()) return known->second;
  const Key key = unlocked(lock, [&] { return read_key(path); });
  return keys.try_emplace(path, key).first->second;
}

Transport transport_from_environment() {
  const std::string value = environment_value("SHOAL_TRANSPORT");
  if (value == "tcp") return Transport::Tcp;
  if (value == "libfabric") return Transport::Libfabric;
  if (value.empty() || value == "auto") return Transport::Auto;
  throw std::invalid_argument("SHOAL_TRANSPORT is '" + value + "'; it must be 'auto', 'tcp' or 'libfabric'");
}

std::vector<std::string> interfaces_in(const std::string& list) {
  std::vector<std::string> names;
  for (std::size_t begin = 0; !list.empty() && begin <= list.size();) {
    const std::size_t end = std::min(list.find(',', begin), list.size());
    std::string& name = names.emplace_back(list, begin, end - begin);
    name.erase(name.find_last_not_of(' ') + 1).erase(0, name.find_first_not_of(' '));
    if (name.empty() || names.size() > kMostLinks) {
      throw std::invalid_argument("the interfaces (SHOAL_SOCKET_IFNAME) are '" + list + "'; give up to " +
                                  std::to_string(kMostLinks) + " names, with commas between them");
    }
    begin = end + 1;
  }
  return names;
}

std::optional<int> checked_flows(std::optional<int> option) {
  const std::string value = option ? std::to_string(*option) : environment_value("SHOAL_SOCKET_STREAMS");
  if (value.empty()) return std::nullopt;
  char* end = nullptr;
  const long flows = std::strtol(value.c_str(), &end, 10);
  if (*end == '\0' && flows >= 1 && flows <= long{kMostFlows}) return static_cast<int>(flows);
  throw std::invalid_argument("the number of flows (SHOAL_SOCKET_STREAMS) is '" + value + "'; it must be from 1 to " +
                              std::to_string(kMostFlows));
}

bool encrypts_by(const Options& options, const Settings* parent) {
  if (options.encrypt) return *options.encrypt;
  if (parent) return parent->encrypts || !options.key_file.value_or("").empty();
  const std::string value = environment_value("SHOAL_ENCRYPT");
  if (value.empty() || value == "0" || value == "1") return value != "0";
  throw std::invalid_argument("SHOAL_ENCRYPT is '" + value + "'; it must be 0 or 1");
}

Milliseconds peer_timeout_from_environment(Milliseconds fallback) {
  const std::string value = environment_value("SHOAL_PEER_TIMEOUT");
  if (value.empty()) return fallback;
  char* end = nullptr;
  const double seconds = std::strtod(value.c_str(), &end);
  if (*end != '\0' || !(seconds > 0 && seconds < 1e9)) {
    throw std::invalid_argument("SHOAL_PEER_TIMEOUT is '" + value + "'; it must be a positive number of seconds");
  }
  return std::chrono::ceil<Milliseconds>(std::chrono::duration<double>(seconds));
}

const Kernels* kernels_named(const std::string& name) {
  const std::vector<const Kernels*> supported = supported_kernels();
  if (name.empty()) return supported.back();
  std::string names;
  for (const Kernels* kernels : supported) {
    if (kernels->name == name) return kernels;
    names += std::string(" ") + kernels->name;
  }
  throw std::invalid_argument("the instruction set (SHOAL_ISA) is '" + name + "', but this processor has:" + names);
}

}  // namespace

Settings::Settings(int rank, int size, const Options& options, const Settings* parent)
    : rank(rank),
      size(size),
      transport(options.transport ? *options.transport : transport_from_environment()),
      interfaces(interfaces_in(options.interface.value_or(environment_value("SHOAL_SOCKET_IFNAME")))),
      flows(checked_flows(options.streams)),
      key(parent && !options.key_file ? parent->key : key_from(options.key_file)),
      encrypts(encrypts_by(options, parent)),
      group_name(options.group.name),
      store_host(options.store_host),
      host(options.host.value_or(environment_value("SHOAL_HOST"))),
      kernels(kernels_named(options.instruction_set.value_or(environment_value("SHOAL_ISA")))),
      chunk_bytes(options.chunk_bytes),
      names(options.names),
      interrupted(options.interrupted),
      warn(options.warn) {
  if (key && !encrypts) {
    throw std::invalid_argument(
        "SHOAL_ENCRYPT=0 asks for traffic in the clear, and SHOAL_KEY_FILE for a key that only encryption checks; "
        "unset one of them");
  }
  if (transport == Transport::Libfabric && (interfaces.size() > 1 || flows > 1)) {
    throw std::invalid_argument(
        "libfabric gives each rank one link and one flow, so name one interface in SHOAL_SOCKET_IFNAME and leave "
        "SHOAL_SOCKET_STREAMS unset, or use SHOAL_TRANSPORT=tcp");
  }
  if (rank < 0 || rank >= size) {
    throw std::invalid_argument("rank " + std::to_string(rank) + " is not in a group of " + std::to_string(size));
  }
  if (chunk_bytes == 0 || chunk_bytes % 64 != 0 || chunk_bytes > (std::size_t{1} << 30)) {
    throw std::invalid_argument("chunk_bytes must be a multiple of 64, from 64 to 1 GiB");
  }
  peer_timeout =
      checked_timeout(options.peer_timeout ? *options.peer_timeout : peer_timeout_from_environment(peer_timeout));
  if (names.empty()) {
    names.resize(size);
    std::iota(names.begin(), names.end(), 0);
  }
  if (std::ssize(names) != size) throw std::invalid_argument("names must have one entry for each rank");
  if (!interrupted) interrupted = [] { return false; };
  if (!warn) warn = [](const std::string& text) { std::fprintf(stderr, "shoal: warning: %s\n", text.c_str()); };
  warn_of_unknown_variables(warn);
}

std::optional<Key> key_from(const std::optional<std::string>& option) {
  if (option) return option->empty() ? std::nullopt : std::optional(read_key_once(*option));
  const char* path = std::getenv("SHOAL_KEY_FILE");  // NOLINT(concurrency-mt-unsafe)
  if (!path) return std::nullopt;
  if (*path != '\0') return read_key_once(path);
  throw std::invalid_argument("SHOAL_KEY_FILE is set but empty; give it the path of the job's key, or unset it");
}

std::string warning_about_variable(std::string_view name) {
  if (!name.starts_with("SHOAL_") || std::ranges::count(kVariables, name) > 0) return {};
  // A name that was cut short is far from the whole one, by edits.
  const std::string_view nearest = std::ranges::min(kVariables, {}, [&](std::string_view known) {
    return std::pair(known.find(name.substr(name.find('_') + 1)) == std::string_view::npos, edit_distance(name, known));
  });
  return std::string(name) + " is not one of Shoal's variables, and has no effect. The nearest is " +
         std::string(nearest) + ".";
}

Milliseconds checked_timeout(Milliseconds timeout) {
  if (timeout.count() <= 0) throw std::invalid_argument("a timeout must be positive");
  return bounded(timeout);
}

}  // namespace shoal::comm
