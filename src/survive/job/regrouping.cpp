#include "survive/job/regrouping.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "checkpoint/save.hpp"
#include "survive/job/environment.hpp"

namespace shoal::survival {

using protocol::Reason;

Regrouping::Regrouping(Session& session, std::unique_ptr<KeeperClient> keeper, int member,
                       std::chrono::milliseconds vote_poll)
    : session_(session), keeper_(std::move(keeper)), aborter_(*keeper_, vote_poll), member_(member) {}

Action Regrouping::begin() { return regroup(Reason::Start, backend::latest_timeout()); }

Action Regrouping::fail(const Failure& failure) {
  // Ranks that made different calls would do so again.
  const bool is_suspect = !failure.kind || failure.kind == comm::ErrorKind::Mismatch;
  if (is_suspect) {
    keeper_->send(protocol::Suspect{});
    const protocol::Message answer = keeper_->take(/*wants_alarm=*/true);
    if (const auto* stop = std::get_if<protocol::Stop>(&answer)) {
      hosts_->veto(stop->why, members_);
      return Action::Rethrow;
    }
  }
  session_.loss.add({{}, monotonic_now()});
  cause_ = failure.summary();
  // After a timeout the absent rank has had its time. This is for the others to hear of it.
  constexpr std::chrono::milliseconds kAfterTimeout{3000};
  const std::chrono::milliseconds timeout = backend::latest_timeout();
  const bool timed_out = failure.kind == comm::ErrorKind::Timeout;
  return regroup(Reason::Fault, timed_out ? std::min(kAfterTimeout, timeout) : timeout, is_suspect);
}

Action Regrouping::finish() {
  report_rerun();
  if (!wait_for_other_hosts() ||
      std::holds_alternative<protocol::Alarm>(arrive(Reason::Finished, 0, backend::latest_timeout()))) {
    return regroup(Reason::Fault, backend::latest_timeout());
  }
  // After a stop, the rank that caused it ends the job.
  session_.retained.clear();
  return Action::Done;
}

void Regrouping::note_leaving(const std::vector<int>& ranks) {
  for (const int rank : ranks) hosts_->note_left(std::next(members_.begin(), rank)->first);
}

void Regrouping::report_rerun() {
  const Loss loss = std::exchange(session_.loss, {});
  if (member_ == members_.begin()->first)
    report_recovery(loss, "the function's start", static_cast<int>(members_.size()));
}

void Regrouping::end() {
  aborter_.disarm();
  stores_.leave();
}

protocol::Message Regrouping::arrive(Reason reason, int port, std::chrono::milliseconds timeout) {
  keeper_->send(protocol::Arrive{reason, port, session_.progress, session_.options.tries, timeout.count()});
  return keeper_->take(/*wants_alarm=*/reason == Reason::Finished);
}

void Regrouping::give_groups_up() {
  aborter_.abort();
  aborter_.disarm();
  checkpoint::abandon_background_saves();
  stores_.leave();
  if (session_.hooks.destroy_groups) session_.hooks.destroy_groups();
}

Action Regrouping::regroup(Reason reason, std::chrono::milliseconds timeout, bool is_suspect) {
  for (;; reason = Reason::Fault) {
    if (reason == Reason::Fault) give_groups_up();
    const int port = stores_.open_candidate();
    const protocol::Message answer = arrive(reason, port, timeout);
    if (std::holds_alternative<protocol::Done>(answer)) return Action::Dismissed;
    if (const auto* stop = std::get_if<protocol::Stop>(&answer)) {
      if (is_suspect) return Action::Rethrow;
      keeper_->give_up(stop->why);
    }
    const auto& local = std::get<protocol::Proceed>(answer);
    session_.loss.add(local.loss);
    // A spare learns only now which member it is.
    for (const auto& [member, candidate] : local.members) {
      if (candidate == port) member_ = member;
    }
    const Membership members = agree(local.members, timeout);
    if (std::exchange(is_suspect, false) && local.loss.what.empty() && members.size() == members_.size()) {
      const std::string why = c10::str("rank ", rank_among(members_, member_), " raised an error");
      hosts_->veto(why, members_);
      keeper_->send(protocol::Leave{why});
      return Action::Rethrow;
    }
    if (session_.loss.since != Loss().since && session_.loss.what.empty()) {
      session_.loss.what = cause_.empty() ? "the ranks lost touch" : cause_;
    }
    const std::optional<Action> action = take_rank(members);
    if (action == Action::Run && local.progress.runs == 0) report_rerun();
    if (action) return *action;
  }
}

Membership Regrouping::agree(const Membership& local, std::chrono::milliseconds timeout) {
  // Another host's keeper may first have to wait for a rank of its own.
  Hosts::Result result = hosts_->agree(local, members_, 2 * timeout);
  // A rank that knew the reason may have left, and taken the vote with it.
  if (!result.refusal.empty()) keeper_->give_up(keeper_->stop_reason().value_or(result.refusal));
  if (!result.members.contains(member_)) keeper_->give_up("the other hosts have gone on without this one");
  for (const auto& [member, port] : members_) {
    if (result.members.contains(member) || hosts_->is_local(member)) continue;
    session_.loss.add(
        {c10::str("rank ", rank_among(members_, member), hosts_->has_left(member) ? " left on notice" : " was lost"),
         monotonic_now()});
  }
  return std::move(result.members);
}

std::optional<Action> Regrouping::take_rank(const Membership& members) {
  const SurviveOptions& options = session_.options;
  const int size = static_cast<int>(members.size()) / options.multiple_of * options.multiple_of;
  if (size < options.min_ranks) {
    const std::string& loss = session_.loss.what;
    const std::string why = c10::str(loss, loss.empty() ? "" : ", so ", "the job has ", members.size(),
                                     " ranks, and needs at least ", std::max(options.min_ranks, options.multiple_of));
    hosts_->veto(why, members);
    keeper_->give_up(why);
  }
  members_ = members;
  while (std::ssize(members_) > size) members_.erase(hosts_->least_missed(members_));
  if (!members_.contains(member_)) {
    keeper_->send(protocol::Leave{});
    return Action::Dismissed;
  }
  const Hooks& hooks = session_.hooks;
  for (const auto& [name, value] : environment_for(member_, members_, *hosts_, launch_)) {
    hooks.set_variable ? hooks.set_variable(name, value) : void(setenv(name.c_str(), value.c_str(), 1));
  }
  std::vector<int> neighbours;
  for (const auto& [member, port] : members_) {
    if (hosts_->is_local(member)) neighbours.push_back(member);
  }
  keeper_->take_rank(rank_among(members_, member_), std::move(neighbours));

  const auto [first, port] = *members_.begin();
  stores_.choose(/*is_used=*/member_ == first);
  const auto next = members_.upper_bound(member_);
  watched_member_ = next == members_.end() ? first : next->first;
  const auto abort = [this, &hooks] {
    stores_.close();
    if (hooks.abort_groups) hooks.abort_groups();
  };
  aborter_.arm({abort, [this] { return hosts_->has_fault(watched_member_); }});
  return stores_.join(hosts_->address(first), port) ? std::optional(Action::Run) : std::nullopt;
}

}  // namespace shoal::survival
