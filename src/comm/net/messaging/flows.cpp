#include "comm/net/messaging/flows.hpp"

#include <algorithm>
#include <limits>
#include <system_error>

#include "comm/net/cores.hpp"
#include "comm/net/messaging/frames.hpp"
#include "comm/net/wording.hpp"

namespace shoal::comm {
namespace {

constexpr int kMostDials = 3;
constexpr Milliseconds kDialLimit{4000};
constexpr int kTurnsToSpread = 32;
constexpr std::size_t kLeadBytes = 64;

std::uint32_t flows_on_each_link(const Roster& roster, const Settings& settings, int peer) {
  if (!roster.uses_tcp_with(peer)) return 1;
  // Nothing caps a flow that stays in one machine.
  return settings.flows.value_or(roster.cards[peer].address.same_ip(roster.cards[roster.rank].address) ? 1
                                                                                                       : kDefaultFlows);
}

}  // namespace

Flows::Flows(const Roster& roster, const Settings& settings, int peer)
    : roster_(roster),
      settings_(settings),
      peer_(peer),
      links_(roster.links_to(peer)),
      on_each_link_(flows_on_each_link(roster, settings, peer)),
      helpers_(links_ * on_each_link_ > 1 ? helpers_of(roster, roster.rank) : 0),
      either_has_helpers_(links_ * on_each_link_ > 1 && (helpers_ > 0 || helpers_of(roster, peer) > 0)),
      // By default 120 KiB, which with its headers fills two of the kernel's packets and begins no third.
      stripe_bytes_(std::min<std::size_t>(settings.chunk_bytes / 32 * 15, FrameHeader::kMaxBytes)),
      flows_(1) {
  flows_.front().open = true;
}

int Flows::further_connections() const { return static_cast<int>(std::ranges::count(flows_, true, &Flow::open)) - 1; }

bool Flows::is_for_helpers(const Position& position) const {
  return helpers_ > 0 && position.message_bytes * std::min(peers_, 4U) >= 2 * stripe_bytes_;
}

bool Flows::spreads(const Position& position) const {
  return is_for_helpers(position) || (flows_.size() > 1 && (links_ > 1 || turns_to_spread_ > 0));
}

bool Flows::leads_away(std::uint32_t current, const Position& position) const {
  return either_has_helpers_ && current == 0 && position.offset == 0 && position.message_bytes >= stripe_bytes_ / 4 &&
         spreads(position);
}

std::size_t Flows::frame_bytes(std::uint32_t current, const Position& position) const {
  if (leads_away(current, position)) return std::min(kLeadBytes, stripe_bytes_ / 8);
  return spreads(position) ? stripe_bytes_ : FrameHeader::kMaxBytes;
}

std::optional<std::uint32_t> Flows::count_frame(std::uint32_t current, const Position& position,
                                                std::size_t frame_bytes) {
  if (links_ * on_each_link_ == 1) return 0;
  bytes_in_turn_ += frame_bytes;
  if (bytes_in_turn_ < stripe_bytes_ / 4 && !leads_away(current, position))
    return either_has_helpers_ && position.is_last_for_now(frame_bytes) ? 0 : current;
  bytes_in_turn_ = 0;
  return std::nullopt;
}

// The flow with the least in its queue gets the next frame, so each gets a share in proportion to its speed.
std::uint32_t Flows::choose(std::uint32_t current, const Position& position, std::size_t unwritten) {
  const auto count = static_cast<std::uint32_t>(flows_.size());
  const bool for_helpers = is_for_helpers(position);
  std::uint32_t best = current;
  std::size_t least = std::numeric_limits<std::size_t>::max();
  bool all_full = true;
  turns_to_spread_ = std::max(turns_to_spread_ - 1, 0);
  for (std::uint32_t step = 1; step <= count; ++step) {
    const std::uint32_t index = (current + step) % count;
    const Flow& flow = flows_[index];
    if (!flow.open) {
      if (!flow.connection && flow.failures < kMostDials) dial(index);
      all_full = all_full && !flow.connection;
      continue;
    }
    const Descriptor& socket = *flow.connection->socket();
    const std::size_t queued = unacknowledged_bytes(socket) + flow.connection->held();
    // A queue alone may be only what is on its way, or what a busy peer has not acknowledged yet.
    if (queued >= 4 * stripe_bytes_ || (queued >= stripe_bytes_ / 2 && unsent_bytes(socket) >= stripe_bytes_ / 2))
      turns_to_spread_ = kTurnsToSpread;
    all_full = all_full && queued >= stripe_bytes_;
    // The caller encrypts for flow 0 itself, so that gets a frame only while the helpers are behind.
    const std::size_t load =
        queued + (index == current ? unwritten : 0) + (index == 0 && for_helpers ? 2 * stripe_bytes_ : 0);
    if (load >= least) continue;
    least = load;
    best = index;
  }
  add_flows(all_full && (links_ > 1 || turns_to_spread_ > 0), for_helpers);
  return spreads(position) && !(either_has_helpers_ && position.is_last_for_now(unwritten)) ? best : 0;
}

void Flows::add_flows(bool all_full, bool for_helpers) {
  const auto count = static_cast<std::uint32_t>(flows_.size());
  const auto for_each_peer = [this](std::uint32_t in_all) { return (in_all + peers_ - 1) / peers_; };
  std::uint32_t wanted = std::max(count / links_, 1U);
  if (all_full && count >= links_ && wanted < (peers_ <= 2 ? on_each_link_ : for_each_peer(on_each_link_))) ++wanted;
  if (for_helpers) wanted = std::max(wanted, std::min(for_each_peer(helpers_) / links_ + 1, on_each_link_));
  flows_.resize(std::size_t{wanted} * links_);
  for (std::uint32_t index = count; index < flows_.size(); ++index) dial(index);
}

void Flows::dial(std::uint32_t index) {
  Flow& flow = flows_[index];
  try {
    flow.connection = roster_.dial_data(peer_, static_cast<int>(index % links_));
  } catch (const std::system_error&) {
    flow.connection = nullptr;  // The flows that are open still carry everything.
  }
  flow.since = Clock::now();
  flow.greeting = roster_.hello(peer_, Purpose::Flow, 0, index);
  if (!flow.connection) note_failure(index);
}

void Flows::continue_opening(std::uint32_t index) {
  Flow& flow = flows_[index];
  const auto sent = flow.greeting.empty() ? 0 : write_some(*flow.connection, flow.greeting);
  flow.greeting.erase(0, sent.value_or(0));
  char reply = 0;
  const auto received = sent && flow.connection->flush() ? read_some(*flow.connection, &reply, 1) : std::nullopt;
  flow.open = reply == kAccepted;
  if (flow.open) {
    flow.since = Clock::now();
    if (helpers_ > 0)
      flow.connection = roster_.endpoints.helpers->take_over(flow.connection, Helpers::Direction::Writing);
  } else if (received != 0 || (Clock::now() - flow.since > kDialLimit && !is_connected(*flow.connection->socket()))) {
    note_failure(index);
  }
}

void Flows::note_failure(std::uint32_t index) {
  flows_[index].connection = nullptr;
  if (++flows_[index].failures < kMostDials || index >= links_) return;
  settings_.warn(rank_text(settings_.names[roster_.rank]) + " cannot reach " + rank_text(settings_.names[peer_]) +
                 " at " + roster_.cards[peer_].more_addresses[index - 1].to_string() +
                 ", so it sends that rank nothing " + "over " + settings_.interfaces[index] +
                 ". All ranks must list their networks in the same order " + "in SHOAL_SOCKET_IFNAME.");
}

std::optional<std::size_t> Flows::write(std::uint32_t flow, std::span<const iovec> pieces, bool lends) {
  Connection& connection = *flows_[flow].connection;
  const auto sent = lends ? connection.lend(pieces) : connection.write(pieces);
  flows_[flow].taken += sent.value_or(0);
  return sent;
}

bool Flows::flush() {
  bool alive = true;
  for (std::uint32_t index = 0; index < flows_.size(); ++index) {
    const Flow& flow = flows_[index];
    if (!flow.connection) continue;
    if (!flow.open) {
      continue_opening(index);
    } else if (flow.connection->held() > 0) {
      alive = flow.connection->flush() && alive;
    }
  }
  return alive;
}

bool Flows::needs_flush() const {
  return std::ranges::any_of(
      flows_, [](const Flow& flow) { return flow.connection && (!flow.open || flow.connection->held() > 0); });
}

bool Flows::has_borrowed() const { return flows_.front().connection->has_borrowed(); }

Flows::Mark Flows::mark() const {
  Mark mark;
  for (const Flow& flow : flows_) mark.push_back(flow.taken);
  return mark;
}

bool Flows::holds_bytes() const {
  return std::ranges::any_of(flows_, [](const Flow& flow) { return flow.open && flow.connection->held() > 0; });
}

bool Flows::holds_bytes_before(const Mark& mark) const {
  for (std::size_t index = 0; index < mark.size(); ++index) {
    const Flow& flow = flows_[index];
    if (mark[index] > 0 && flow.connection->held() > flow.taken - mark[index]) return true;
  }
  return false;
}

// The control channel watches only the first link.
std::optional<int> Flows::find_silent_link(Milliseconds limit) {
  const Instant now = Clock::now();
  for (std::uint32_t index = 0; index < flows_.size(); ++index) {
    Flow& flow = flows_[index];
    if (!flow.open || index % links_ == 0) continue;
    const Descriptor& socket = *flow.connection->socket();
    const Milliseconds silence = unacknowledged_bytes(socket) > 0 ? unacknowledged_for(socket) : Milliseconds(0);
    flow.since = std::max(flow.since, now - silence);
    if (now - flow.since > limit) return index % links_;
    // Not every kernel keeps those counts, so a link that has been written to is also asked to answer.
    if (index >= links_ || (flow.taken == flow.probed && !flow.probe.is_waiting())) continue;
    if (flow.probe.silence_of(roster_.cards[peer_].more_addresses[index - 1], limit / 2) > limit) return index;
    if (flow.probe.is_waiting()) flow.probed = flow.taken;
  }
  return std::nullopt;
}

void Flows::append_to(std::vector<pollfd>& descriptors, std::optional<std::uint32_t> writing) const {
  for (std::uint32_t index = 0; index < flows_.size(); ++index) {
    const Flow& flow = flows_[index];
    if (!flow.connection) continue;
    if (!flow.open) {
      descriptors.push_back(flow.connection->to_poll(true, !flow.greeting.empty()));
    } else if (writing == index || flow.connection->held() > 0) {
      descriptors.push_back(flow.connection->to_poll(false, writing == index));
    }
  }
}

}  // namespace shoal::comm
