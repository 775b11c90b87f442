#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "comm/net/host_probe.hpp"
#include "comm/net/roster.hpp"
#include "comm/settings.hpp"

namespace shoal::comm {

/// The *flows* to one peer: the parallel connections over which this rank spreads its frames.
///
/// Flow 0 is the pair's main connection. This rank dials the others, and only writes to them: flow k lies on link
/// k mod links. Each link gets one as soon as there is much to send, and further ones while all are full.
/// Several cost more processor time than one, so a single link goes back to flow 0 once the network keeps up.
///
/// A rank with helpers also spreads each long message, over as many flows as keep them busy. A helper takes a moment
/// to wake, so if either rank has any, a message that waits for no other begins on flow 0.
class Flows {
 public:
  /// What the peer writes once it has taken a flow. No frame is entrusted to one before that.
  static constexpr char kAccepted = '+';

  Flows(const Roster& roster, const Settings& settings, int peer);

  void set_main(std::shared_ptr<Connection> connection) { flows_.front().connection = std::move(connection); }
  bool has_main() const { return flows_.front().connection != nullptr; }
  bool main_is_unused() const { return flows_.front().taken == 0; }
  const Connection& operator[](std::uint32_t flow) const { return *flows_[flow].connection; }
  int further_connections() const;

  /// Traffic with many peers at once has many connections already, and further ones only slow each other down.
  void share_links_with(std::size_t peers) { peers_ = std::max(static_cast<std::uint32_t>(peers), 1U); }

  /// Where a frame stands in its message.
  struct Position {
    std::uint64_t message_bytes;
    std::uint64_t offset;
    bool others_wait;  ///< Further messages, behind this one.

    bool is_last_for_now(std::size_t frame_bytes) const {
      return offset + frame_bytes == message_bytes && !others_wait;
    }
  };
  /// The longest that the frame should be.
  std::size_t frame_bytes(std::uint32_t current, const Position& position) const;
  /// Counts the frame, and gives the flow for the next, or nothing if it takes choose() to tell.
  std::optional<std::uint32_t> count_frame(std::uint32_t current, const Position& position, std::size_t frame_bytes);
  std::uint32_t choose(std::uint32_t current, const Position& position, std::size_t unwritten);

  std::optional<std::size_t> write(std::uint32_t flow, std::span<const iovec> pieces, bool lends);
  /// Moves on the bytes that are held, and the flows that are opening. Returns false if a flow in use has ended.
  bool flush();
  bool needs_flush() const;
  bool has_borrowed() const;

  /// How many bytes each flow has taken.
  using Mark = std::vector<std::uint64_t>;
  Mark mark() const;
  bool holds_bytes() const;
  bool holds_bytes_before(const Mark& mark) const;

  /// For every so often. Gives a link, other than the first, on which nothing has been acknowledged for `limit`.
  std::optional<int> find_silent_link(Milliseconds limit);

  /// `writing` is the flow for which bytes wait, if any.
  void append_to(std::vector<pollfd>& descriptors, std::optional<std::uint32_t> writing) const;

 private:
  struct Flow {
    std::shared_ptr<Connection> connection;
    bool open = false;
    std::string greeting;
    int failures = 0;
    std::uint64_t taken = 0;
    Instant since;  // When it was dialled, and once it is open, when it was last known to be well.
    HostProbe probe;
    std::uint64_t probed = 0;  // What it had taken when its link was last asked to answer.
  };

  bool is_for_helpers(const Position& position) const;
  bool spreads(const Position& position) const;
  /// Whether the frame is there only to name the flow on which the message goes on.
  bool leads_away(std::uint32_t current, const Position& position) const;
  void add_flows(bool all_full, bool for_helpers);
  void dial(std::uint32_t index);
  void continue_opening(std::uint32_t index);
  void note_failure(std::uint32_t index);

  const Roster& roster_;
  const Settings& settings_;
  int peer_;
  std::uint32_t links_;
  std::uint32_t on_each_link_;
  std::uint32_t helpers_;
  bool either_has_helpers_;
  std::uint32_t peers_ = 1;
  std::size_t stripe_bytes_;
  std::vector<Flow> flows_;
  std::size_t bytes_in_turn_ = 0;
  int turns_to_spread_ = 0;  // Counts down from when the network last held bytes back.
};

}  // namespace shoal::comm
