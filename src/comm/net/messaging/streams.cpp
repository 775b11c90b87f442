#include "comm/net/messaging/streams.hpp"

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

std::uint32_t streams_on_each_link(const Roster& roster, const Settings& settings, int peer) {
  if (!roster.uses_tcp_with(peer)) return 1;
  // Nothing caps a flow that stays in one machine.
  return settings.streams.value_or(
      roster.cards[peer].address.same_ip(roster.cards[roster.rank].address) ? 1 : kDefaultStreams);
}

}  // namespace

Streams::Streams(const Roster& roster, const Settings& settings, int peer)
    : roster_(roster),
      settings_(settings),
      peer_(peer),
      links_(roster.links_to(peer)),
      on_each_link_(streams_on_each_link(roster, settings, peer)),
      helpers_(links_ * on_each_link_ > 1 ? helpers_of(roster, roster.rank) : 0),
      either_has_helpers_(links_ * on_each_link_ > 1 && (helpers_ > 0 || helpers_of(roster, peer) > 0)),
      // By default 120 KiB, which with its headers fills two of the kernel's packets and begins no third.
      stripe_bytes_(std::min<std::size_t>(settings.chunk_bytes / 32 * 15, FrameHeader::kMaxBytes)),
      streams_(1) {
  streams_.front().open = true;
}

int Streams::further_connections() const {
  return static_cast<int>(std::ranges::count(streams_, true, &Stream::open)) - 1;
}

bool Streams::is_for_helpers(const Position& position) const {
  return helpers_ > 0 && position.message_bytes * std::min(peers_, 4U) >= 2 * stripe_bytes_;
}

bool Streams::spreads(const Position& position) const {
  return is_for_helpers(position) || (streams_.size() > 1 && (links_ > 1 || turns_to_spread_ > 0));
}

bool Streams::leads_away(std::uint32_t current, const Position& position) const {
  return either_has_helpers_ && current == 0 && position.offset == 0 && position.message_bytes >= stripe_bytes_ / 4 &&
         spreads(position);
}

std::size_t Streams::frame_bytes(std::uint32_t current, const Position& position) const {
  if (leads_away(current, position)) return std::min(kLeadBytes, stripe_bytes_ / 8);
  return spreads(position) ? stripe_bytes_ : FrameHeader::kMaxBytes;
}

std::optional<std::uint32_t> Streams::count_frame(std::uint32_t current, const Position& position,
                                                  std::size_t frame_bytes) {
  if (links_ * on_each_link_ == 1) return 0;
  bytes_in_turn_ += frame_bytes;
  if (bytes_in_turn_ < stripe_bytes_ / 4 && !leads_away(current, position))
    return either_has_helpers_ && position.is_last_for_now(frame_bytes) ? 0 : current;
  bytes_in_turn_ = 0;
  return std::nullopt;
}

// The stream with the least in its queue gets the next frame, so each gets a share in proportion to its speed.
std::uint32_t Streams::choose(std::uint32_t current, const Position& position, std::size_t unwritten) {
  const auto count = static_cast<std::uint32_t>(streams_.size());
  const bool for_helpers = is_for_helpers(position);
  std::uint32_t best = current;
  std::size_t least = std::numeric_limits<std::size_t>::max();
  bool all_full = true;
  turns_to_spread_ = std::max(turns_to_spread_ - 1, 0);
  for (std::uint32_t step = 1; step <= count; ++step) {
    const std::uint32_t index = (current + step) % count;
    const Stream& stream = streams_[index];
    if (!stream.open) {
      if (!stream.connection && stream.failures < kMostDials) dial(index);
      all_full = all_full && !stream.connection;
      continue;
    }
    const Descriptor& socket = *stream.connection->socket();
    const std::size_t queued = unacknowledged_bytes(socket) + stream.connection->held();
    // A queue alone may be only what is on its way, or what a busy peer has not acknowledged yet.
    if (queued >= 4 * stripe_bytes_ || (queued >= stripe_bytes_ / 2 && unsent_bytes(socket) >= stripe_bytes_ / 2))
      turns_to_spread_ = kTurnsToSpread;
    all_full = all_full && queued >= stripe_bytes_;
    // The caller encrypts for stream 0 itself, so that gets a frame only while the helpers are behind.
    const std::size_t load =
        queued + (index == current ? unwritten : 0) + (index == 0 && for_helpers ? 2 * stripe_bytes_ : 0);
    if (load >= least) continue;
    least = load;
    best = index;
  }
  add_streams(all_full && (links_ > 1 || turns_to_spread_ > 0), for_helpers);
  return spreads(position) && !(either_has_helpers_ && position.is_last_for_now(unwritten)) ? best : 0;
}

void Streams::add_streams(bool all_full, bool for_helpers) {
  const auto count = static_cast<std::uint32_t>(streams_.size());
  const auto for_each_peer = [this](std::uint32_t in_all) { return (in_all + peers_ - 1) / peers_; };
  std::uint32_t wanted = std::max(count / links_, 1U);
  if (all_full && count >= links_ && wanted < (peers_ <= 2 ? on_each_link_ : for_each_peer(on_each_link_))) ++wanted;
  if (for_helpers) wanted = std::max(wanted, std::min(for_each_peer(helpers_) / links_ + 1, on_each_link_));
  streams_.resize(std::size_t{wanted} * links_);
  for (std::uint32_t index = count; index < streams_.size(); ++index) dial(index);
}

