#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "comm/os/process.hpp"

/// A *line* is a connection between a keeper and a process of its job: an abstract Unix socket that carries whole
/// messages. Both ends refuse a process of another user.
namespace shoal::survival {

using comm::Descriptor;

/// Each has its fields beside it. Times are nanoseconds of the monotonic clock, which a host's processes share.
enum class Say : std::uint8_t {
  // From a rank or a spare.
  Hello,    ///< seat or -1, whether it can fork, the ticket of the fork that made it.
  Arrive,   ///< A Reason, its store's port, its step, how many tries a step has, its patience in milliseconds.
  Suspect,  ///< Its own code raised. It gets Alarm if that may be the work of a fault, and otherwise Stop.
  Sit,      ///< Its new rank.
  Step,     ///< The last whole step.
  Leave,    ///< What went wrong, if anything. Its end is then no death.
  // To a rank or a spare.
  Welcome,  ///< The keeper's identity, what the last loss was, and when.
  Alarm,    ///< Give the groups up, and arrive.
  Roll,     ///< The number of the roll, what was lost, when, and then each seat with its port.
  Stop,     ///< Why.
  Done,
  Fork,  ///< A ticket. The files are the new process's output and errors.
  // About memory, on a line of their own. Each is answered by Done.
  Hold,     ///< A name, a generation and files.
  Release,  ///< An inode.
  List,     ///< A name. Hold comes back for what there is.
  Drop,     ///< A name, and the one generation to keep.
};

enum class Reason : std::uint8_t { Start, Fault, Finished };

inline constexpr std::size_t kFilesInMessage = 128;
inline constexpr int kNoSeat = -1;

struct Message {
  Say kind = Say::Done;
  std::vector<std::string> fields;
  std::vector<Descriptor> files;

  const std::string& text(std::size_t field) const { return fields.at(field); }
  std::int64_t number(std::size_t field) const { return std::stoll(fields.at(field)); }
};

template <typename... Fields>
Message say(Say kind, const Fields&... fields) {
  [[maybe_unused]] const auto as_text = [](const auto& field) {
    if constexpr (std::is_convertible_v<decltype(field), std::string>) {
      return std::string(field);
    } else {
      return std::to_string(static_cast<std::int64_t>(field));
    }
  };
  return {kind, {as_text(fields)...}};
}

/// Empty if another process has the name.
Descriptor listen_on(const std::string& name);
/// Empty if no process of this user listens there.
Descriptor dial(const std::string& name);
/// Empty if no process of this user is waiting.
Descriptor answer(const Descriptor& listener);
pid_t process_at(const Descriptor& line);

/// False if the other end is gone.
bool send(const Descriptor& line, const Message& message, std::span<const int> files = {});
/// Blocks. Nothing if the other end is gone.
std::optional<Message> receive(const Descriptor& line);

std::int64_t monotonic_now();
/// Unlike its id, this is never given to another process. Empty if the process has ended.
std::string lifelong_name(pid_t process);
pid_t parent_of(pid_t process);
/// Where `shoal run` listens.
std::string launcher_address(pid_t supervisor);

}  // namespace shoal::survival
