#include "cli/crew.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

namespace shoal::cli {

Crew::Crew(const RunOptions& options, Relay& relay)
    : options_(options),
      relay_(relay),
      spawner_(options, relay),
      keeper_(survival::listen_on(survival::launcher_address(getpid())), this, options.ranks) {
  for (int rank = 0; rank < options.ranks; ++rank) start(rank);
  for (int spare = 0; spare < options.spares; ++spare) start(std::nullopt);
}

void Crew::start(std::optional<int> rank) {
  --last_writer_;
  members_[spawner_.start(rank, last_writer_)] = {last_writer_, rank};
}

bool Crew::is_at_work() const {
  const bool has_rank = std::ranges::any_of(members_, [](const auto& entry) { return entry.second.rank.has_value(); });
  return has_rank || (!members_.empty() && !keeper_.has_stopped() && unanswered_death());
}

std::optional<std::string> Crew::bury(pid_t process, int status) {
  const auto ended = members_.extract(process);
  if (ended.empty()) return std::nullopt;
  const std::optional<int> rank = ended.mapped().rank;
  const bool may_go_on = !keeper_.has_stopped();
  if (!rank) {
    if (!may_go_on || keeper_.functions_finished() > 0 || !ended.mapped().was_started) return std::nullopt;
    if (!WIFSIGNALED(status) || (WTERMSIG(status) != SIGKILL && WTERMSIG(status) != SIGTERM)) {
      return "a spare, which has no RANK and must wait in shoal.survive,";
    }
    start(std::nullopt);
    return std::nullopt;
  }
  const std::string name = "rank " + std::to_string(*rank);
  const bool expected = keeper_.is_guarding() || (has_spares() && keeper_.functions_finished() == 0);
  // A rank that ends by itself before it gets to shoal.survive would do so again.
  const bool survived = may_go_on && expected && (WIFSIGNALED(status) || !keeper_.is_unclaimed(*rank));
  if (!survived) {
    if (status != 0 || keeper_.is_unclaimed(*rank)) keeper_.stop(name + " has ended");
    return status != 0 ? std::optional(name) : std::nullopt;
  }
  keeper_.vacate_unclaimed(*rank);
  kill(-process, SIGKILL);
  if (status != 0) last_death_ = {name, status};
  finished_before_death_ = keeper_.functions_finished();
  return std::nullopt;
}

std::optional<std::pair<std::string, int>> Crew::unanswered_death() const {
  return keeper_.functions_finished() == finished_before_death_ ? last_death_ : std::nullopt;
}

void Crew::signal(int number) const {
  // A spare has installed none of the function's handlers, and these two would end it.
  const bool for_ranks = number == SIGUSR1 || number == SIGUSR2;
  for (const auto& [process, member] : members_) {
    if (member.rank || !for_ranks) kill(-process, number);
  }
}

std::vector<std::string> Crew::names_of_ranks() const {
  std::vector<std::string> names;
  for (const auto& [process, member] : members_) {
    if (member.rank) names.push_back("rank " + std::to_string(*member.rank));
  }
  return names;
}

std::array<survival::Descriptor, 2> Crew::open_output(std::int64_t ticket) {
  const auto open = [&](int destination) {
    const Descriptor pipe = relay_.open(destination, ticket);
    return survival::Descriptor::from([&] { return fcntl(pipe.get(), F_DUPFD_CLOEXEC, 0); });
  };
  return {open(STDOUT_FILENO), open(STDERR_FILENO)};
}

void Crew::adopt(pid_t forked, std::int64_t ticket) {
  if (!survival::lifelong_name(forked).empty()) members_[forked] = {ticket, std::nullopt, false};
}

void Crew::seated(pid_t process, int seat, int rank) {
  // A wrapper script may lie between.
  const auto found = members_.find(getsid(process));
  if (found == members_.end()) return;
  Member& member = found->second;
  const bool was_spare = !std::exchange(member.rank, rank);
  relay_.label(member.writer, rank);
  if (!was_spare) return;
  spawner_.bind(process, seat);
  if (member.was_started) start(std::nullopt);
}

}  // namespace shoal::cli