void Streams::dial(std::uint32_t index) {
  Stream& stream = streams_[index];
  try {
    stream.connection = roster_.dial_data(peer_, static_cast<int>(index % links_));
  } catch (const std::system_error&) {
    stream.connection = nullptr;  // The streams that are open still carry everything.
  }
  stream.since = Clock::now();
  stream.greeting = roster_.hello(peer_, Purpose::Stream, 0, index);
  if (!stream.connection) note_failure(index);
}

void Streams::continue_opening(std::uint32_t index) {
  Stream& stream = streams_[index];
  const auto sent = stream.greeting.empty() ? 0 : write_some(*stream.connection, stream.greeting);
  stream.greeting.erase(0, sent.value_or(0));
  char reply = 0;
  const auto received = sent && stream.connection->flush() ? read_some(*stream.connection, &reply, 1) : std::nullopt;
  stream.open = reply == kAccepted;
  if (stream.open) {
    stream.since = Clock::now();
    if (helpers_ > 0) stream.connection = roster_.endpoints.helpers->write_behind(stream.connection);
  } else if (received != 0 ||
             (Clock::now() - stream.since > kDialLimit && !is_connected(*stream.connection->socket()))) {
    note_failure(index);
  }
}

void Streams::note_failure(std::uint32_t index) {
  streams_[index].connection = nullptr;
  if (++streams_[index].failures < kMostDials || index >= links_) return;
  settings_.warn(rank_text(settings_.names[roster_.rank]) + " cannot reach " + rank_text(settings_.names[peer_]) +
                 " at " + roster_.cards[peer_].more_addresses[index - 1].to_string() +
                 ", so it sends that rank nothing " + "over " + settings_.interfaces[index] +
                 ". All ranks must list their networks in the same order " + "in SHOAL_SOCKET_IFNAME.");
}

std::optional<std::size_t> Streams::write(std::uint32_t stream, std::span<const iovec> pieces, bool lends) {
  Connection& connection = *streams_[stream].connection;
  const auto sent = lends ? connection.lend(pieces) : connection.write(pieces);
  streams_[stream].taken += sent.value_or(0);
  return sent;
}

bool Streams::flush() {
  bool alive = true;
  for (std::uint32_t index = 0; index < streams_.size(); ++index) {
    const Stream& stream = streams_[index];
    if (!stream.connection) continue;
    if (!stream.open) {
      continue_opening(index);
    } else if (stream.connection->held() > 0) {
      alive = stream.connection->flush() && alive;
    }
  }
  return alive;
}

bool Streams::needs_flush() const {
  return std::ranges::any_of(streams_, [](const Stream& stream) {
    return stream.connection && (!stream.open || stream.connection->held() > 0);
  });
}

bool Streams::has_borrowed() const { return streams_.front().connection->has_borrowed(); }

Streams::Mark Streams::mark() const {
  Mark mark;
  for (const Stream& stream : streams_) mark.push_back(stream.taken);
  return mark;
}

bool Streams::holds_bytes() const {
  return std::ranges::any_of(streams_,
                             [](const Stream& stream) { return stream.open && stream.connection->held() > 0; });
}

bool Streams::holds_bytes_before(const Mark& mark) const {
  for (std::size_t index = 0; index < mark.size(); ++index) {
    const Stream& stream = streams_[index];
    if (mark[index] > 0 && stream.connection->held() > stream.taken - mark[index]) return true;
  }
  return false;
}

// The control channel watches only the first link.
std::optional<int> Streams::find_silent_link(Milliseconds limit) {
  const Instant now = Clock::now();
  for (std::uint32_t index = 0; index < streams_.size(); ++index) {
    Stream& stream = streams_[index];
    if (!stream.open || index % links_ == 0) continue;
    const Descriptor& socket = *stream.connection->socket();
    const Milliseconds silence = unacknowledged_bytes(socket) > 0 ? unacknowledged_for(socket) : Milliseconds(0);
    stream.since = std::max(stream.since, now - silence);
    if (now - stream.since > limit) return index % links_;
    // Not every kernel keeps those counts, so a link that has been written to is also asked to answer.
    if (index >= links_ || (stream.taken == stream.probed && !stream.probe.is_waiting())) continue;
    if (stream.probe.silence_of(roster_.cards[peer_].more_addresses[index - 1], limit / 2) > limit) return index;
    if (stream.probe.is_waiting()) stream.probed = stream.taken;
  }
  return std::nullopt;
}

void Streams::append_to(std::vector<pollfd>& descriptors, std::optional<std::uint32_t> writing) const {
  for (std::uint32_t index = 0; index < streams_.size(); ++index) {
    const Stream& stream = streams_[index];
    if (!stream.connection) continue;
    if (!stream.open) {
      descriptors.push_back(stream.connection->to_poll(true, !stream.greeting.empty()));
    } else if (writing == index || stream.connection->held() > 0) {
      descriptors.push_back(stream.connection->to_poll(false, writing == index));
    }
  }
}

}  // namespace shoal::comm
