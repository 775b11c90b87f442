#include "comm/transport/helpers/helpers.hpp"

#include <algorithm>
#include <system_error>
#include <thread>

#include "comm/transport/helpers/handoff.hpp"

namespace shoal::comm {

class Helpers::Thread {
 public:
  Thread() : thread_(start_thread("shoal-helper", [this] { run(); })) {}
  ~Thread() {
    change([this] { stops_ = true; });
    thread_.join();
  }
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;

  Handoff* add(const std::shared_ptr<Connection>& connection, bool writes, std::size_t ring_bytes) {
    const auto handoff = std::make_shared<Handoff>(connection, writes, ring_bytes, bell_);
    change([&] { handoffs_.push_back(handoff); });
    return handoff.get();
  }
  /// The connection closes as soon as the thread has put it down.
  void remove(const Handoff* handoff) {
    change([&] { std::erase_if(handoffs_, [&](const auto& each) { return each.get() == handoff; }); });
  }
  std::size_t load() {
    const std::lock_guard lock(mutex_);
    return handoffs_.size();
  }

 private:
  template <class Change>
  void change(Change make) {
    const std::lock_guard lock(mutex_);
    make();
    bell_.ring();
  }

  /// Returns false once the thread is to end.
  bool look_at_list(std::vector<std::shared_ptr<Handoff>>& handoffs) {
    const std::lock_guard lock(mutex_);
    handoffs = handoffs_;
    return !stops_;
  }

  void run() {
    ask_for_short_slices();
    std::vector<std::shared_ptr<Handoff>> handoffs;
    std::vector<pollfd> descriptors;
    while (look_at_list(handoffs)) {
      descriptors.clear();
      for (const auto& handoff : handoffs) descriptors.push_back(handoff->to_poll_for_work());
      descriptors.push_back(bell_.to_poll());
      wait_for_any(descriptors, std::chrono::hours(1));
      if (descriptors.back().revents != 0) bell_.silence();
      for (std::size_t index = 0; index < handoffs.size(); ++index) {
        if (descriptors[index].revents != 0) handoffs[index]->work();
      }
    }
  }

  Bell bell_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Handoff>> handoffs_;
  bool stops_ = false;
  std::thread thread_;
};

std::shared_ptr<Connection> Helpers::take_over(const std::shared_ptr<Connection>& connection, Direction direction) {
  const std::lock_guard lock(mutex_);
  try {
    if (started_.size() < threads_) started_.push_back(std::make_shared<Thread>());
    const std::shared_ptr<Thread> thread = std::ranges::min(started_, {}, &Thread::load);
    return {thread->add(connection, direction == Direction::Writing, ring_bytes_),
            [thread](Handoff* handoff) { thread->remove(handoff); }};
  } catch (const std::system_error&) {
    return connection;
  }
}

}  // namespace shoal::comm
