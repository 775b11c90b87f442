#pragma once

#include <sys/types.h>

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "comm/os/process.hpp"

/// What a keeper and the processes of its job say to each other, over an abstract Unix socket that keeps messages
/// apart. Both ends refuse a process of another user.
///
/// A *member* is known by its rank at the job's start, however the ranks are numbered later. A spare becomes the member
/// that it replaces.
namespace shoal::survival {

using comm::Descriptor;

inline constexpr int kNoMember = -1;
/// The members that go on, each with the port of its candidate for the next store.
using Membership = std::map<int, int>;

/// The fault that a job is recovering from.
struct Loss {
  std::string what;
  /// By monotonic_now().
  std::int64_t since = std::numeric_limits<std::int64_t>::max();
  auto fields() { return std::tie(what, since); }

  void add(const Loss& more);
};

namespace protocol {

// From a rank or a spare.

struct Hello {
  int member = kNoMember;
  bool can_fork = false;
  std::int64_t fork_id = 0;  ///< Of the Fork that made it.
  auto fields() { return std::tie(member, can_fork, fork_id); }
};

enum class Reason : std::uint8_t { Start, Fault, Finished };
constexpr bool is_valid(Reason reason) { return reason <= Reason::Finished; }

/// It waits for Proceed, or with Reason::Finished for Done.
struct Arrive {
  Reason reason = Reason::Start;
  int port = 0;
  std::int64_t step = 0;
  int tries = 1;
  std::int64_t timeout_ms = 0;  ///< For the others to arrive.
  auto fields() { return std::tie(reason, port, step, tries, timeout_ms); }
};

/// Its own code raised. It gets Alarm if that may be the work of a fault, and otherwise Stop.
struct Suspect {};

struct NewRank {
  int rank = 0;
  auto fields() { return std::tie(rank); }
};

struct StepDone {
  std::int64_t step = 0;
  auto fields() { return std::tie(step); }
};

/// Its end is then no death.
struct Leave {
  std::string why;  ///< Empty if nothing went wrong.
  auto fields() { return std::tie(why); }
};

// To a rank or a spare.

struct Welcome {
  std::string identity;
  Loss loss;
  auto fields() { return std::tie(identity, loss); }
};

/// Give the groups up, and arrive.
struct Alarm {};

struct Proceed {
  Membership members;
  Loss loss;
  auto fields() { return std::tie(members, loss); }
};

struct Stop {
  std::string why;
  auto fields() { return std::tie(why); }
};

struct Done {};

/// The files are the new process's output and errors.
struct Fork {
  std::int64_t fork_id = 0;
  auto fields() { return std::tie(fork_id); }
};

/// About the memory files under a name, on a connection of its own. It is answered by Done.
struct FileRequest {
  enum class Kind : std::uint8_t {
    Hold,      ///< Those that come with it, as the generation `number`.
    Release,   ///< The one whose inode is `number`.
    List,      ///< Each comes back in a Hold.
    KeepOnly,  ///< The generation `number`.
  };
  Kind kind = Kind::Hold;
  std::string name;
  std::int64_t number = 0;
  auto fields() { return std::tie(kind, name, number); }
};
constexpr bool is_valid(FileRequest::Kind kind) { return kind <= FileRequest::Kind::KeepOnly; }

using Message = std::variant<Hello, Arrive, Suspect, NewRank, StepDone, Leave, Welcome, Alarm, Proceed, Stop, Done,
                             Fork, FileRequest>;

/// Empty if another process has the name.
Descriptor listen_on(const std::string& name);
/// Empty if no process of this user listens there.
Descriptor dial(const std::string& name);
/// Empty if no process of this user is waiting.
Descriptor accept_on(const Descriptor& listener);

/// Both block, and give false or nothing if the other end is gone. A message has at most comm::kMostAttachments files.
bool send(const Descriptor& socket, const Message& message, std::span<const int> files = {});
std::optional<Message> receive(const Descriptor& socket, std::vector<Descriptor>* files = nullptr);

}  // namespace protocol

/// In nanoseconds, on a clock that a host's processes share.
std::int64_t monotonic_now();
/// Unlike its id, this is never given to another process. Empty if the process has ended.
std::string unique_name_of(pid_t process);
/// Where `shoal run` listens.
std::string launcher_address(pid_t supervisor);

}  // namespace shoal::survival
