#pragma once

#include <poll.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <list>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "survive/keeper/line.hpp"
#include "survive/keeper/shelf.hpp"

namespace shoal::survival {

/// What `shoal run` does for its keeper. Without one, a keeper has no spares.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual bool has_spares() const = 0;
  /// The output and the errors of a process that a spare is about to fork.
  virtual std::array<Descriptor, 2> open_output(std::int64_t ticket) = 0;
  virtual void adopt(pid_t forked, std::int64_t ticket) = 0;
  virtual void seated(pid_t process, int seat, int rank) = 0;
};

/// One for each host of a job. It outlives the ranks, holds their protected memory, and knows which of them live.
///
/// A *seat* is a rank's number at the job's start, which a spare inherits. After a fault the keeper raises the alarm,
/// waits until every seated process has arrived or ended, and calls the *roll* of those that go on. It kills any that
/// stay away, so that nothing writes the memory while it is restored.
class Keeper {
 public:
  /// With a `launcher`, the job has `seats` ranks and all are on this host.
  explicit Keeper(Descriptor listener, Launcher* launcher = nullptr, int seats = 0);

  /// Waits at most `patience` for news, or until `other` can be read, and acts on all that there is.
  void serve(std::chrono::milliseconds patience, int other = -1);

  bool has_lines() const { return !lines_.empty(); }
  /// Whether ranks have begun a function that survives, and not ended it.
  bool is_guarding() const { return is_guarding_ && stopped_.empty(); }
  bool has_stopped() const { return !stopped_.empty(); }
  int functions_finished() const { return finished_; }
  /// Whether the seat's process has never come here.
  bool is_unclaimed(int seat) const { return unclaimed_.contains(seat); }
  /// For such a process that has ended.
  void vacate_unclaimed(int seat);
  void stop(const std::string& why);

 private:
  using Clock = std::chrono::steady_clock;
  enum class Role : std::uint8_t { None, Seated, Spare, Forker };

  struct Line {
    Descriptor socket;
    pid_t process = 0;
    Role role = Role::None;
    int seat = kNoSeat;
    int rank = 0;
    std::optional<Reason> arrival;
    int port = 0;
    bool killed = false;
    bool is_between_functions = false;
  };

  void hear(Line& line, Message message);
  void greet(Line& line, const Message& hello);
  void admit(Line& line, const Message& arrival);
  void note_step(std::int64_t step);
  void hang_up(Line& line);
  void note_loss(const std::string& what);
  void raise_alarm();
  void tell(Role role, const Message& message);

  /// After an alarm, one that had finished must come again.
  bool has_arrived(const Line& line) const { return line.arrival && !(alarmed_ && line.arrival == Reason::Finished); }
  void decide();
  std::string absentee() const;
  void kill_absentees();
  /// False while it waits for a spare.
  bool fill_vacancies();
  void call_roll();
  void finish();

  Descriptor listener_;
  Launcher* launcher_;
  std::string identity_;
  std::list<Line> lines_;
  Shelf shelf_;

  std::set<int> unclaimed_;
  std::set<int> vacant_;
  bool is_guarding_ = false;
  int finished_ = 0;
  std::string stopped_;
  std::int64_t rolls_ = 0;

  // Since the last roll.
  bool alarmed_ = false;
  std::string losses_;
  std::int64_t first_loss_ = 0;
  std::optional<Clock::time_point> deadline_;
  std::optional<Clock::time_point> start_overdue_;
  std::optional<Clock::time_point> suspicion_ends_;
  int suspect_ = 0;
  std::optional<Clock::time_point> forks_overdue_;
  std::size_t forks_pending_ = 0;
  std::int64_t tickets_ = 0;

  std::int64_t step_ = 0;
  std::int64_t faults_at_step_ = 0;
  std::int64_t tries_ = 1;
};

}  // namespace shoal::survival
