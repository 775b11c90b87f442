#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "comm/net/hello.hpp"
#include "comm/os/socket.hpp"
#include "shoal/comm/error.hpp"

/// What ranks say at start-up and on the control channel. Ranks here are those of the group that was made from the
/// store. A *context* is the number that tells that group and its subgroups apart. Calls count from 1.
namespace shoal::comm {

/// The context of the group that was made from the store.
inline constexpr std::uint64_t kFirstContext = 1;

/// An Error, as it travels.
struct Fault {
  ErrorKind kind = ErrorKind::System;
  std::string message;
  std::vector<std::int32_t> culprits;
  auto fields() { return std::tie(kind, message, culprits); }

  Error to_error() const { return {kind, message, culprits}; }
};

/// What keeps strangers out of a group.
enum class Authentication : std::uint8_t {
  None,     ///< Only that they cannot read the store.
  OwnKeys,  ///< TLS, between ranks whose fingerprints are in the store.
  KeyFile,  ///< TLS, between ranks that have the key.
};

/// What rank 0 puts in the store.
struct Invitation {
  std::uint64_t magic = Hello::kMagic;
  Secret secret{};        ///< Signs a request to join. With TLS it is no secret, but the next field again.
  std::uint64_t job = 0;  ///< Random, and public: it names the local sockets.
  Address root;           ///< Where rank 0 listens until the group has formed.
  Authentication authentication =
      Authentication::None;      ///< It only explains a refusal: each rank goes by its own settings.
  std::string obstacle;          ///< Why rank 0 can admit no other host.
  std::string libfabric;         ///< Its address there, if it has one, for the others to try.
  std::optional<Fault> failure;  ///< Why rank 0 gave up.
  auto fields() { return std::tie(magic, secret, job, root, authentication, obstacle, libfabric, failure); }
};

/// What a rank can do through libfabric.
struct LibfabricCard {
  std::string provider;  ///< Empty if it has no endpoint.
  std::string address;
  std::string obstacle;  ///< Why the endpoint is of no use.
  auto fields() { return std::tie(provider, address, obstacle); }
};

struct CoresCard {
  std::int32_t count = 1;
  std::int32_t quota = 0;   ///< Its control group's, in cores. 0 if there is none.
  std::uint64_t which = 0;  ///< A digest of their numbers.
  auto fields() { return std::tie(count, quota, which); }
};

/// What the others need to know of a rank, as on MPI's business card.
struct Card {
  Address address;
  std::int32_t leader = 0;  ///< Ranks with the same leader have mapped that rank's memory, and so share a host.
  std::string machine;
  std::vector<Address> more_addresses;  ///< On its further links.
  LibfabricCard libfabric;
  CoresCard cores;
  auto fields() { return std::tie(address, leader, machine, more_addresses, libfabric, cores); }
};

struct PastCall {
  std::uint64_t number = 0;
  std::uint64_t signature = 0;
  std::string text;
  auto fields() { return std::tie(number, signature, text); }
};

/// Where one rank stands in one group.
struct Status {
  std::uint64_t entered = 0;
  std::uint64_t finished = 0;
  std::uint64_t waited_ms = 0;          ///< In the call that it has entered and not finished.
  std::vector<PastCall> recent;         ///< Oldest first.
  std::vector<std::int32_t> witnessed;  ///< Members that it saw enter that call.
  std::int32_t blocked_on = -1;         ///< The rank that one of its threads is waiting for, in any group.
  auto fields() { return std::tie(entered, finished, waited_ms, recent, witnessed, blocked_on); }
};

struct Heartbeat {};

struct Join {
  Card card;
  std::int32_t size = 0;
  std::uint64_t chunk_bytes = 0;
  std::string group;          ///< The name of the group that the rank means.
  std::uint64_t members = 0;  ///< A digest of the names that it lists.
  auto fields() { return std::tie(card, size, chunk_bytes, group, members); }
};

struct Table {
  std::vector<Card> cards;
  Secret secret{};  ///< These two are zeros unless the table travels through TLS or a Unix socket.
  Key key{};
  std::optional<Fault> flaw;  ///< As in Roster.
  auto fields() { return std::tie(cards, secret, key, flaw); }
};

/// Ranks that are gone from all contexts.
struct Departure {
  enum class How : std::uint8_t { Left, Died, Unreachable };
  How how = How::Left;
  std::vector<std::int32_t> ranks;
  std::optional<Fault> cause;  ///< A failure that the rank met just before it left.
  auto fields() { return std::tie(how, ranks, cause); }
};

/// The sender has destroyed its end of one group.
struct Closed {
  std::uint64_t context = 0;
  std::uint64_t finished = 0;
  std::optional<Fault> cause;
  auto fields() { return std::tie(context, finished, cause); }
};

/// A group has failed. Calls before `call` may still be able to finish.
struct Verdict {
  std::uint64_t context = 0;
  std::uint64_t call = 0;
  Fault fault;
  auto fields() { return std::tie(context, call, fault); }
};

/// Asks every rank for its Status.
struct Inquiry {
  std::uint64_t context = 0;
  auto fields() { return std::tie(context); }
};

struct Answer {
  std::uint64_t context = 0;
  Status status;
  auto fields() { return std::tie(context, status); }
};

struct GroupProgress {
  std::uint64_t context = 0;
  std::uint64_t issued = 0;
  auto fields() { return std::tie(context, issued); }
};

/// The loss of a rank has raised an error in the sender's program, which may therefore never make its next calls.
struct Halted {
  static constexpr std::uint64_t kSpared = UINT64_MAX;  ///< In place of a count, for a group made after the error.

  Fault cause;
  std::uint8_t relayed = 0;  ///< The error itself came from another rank's halt.
  std::vector<GroupProgress> groups;
  auto fields() { return std::tie(cause, relayed, groups); }
};

/// The sender has made a call in this group since it halted.
struct Resumed {
  std::uint64_t context = 0;
  auto fields() { return std::tie(context); }
};

/// Whom the sender takes for the members of the subgroup with some name. Ranks here are names, as in Options::names.
struct Claim {
  std::uint64_t subgroup = 0;  ///< A digest of the name and of the parent's context.
  std::uint64_t context = 0;
  std::int32_t claimant = 0;
  std::vector<std::int32_t> members;
  auto fields() { return std::tie(subgroup, context, claimant, members); }
};

using Body = std::variant<Heartbeat, Join, Table, Departure, Closed, Verdict, Inquiry, Answer, Halted, Resumed, Claim>;

struct Message {
  static constexpr std::int32_t kEveryone = -1;
  static constexpr std::int32_t kNeighbour = -2;

  Body body;
  std::int32_t origin = 0;
  std::int32_t destination = kNeighbour;
  std::uint64_t serial = 0;  ///< Counts the origin's messages to everyone, so that repeats are dropped.
  auto fields() { return std::tie(body, origin, destination, serial); }
};

constexpr bool is_valid(ErrorKind kind) { return kind <= ErrorKind::System; }
constexpr bool is_valid(Authentication authentication) { return authentication <= Authentication::KeyFile; }
constexpr bool is_valid(Departure::How how) { return how <= Departure::How::Unreachable; }

inline constexpr std::size_t kMaxMessageBytes = std::size_t{16} << 20;

/// Gives a message with its length in front.
std::string encode(const Message& message);
std::optional<Invitation> decode_invitation(std::string_view bytes);

/// Moves the messages that are complete from `bytes` to `messages`. It checks every length, enumerator and rank, and
/// returns false at anything malformed.
bool take_messages(std::string& bytes, int group_size, std::vector<Message>& messages);

}  // namespace shoal::comm
