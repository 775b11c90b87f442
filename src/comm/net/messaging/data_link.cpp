#include "comm/net/messaging/data_link.hpp"

#include <cerrno>
#include <utility>

namespace shoal::comm {
namespace {

/// Gives nothing if the peer is only busy, and null if it cannot be reached.
template <class Dial>
std::optional<std::unique_ptr<Connection>> try_to(Dial dial, Lock& lock) {
  return unlocked(lock, [&]() -> std::optional<std::unique_ptr<Connection>> {
    std::unique_ptr<Connection> connection = dial();
    if (!connection && errno == EAGAIN) return std::nullopt;
    return connection;
  });
}

}  // namespace

void DataLink::adopt(const Hello& hello, std::unique_ptr<Connection> connection) {
  if (hello.purpose == Purpose::Replies) return writer_.attach_replies(std::move(connection));
  if (hello.purpose == Purpose::Flow) {
    if (hello.key == 0 || hello.key >= kMostLinks * kMostFlows) return;
    if (write_some(*connection, {&Flows::kAccepted, 1}) != 1) return;
    const std::shared_ptr<Connection> flow = std::move(connection);
    const std::shared_ptr<Helpers>& helpers = roster_.endpoints.helpers;
    reader_.add_flow(static_cast<std::uint32_t>(hello.key),
                     helpers ? helpers->take_over(flow, Helpers::Direction::Reading) : flow);
    return;
  }
  // Nothing may come to finish the opening of this rank's own, and the peer's acceptor would not wait for ever.
  const bool replaces = dialled_ && writer_.flows().main_is_unused();
  if (replaces) {
    reader_.drop_first_main();
    dialled_ = false;
  }
  if (reader_.mains() > (dialled_ ? 1 : 0)) return;
  const std::shared_ptr<Connection> main = std::move(connection);
  if (!dialled_) writer_.attach(main, {});
  reader_.add_main(main);
}

void DataLink::serve(Matcher& matcher, std::size_t busy_peers, Lock& lock) {
  writer_.flows().share_links_with(busy_peers);
  if (wanted_ && reader_.mains() == 0 && !writer_.has_failed()) {
    auto dialled = try_to([this] { return roster_.dial_data(peer_, 0); }, lock);
    if (dialled && *dialled) {
      const std::shared_ptr<Connection> main = std::move(*dialled);
      writer_.attach(main, roster_.hello(peer_, Purpose::Data));
      reader_.add_main(main);
      dialled_ = true;
    } else if (dialled) {
      writer_.fail();
    }
  }
  writer_.write(lock);
  if (writer_.has_failed() && failure_.empty() && writer_.flows().has_main()) {
    failure_ = writer_.flows()[0].failure();
    failed_at_ = Clock::now();
  }
  reader_.read(peer_, matcher, lock);
}

std::string DataLink::failure() const {
  constexpr Milliseconds kTimeForNews{1000};
  return !failure_.empty() && Clock::now() - failed_at_ > kTimeForNews ? failure_ : "";
}

bool DataLink::send_replies(Lock& lock) {
  if (!replies_.is_attached() && !peer_is_gone_) {
    auto dialled = try_to([this] { return roster_.dial(peer_); }, lock);
    if (!dialled) return false;
    peer_is_gone_ = !*dialled;
    unlocked(lock, [&] { replies_.attach(std::move(*dialled), roster_.hello(peer_, Purpose::Replies)); });
  }
  const std::string due = std::exchange(due_replies_, {});
  peer_is_gone_ = peer_is_gone_ || !unlocked(lock, [&] { return replies_.send(due); });
  return peer_is_gone_ || (!replies_.has_unsent() && due_replies_.empty());
}

void DataLink::append_to(std::vector<pollfd>& descriptors, bool reading) const {
  writer_.append_to(descriptors);
  if (reading) reader_.append_to(descriptors);
}

}  // namespace shoal::comm
