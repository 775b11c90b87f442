#pragma once

#include <sys/types.h>

#include <compare>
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

/// How far a function has come.
struct Progress {
  /// How many runs it has protected.
  std::int64_t runs = 0;
  /// Of the last of them.
  std::int64_t step = 0;
  auto fields() { return std::tie(runs, step); }

  auto operator<=>(const Progress&) const = default;
};

/// Where a process comes from, under a launcher that restarts all ranks.
struct Origin {
  /// The same after a restart.
  std::string job;
  /// The process that the launcher started, which may be a script that runs several jobs.
  std::string wrapper;
  int local_rank = 0;
  int attempt = 0;
  auto fields() { return std::tie(job, wrapper, local_rank, attempt); }
};

namespace protocol {

// From a rank or a spare.

struct Hello {
  int member = kNoMember;
  bool can_fork = false;
  std::int64_t fork_id = 0;  ///< Of the Fork that made it.
  std::optional<Origin> origin;
  auto fields() { return std::tie(member, can_fork, fork_id, origin); }
};

/// Follows the Hello to a keeper that replaces another.
struct Resume {
  int rank = 0;
  /// The host's members.
  std::vector<int> neighbours;
  /// Whether they are inside a function that survives.
  bool is_guarded = false;
  auto fields() { return std::tie(rank, neighbours, is_guarded); }
};

enum class Reason : std::uint8_t { Start, Fault, Finished };
constexpr bool is_valid(Reason reason) { return reason <= Reason::Finished; }

/// It waits for Proceed, or with Reason::Finished for Done.
struct Arrive {
  Reason reason = Reason::Start;
  int port = 0;
  Progress progress;
  int tries = 1;
  std::int64_t timeout_ms = 0;  ///< For the others to arrive.
  auto fields() { return std::tie(reason, port, progress, tries, timeout_ms); }
};

/// Its own code raised. It gets Alarm if that may be the work of a fault, and otherwise Stop.
struct Suspect {};

struct NewRank {
  int rank = 0;
  auto fields() { return std::tie(rank); }
};

struct Advanced {
  Progress progress;
  auto fields() { return std::tie(progress); }
};

/// Where nothing arrives, because the launcher restarts the ranks: it has work under way, or has come to its end.
struct AtWork {
  bool is_so = true;
  auto fields() { return std::tie(is_so); }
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
  pid_t process = 0;
  /// No process has come from that origin's local rank before.
  bool is_first = false;
  auto fields() { return std::tie(identity, loss, process, is_first); }
};

/// Give the groups up, and arrive.
struct Alarm {};

struct Proceed {
  Membership members;
  Loss loss;
  Progress progress;
  auto fields() { return std::tie(members, loss, progress); }
};

struct Stop {
  std::string why;
  auto fields() { return std::tie(why); }
};

struct Done {};

/// These ranks answer, but have kept the others waiting at the function's end for the job's timeout.
struct Busy {
  std::vector<int> ranks;
  auto fields() { return std::tie(ranks); }
};

/// The files are the new process's output and errors.
struct Fork {
  std::int64_t fork_id = 0;
  auto fields() { return std::tie(fork_id); }
};

// Both ways.

struct Ping {};
struct Pong {};

/// About the memory files under a name, on a connection of its own. It is answered by Done.
struct FileRequest {
  enum class Kind : std::uint8_t {
    Hold,      ///< Those that come with it, as the generation `number`.
    Release,   ///< The one whose inode is `number`.
    List,      ///< Each comes back in a Hold. With no name, those under all names do.
    KeepOnly,  ///< The generation `number`.
  };
  Kind kind = Kind::Hold;
  std::string name;
  std::int64_t number = 0;
  auto fields() { return std::tie(kind, name, number); }
};
constexpr bool is_valid(FileRequest::Kind kind) { return kind <= FileRequest::Kind::KeepOnly; }

using Message = std::variant<Hello, Resume, Arrive, Suspect, NewRank, Advanced, AtWork, Leave, Welcome, Alarm, Proceed,
                             Stop, Done, Busy, Fork, Ping, Pong, FileRequest>;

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
