#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <list>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "survive/keeper/held_files.hpp"
#include "survive/keeper/ownership.hpp"
#include "survive/keeper/protocol.hpp"

namespace shoal::survival {

/// What `shoal run` does for its keeper. Without one, a keeper has no spares.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual bool has_spares() const = 0;
  /// The output and the errors of a process that a spare is about to fork.
  virtual std::array<Descriptor, 2> open_output(std::int64_t fork_id) = 0;
  virtual void adopt(pid_t forked, std::int64_t fork_id) = 0;
  virtual void ranked(pid_t process, int member, int rank) = 0;
};

/// One for each host of a job. It outlives the ranks, holds their protected memory, and knows which of them live.
///
/// After a fault the keeper raises the alarm, waits until every member has arrived or ended, and tells those that live
/// to proceed. It kills any that stay away, so that nothing writes the memory while it is restored.
class Keeper {
 public:
  /// With a `launcher`, the job has `members` ranks and all are on this host.
  explicit Keeper(Descriptor listener, Launcher* launcher = nullptr, int members = 0);

  /// Waits at most `timeout` for news, or until `other` can be read, and acts on all that there is.
  void serve(std::chrono::milliseconds timeout, int other = -1);

  bool has_clients() const { return !clients_.empty(); }
  /// Whether ranks have begun a function that survives, and not ended it.
  bool is_guarding() const { return is_guarding_ && stopped_.empty(); }
  bool has_stopped() const { return !stopped_.empty(); }
  int functions_finished() const { return finished_; }
  /// Whether the member's process has never come here.
  bool is_unclaimed(int member) const { return unclaimed_.contains(member); }
  /// For such a process that has ended.
  void vacate_unclaimed(int member);
  void stop(const std::string& why);

 private:
  using Clock = std::chrono::steady_clock;
  enum class Role : std::uint8_t { None, Member, Spare, Forker };

  struct Client {
    Descriptor socket;
    pid_t process = 0;
    Role role = Role::None;
    int member = kNoMember;
    int rank = 0;
    std::optional<protocol::Reason> arrival;
    int port = 0;
    bool killed = false;
    bool is_between_functions = false;
    bool owes_pong = false;
    /// See protocol::AtWork.
    bool is_at_work = false;
  };

  void on_message(Client& client, const protocol::Message& message, std::vector<Descriptor> files);
  void on_hello(Client& client, const protocol::Hello& hello);
  void on_resume(Client& client, const protocol::Resume& resume);
  void on_leave(Client& client, const protocol::Leave& leave);
  void on_arrive(Client& client, const protocol::Arrive& arrival);
  void on_suspect(const Client& client);
  void note_progress(const Progress& progress);
  void disconnect(Client& client);
  void note_loss(const std::string& what) { loss_.add({what, monotonic_now()}); }
  void raise_alarm();
  void tell(Role role, const protocol::Message& message);

  /// After an alarm, one that had finished must come again.
  bool has_arrived(const Client& client) const {
    return client.arrival && !(alarmed_ && client.arrival == protocol::Reason::Finished);
  }
  void decide();
  std::string absentee() const;
  void kill_absentees();
  /// At the function's end, where a rank may take any time as long as it answers.
  void call_roll();
  /// False while it waits for a spare.
  bool fill_vacancies();
  /// Returns whether there is a spare that forks.
  bool ask_for_fork();
  /// Has one process ready, so that a recovery need not wait for a fork.
  void fork_ahead();
  void proceed();
  void finish();

  Descriptor listener_;
  Launcher* launcher_;
  std::string identity_;
  std::list<Client> clients_;
  HeldFiles held_files_;
  Ownership ownership_;

  std::set<int> unclaimed_;
  std::set<int> vacant_;
  bool is_guarding_ = false;
  int finished_ = 0;
  std::string stopped_;
  bool has_proceeded_ = false;

  // Since the members last proceeded.
  bool alarmed_ = false;
  Loss loss_;
  std::optional<Clock::time_point> deadline_;
  std::optional<Clock::time_point> start_overdue_;
  std::optional<Clock::time_point> roll_call_;
  Clock::duration between_roll_calls_{};
  std::optional<Clock::time_point> suspicion_ends_;
  int suspect_ = 0;
  std::optional<Clock::time_point> forks_overdue_;
  std::size_t forks_pending_ = 0;
  std::int64_t last_fork_id_ = 0;

  Progress progress_;
  std::int64_t faults_at_step_ = 0;
  std::int64_t tries_ = 1;
};

}  // namespace shoal::survival
