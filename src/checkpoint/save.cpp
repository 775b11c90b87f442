#include "checkpoint/save.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

#include "checkpoint/draft.hpp"
#include "checkpoint/format/fail.hpp"
#include "comm/os/process.hpp"
#include "shoal/backend/label.hpp"

namespace shoal::checkpoint {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kReceiptInterval = std::chrono::milliseconds(50);
constexpr auto kStoreReceiptInterval = std::chrono::milliseconds(250);
/// How long the leader waits for slower ranks when its process ends, on top of the time that its own file took.
constexpr auto kExitGrace = std::chrono::seconds(20);

class BackgroundSave;

/// Holds each background save until the next save or load of its group, or the end of the process. All ranks thus
/// agree on what is left to wait for, whenever their callers drop their handles.
struct BackgroundSaves {
  std::mutex mutex;
  std::vector<std::shared_ptr<BackgroundSave>> all;
  /// Whether one has failed without any caller's knowing.
  std::atomic<bool> has_untold_failure = false;
  comm::OwnerProcess owner_process;
};

/// A forked child starts with none. It has none of the threads, so it could never join them.
BackgroundSaves& background_saves() {
  static auto* saves = new BackgroundSaves;
  if (!saves->owner_process.is_this_process()) saves = new BackgroundSaves;
  return *saves;
}

/// `write` returns this rank's receipt, and `commit` gets all ranks' on the leader.
void conclude(const Ranks& ranks, const std::function<std::string()>& write,
              const std::function<void(const std::vector<std::string>&)>& commit,
              const std::function<void()>& discard) {
  std::string receipt;
  ranks.together([&] { receipt = write(); }, discard);
  const std::vector<std::string> receipts = ranks.gather(receipt);
  ranks.together([&] { commit(receipts); }, discard);
}

/// Writes a draft on a thread. That thread must not use the group, whose order of calls belongs to the training loop,
/// so the leader watches for receipts in the draft's folder and commits as soon as it has all.
class BackgroundSave {
 public:
  BackgroundSave(const Ranks& ranks, Draft draft)
      : backend_(ranks.backend()), alone_(!ranks.backend()), draft_(std::move(draft)), thread_([this] { run(); }) {}

  ~BackgroundSave() { end(); }

  /// For a save that no one will wait for.
  void end() {
    stop_watching(kExitGrace);
    if (std::exchange(waited_, true) || (problem_.empty() && (committed_ || !draft_.leads()))) return;
    if (problem_.empty()) problem_ = concat("rank ", receipts_.size(), " never finished its file");
    std::fprintf(stderr, "shoal: the asynchronous save to %s failed: %s\n", draft_.root().c_str(), problem_.c_str());
    error_ = std::make_exception_ptr(CheckpointError(Kind::System, problem_));
    background_saves().has_untold_failure = true;
    draft_.discard();
  }

  bool belongs_to(const Ranks& ranks) const { return ranks.backend() ? backend_.lock() == ranks.backend() : alone_; }
  bool is_orphan() const { return !alone_ && backend_.expired(); }
  bool waited() const { return waited_; }
  void abandon() {
    stop_watching({});
    draft_.unlock();
    waited_ = true;
  }

