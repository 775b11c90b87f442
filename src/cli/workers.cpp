#include "cli/workers.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

namespace shoal::cli {

Workers::Workers(const RunOptions& options, Relay& relay)
    : options_(options),
      relay_(relay),
      spawner_(options, relay),
      keeper_(survival::protocol::listen_on(survival::launcher_address(getpid())), this, options.ranks) {
  for (int rank = 0; rank < options.ranks; ++rank) start(rank);
  for (int spare = 0; spare < options.spares; ++spare) start(std::nullopt);
}

void Workers::start(std::optional<int> rank) {
  --last_writer_;
  running_[spawner_.start(rank, last_writer_)] = {last_writer_, rank};
}

bool Workers::is_at_work() const {
  const bool has_rank = std::ranges::any_of(running_, [](const auto& entry) { return entry.second.rank.has_value(); });
  return has_rank || (!running_.empty() && !keeper_.has_stopped() && unanswered_death());
}

std::optional<std::string> Workers::on_exit(pid_t process, int status) {
  const auto ended = running_.extract(process);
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

std::optional<std::pair<std::string, int>> Workers::unanswered_death() const {
  return keeper_.functions_finished() == finished_before_death_ ? last_death_ : std::nullopt;
}

void Workers::signal(int number) const {
  // A spare has installed none of the function's handlers, and these two would end it.
  const bool for_ranks = number == SIGUSR1 || number == SIGUSR2;
  for (const auto& [process, worker] : running_) {
    if (worker.rank || !for_ranks) kill(-process, number);
  }
}

std::vector<std::string> Workers::names_of_ranks() const {
  std::vector<std::string> names;
  for (const auto& [process, worker] : running_) {
    if (worker.rank) names.push_back("rank " + std::to_string(*worker.rank));
  }
  return names;
}

std::array<Descriptor, 2> Workers::open_output(std::int64_t fork_id) {
  return {relay_.open(STDOUT_FILENO, fork_id), relay_.open(STDERR_FILENO, fork_id)};
}

void Workers::adopt(pid_t forked, std::int64_t fork_id) {
  if (!survival::unique_name_of(forked).empty()) running_[forked] = {fork_id, std::nullopt, false};
}

void Workers::ranked(pid_t process, int member, int rank) {
  // A wrapper script may lie between.
  const auto found = running_.find(getsid(process));
  if (found == running_.end()) return;
  Worker& worker = found->second;
  const bool was_spare = !std::exchange(worker.rank, rank);
  relay_.label(worker.writer, rank);
  if (!was_spare) return;
  spawner_.bind(process, member);
  if (worker.was_started) start(std::nullopt);
}

}  // namespace shoal::cli