  void wait(const Ranks& ranks) {
    if (!std::exchange(waited_, true)) {
      const Label label("waiting for an asynchronous save");
      const auto commit = [&](const std::vector<std::string>& receipts) {
        stop_watching({});
        if (!committed_) draft_.commit(receipts);
      };
      const auto discard = [&] {
        stop_watching({});
        draft_.discard();
      };
      try {
        conclude(
            ranks, [&] { return receipt_.get(); }, commit, discard);
      } catch (...) {
        error_ = std::current_exception();
      }
    }
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void run() {
    const auto start = Clock::now();
    std::string receipt;
    try {
      receipt = draft_.write(/*shows_progress=*/false);
    } catch (const std::exception& error) {
      problem_ = error.what();
      written_.set_exception(std::current_exception());
      return;
    }
    // If anything fails from here on, wait() tries again without the folder's help, and reports.
    attempt([&] { draft_.post_receipt(receipt); });
    written_.set_value(receipt);
    if (draft_.leads()) attempt([&] { watch(Clock::now() - start); });
  }

  void attempt(const std::function<void()>& action) {
    try {
      action();
    } catch (const std::exception& error) {
      problem_ = error.what();
    }
  }

  void watch(Clock::duration own_time) {
    while (!draft_.collect_receipts(receipts_)) {
      std::unique_lock lock(mutex_);
      if (stop_asked_ && (grace_ == Clock::duration{} || Clock::now() > *stop_asked_ + grace_ + own_time)) return;
      stop_.wait_for(lock, is_url(draft_.root()) ? kStoreReceiptInterval : kReceiptInterval);
    }
    draft_.commit(receipts_);
    committed_ = true;
  }

  void stop_watching(Clock::duration grace) {
    if (!thread_.joinable()) return;
    {
      const std::scoped_lock lock(mutex_);
      stop_asked_ = Clock::now();
      grace_ = grace;
    }
    stop_.notify_one();
    thread_.join();
  }

  /// Weak, so that a save which no one waits for does not keep its group alive.
  c10::weak_intrusive_ptr<c10d::Backend> backend_;
  bool alone_;
  bool waited_ = false;
  std::exception_ptr error_;

  std::promise<std::string> written_;
  std::future<std::string> receipt_ = written_.get_future();
  std::mutex mutex_;
  std::condition_variable stop_;
  std::optional<Clock::time_point> stop_asked_;
  Clock::duration grace_{};

  // These are the thread's until it is joined.
  Draft draft_;
  std::vector<std::string> receipts_;
  bool committed_ = false;
  std::string problem_;

  std::thread thread_;
};

/// Removes the saves of this group and of groups that are gone, or without a group all.
std::vector<std::shared_ptr<BackgroundSave>> take_saves(const Ranks* ranks) {
  BackgroundSaves& saves = background_saves();
  const std::scoped_lock lock(saves.mutex);
  std::vector<std::shared_ptr<BackgroundSave>> taken;
  for (auto& save : std::exchange(saves.all, {})) {
    (ranks == nullptr || save->belongs_to(*ranks) || save->is_orphan() ? taken : saves.all).push_back(std::move(save));
  }
  return taken;
}

void check_at_exit() {
  // glibc lets a handler call exit again, which runs the remaining handlers and takes the new status.
  [[maybe_unused]] static const int registered = ::on_exit(
      [](int status, void* /*unused*/) {
        if (!end_background_saves() && status == 0) std::exit(1);  // NOLINT(concurrency-mt-unsafe)
      },
      nullptr);
}

thread_local std::weak_ptr<const std::function<void()>> save_observer;

void announce_save() {
  if (const auto observer = save_observer.lock()) (*observer)();
}

}  // namespace

void report_failed_save(const std::string& problem) {
  std::fprintf(stderr, "shoal: a save failed: %s\n", problem.c_str());
  background_saves().has_untold_failure = true;
  check_at_exit();
}

void finish_background_save(const Ranks& ranks) {
  for (const auto& save : take_saves(&ranks)) {
    if (!save->belongs_to(ranks)) save->end();
    if (save->waited()) continue;
    reading("an earlier asynchronous save failed", [&] { save->wait(ranks); });
  }
}

void abandon_background_saves() {
  for (const auto& save : take_saves(nullptr)) save->abandon();
}

bool end_background_saves() {
  for (const auto& save : take_saves(nullptr)) save->end();
  return !background_saves().has_untold_failure;
}

void observe_saves(std::weak_ptr<const std::function<void()>> observer) { save_observer = std::move(observer); }

void save_state(const Ranks& ranks, const fs::path& root, const Describe& describe, int keep_last) {
  announce_save();
  finish_background_save(ranks);
  const Label label("saving a checkpoint");
  Draft draft(ranks, root, describe, keep_last, /*copy=*/false);
  conclude(
      ranks, [&] { return draft.write(/*shows_progress=*/true); },
      [&](const auto& receipts) { draft.commit(receipts); }, [&] { draft.discard(); });
}

std::function<void()> start_saving_state(const Ranks& ranks, const fs::path& root, const Describe& describe,
                                         int keep_last) {
  announce_save();
  finish_background_save(ranks);
  const Label label("starting an asynchronous save");
  auto save = std::make_shared<BackgroundSave>(ranks, Draft(ranks, root, describe, keep_last, /*copy=*/true));
  check_at_exit();
  const std::scoped_lock lock(background_saves().mutex);
  background_saves().all.push_back(save);
  return [ranks, save] { save->wait(ranks); };
}

}  // namespace shoal::checkpoint
