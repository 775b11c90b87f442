#include "survive/keeper/keeper.hpp"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <exception>
#include <iostream>
#include <utility>

#include "comm/os/socket.hpp"
#include "comm/text.hpp"

namespace shoal::survival {
namespace {

using namespace std::chrono_literals;
using namespace protocol;

/// A death can reach another rank, as an error of any kind, a moment before it reaches the keeper.
constexpr auto kSuspicion = 200ms;
/// After this a fork that has not said hello is taken to have died.
constexpr auto kForkTime = 2s;

}  // namespace

Keeper::Keeper(Descriptor listener, Launcher* launcher, int members)
    : listener_(std::move(listener)), launcher_(launcher) {
  std::uint64_t random = 0;
  comm::fill_random(&random, sizeof random);
  identity_ = std::to_string(random);
  for (int member = 0; member < members; ++member) unclaimed_.insert(member);
}

void Keeper::serve(std::chrono::milliseconds timeout, int other) {
  for (const auto& due : {deadline_, start_overdue_, roll_call_, suspicion_ends_, forks_overdue_}) {
    if (due) timeout = std::clamp(std::chrono::ceil<std::chrono::milliseconds>(*due - Clock::now()), 0ms, timeout);
  }
  std::vector<pollfd> polled{{other, POLLIN, 0}, {listener_.get(), POLLIN, 0}};
  for (const Client& client : clients_) polled.push_back({client.socket.get(), POLLIN, 0});
  poll(polled.data(), polled.size(), static_cast<int>(timeout.count()));

  auto news = polled.begin() + 2;
  for (Client& client : clients_) {
    if ((news++)->revents == 0) continue;
    try {
      std::vector<Descriptor> files;
      const std::optional<Message> message = receive(client.socket, &files);
      message ? on_message(client, *message, std::move(files)) : disconnect(client);
    } catch (const std::exception& error) {
      std::cerr << "shoal: the keeper dropped process " << client.process << ": " << error.what() << '\n';
      disconnect(client);
    }
  }
  clients_.remove_if([](const Client& client) { return !client.socket; });
  while (Descriptor socket = accept_on(listener_)) {
    const pid_t process = comm::peer_process(socket);
    clients_.push_back({std::move(socket), process});
    comm::make_room_for_descriptors(comm::kMostAttachments);
  }
  decide();
}

void Keeper::on_message(Client& client, const Message& message, std::vector<Descriptor> files) {
  if (const auto* hello = std::get_if<Hello>(&message)) on_hello(client, *hello);
  if (const auto* arrival = std::get_if<Arrive>(&message)) on_arrive(client, *arrival);
  if (std::holds_alternative<Suspect>(message)) on_suspect(client);
  if (const auto* resume = std::get_if<Resume>(&message)) on_resume(client, *resume);
  if (const auto* leave = std::get_if<Leave>(&message)) on_leave(client, *leave);
  if (const auto* advanced = std::get_if<Advanced>(&message)) {
    if (advanced->progress > progress_) fork_ahead();
    note_progress(advanced->progress);
  }
  if (const auto* at_work = std::get_if<AtWork>(&message)) client.is_at_work = at_work->is_so;
  if (std::holds_alternative<Ping>(message)) send(client.socket, Pong{});
  if (std::holds_alternative<Pong>(message)) client.owes_pong = false;
  if (const auto* taken = std::get_if<NewRank>(&message)) {
    client.rank = taken->rank;
    if (launcher_ != nullptr) launcher_->ranked(client.process, client.member, client.rank);
  }
  if (const auto* request = std::get_if<FileRequest>(&message)) {
    // Ranks that were restarted have recovered.
    if (request->kind == FileRequest::Kind::KeepOnly && !has_proceeded_) loss_ = {};
    held_files_.serve(client.socket, *request, std::move(files));
  }
}

void Keeper::on_hello(Client& client, const Hello& hello) {
  client.rank = client.member = hello.member;
  client.role = hello.member != kNoMember ? Role::Member : hello.can_fork ? Role::Forker : Role::Spare;
  unclaimed_.erase(hello.member);
  if (hello.fork_id != 0 && launcher_ != nullptr) {
    launcher_->adopt(client.process, hello.fork_id);
    forks_pending_ -= std::min<std::size_t>(forks_pending_, 1);
  }
  using Verdict = Ownership::Verdict;
  const Verdict verdict = hello.origin ? ownership_.admit(*hello.origin) : Verdict::First;
  client.is_at_work = hello.origin.has_value();
  if (verdict == Verdict::OtherJob) loss_ = {};
  send(client.socket, Welcome{identity_, loss_, getpid(), verdict == Verdict::First});
  if (verdict == Verdict::OtherJob) held_files_.clear();
  if (client.role != Role::Member && finished_ > 0) send(client.socket, Done{});
}

void Keeper::on_resume(Client& client, const Resume& resume) {
  client.rank = resume.rank;
  if (alarmed_) send(client.socket, Alarm{});
  if (resume.neighbours.empty() || std::exchange(has_proceeded_, true)) return;
  is_guarding_ = resume.is_guarded;
  unclaimed_.insert(resume.neighbours.begin(), resume.neighbours.end());
  for (const Client& each : clients_) unclaimed_.erase(each.member);
}

void Keeper::on_leave(Client& client, const Leave& leave) {
  client.role = Role::None;
  if (leave.why.empty()) {
    client.is_at_work = false;
    // All have exited with 0, so no launcher will start them again.
    const bool is_last = std::ranges::find(clients_, Role::Member, &Client::role) == clients_.end();
    if (is_last && !is_guarding_ && loss_.what.empty()) held_files_.clear();
    return;
  }
  if (loss_.what.empty()) note_loss(leave.why);
  if (is_guarding_) stop(leave.why);
}

void Keeper::on_arrive(Client& client, const Arrive& arrival) {
  if (!stopped_.empty()) return void(send(client.socket, Stop{stopped_}));
  client.arrival = arrival.reason;
  client.port = arrival.port;
  note_progress(arrival.progress);
  client.is_between_functions = false;
  tries_ = arrival.tries;
  is_guarding_ |= client.role == Role::Member;
  const auto due = Clock::now() + comm::bounded(std::max(std::chrono::milliseconds(arrival.timeout_ms), 0ms));
  if (arrival.reason == Reason::Start && client.role == Role::Member && !start_overdue_) start_overdue_ = due;
  if (arrival.reason == Reason::Finished && !roll_call_ && !alarmed_) {
    between_roll_calls_ = due - Clock::now();
    roll_call_ = due;
    for (Client& each : clients_) {
      each.owes_pong = each.role == Role::Member && !each.arrival && send(each.socket, Ping{});
    }
  }
  if (arrival.reason != Reason::Fault) return;
  deadline_ = std::min(deadline_.value_or(due), due);
  raise_alarm();
}

void Keeper::on_suspect(const Client& client) {
  if (!stopped_.empty()) send(client.socket, Stop{stopped_});
  if (alarmed_) send(client.socket, Alarm{});
  if (alarmed_ || suspicion_ends_) return;
  suspicion_ends_ = Clock::now() + kSuspicion;
  suspect_ = client.rank;
}

void Keeper::note_progress(const Progress& progress) {
  if (progress > progress_) faults_at_step_ = 0;
  progress_ = std::max(progress_, progress);
}

void Keeper::disconnect(Client& client) {
  client.socket = {};
  if (client.is_at_work) ownership_.note_interruption();
  if (std::exchange(client.role, Role::None) != Role::Member) return;
  // The rank's next program may come here too.
  if (client.is_between_functions && launcher_ != nullptr) return void(unclaimed_.insert(client.member));
  vacant_.insert(client.member);
  // Under a launcher that restarts, the first death is followed by all the others.
  if (is_guarding() || loss_.what.empty()) {
    note_loss(comm::rank_text(client.rank) + (client.killed ? " did not answer, and was killed" : " died"));
  }
  if (is_guarding()) raise_alarm();
}

void Keeper::vacate_unclaimed(int member) {
  if (unclaimed_.erase(member) == 0) return;
  vacant_.insert(member);
  note_loss(comm::rank_text(member) + " died");
}

void Keeper::raise_alarm() {
  suspicion_ends_ = roll_call_ = std::nullopt;
  if (!std::exchange(alarmed_, true)) tell(Role::Member, Alarm{});
}

void Keeper::tell(Role role, const Message& message) {
  for (const Client& client : clients_) {
    if (client.role == role) send(client.socket, message);
  }
}

void Keeper::stop(const std::string& why) {
  if (!stopped_.empty()) return;
  stopped_ = why;
  deadline_ = start_overdue_ = roll_call_ = suspicion_ends_ = forks_overdue_ = std::nullopt;
  tell(Role::Member, Stop{why});
}

void Keeper::decide() {
  if (!stopped_.empty()) return;
  if (suspicion_ends_ && Clock::now() >= *suspicion_ends_) return stop(comm::rank_text(suspect_) + " raised an error");
  if (start_overdue_ && Clock::now() >= *start_overdue_)
    return stop(absentee() + " did not reach shoal.survive in time");
  if (roll_call_ && Clock::now() >= *roll_call_) call_roll();
  const bool overdue = deadline_ && Clock::now() >= *deadline_;
  if (overdue) kill_absentees();

  std::size_t members = 0;
  std::size_t arrived = 0;
  std::size_t finished = 0;
  for (const Client& client : clients_) {
    if (client.role != Role::Member) continue;
    ++members;
    arrived += has_arrived(client) ? 1 : 0;
    finished += client.arrival == Reason::Finished ? 1 : 0;
  }
  // All may have died before any got here.
  const bool awaits_spares = launcher_ != nullptr && !vacant_.empty() && finished_ == 0;
  if (arrived < members || !unclaimed_.empty() || !(is_guarding_ || awaits_spares)) return;
  if (finished > 0) return finished == members ? finish() : void();
  if (alarmed_ && faults_at_step_ + 1 >= tries_) {
    return stop((loss_.what.empty() ? "the ranks lost touch" : loss_.what) + ", and step " +
                std::to_string(static_cast<std::uint64_t>(progress_.step) + 1) + " has now been tried " +
                std::to_string(tries_) + " times");
  }
  const bool is_full = fill_vacancies();
  if (!is_full && overdue) note_loss("no spare answered in time");
  if (is_full || overdue) proceed();
}

std::string Keeper::absentee() const {
  if (!unclaimed_.empty()) return comm::rank_text(*unclaimed_.begin());
  const auto late = std::ranges::find_if(
      clients_, [](const Client& client) { return client.role == Role::Member && !client.arrival; });
  return late == clients_.end() ? "a spare" : comm::rank_text(late->rank);
}

void Keeper::kill_absentees() {
  deadline_.reset();
  for (Client& client : clients_) {
    // Its connection is still open, so the id is still its own.
    if (client.role == Role::Member && !has_arrived(client) && client.process > 0)
      client.killed = kill(client.process, SIGKILL) == 0;
  }
  // These were the last keeper's, and have not found this one.
  while (launcher_ == nullptr && !unclaimed_.empty()) vacate_unclaimed(*unclaimed_.begin());
}

void Keeper::call_roll() {
  roll_call_ = Clock::now() + between_roll_calls_;
  Busy busy;
  for (Client& client : clients_) {
    if (client.role != Role::Member || client.arrival) continue;
    if (client.owes_pong) {
      client.killed = client.process > 0 && kill(client.process, SIGKILL) == 0;
    } else {
      busy.ranks.push_back(client.rank);
      client.owes_pong = send(client.socket, Ping{});
    }
  }
  const auto waiting = std::ranges::find(clients_, std::optional(Reason::Finished), &Client::arrival);
  if (!busy.ranks.empty() && waiting != clients_.end()) send(waiting->socket, busy);
  if (launcher_ == nullptr && !unclaimed_.empty()) raise_alarm();
}

bool Keeper::fill_vacancies() {
  if (launcher_ == nullptr || finished_ > 0 || !launcher_->has_spares()) return true;
  std::size_t coming = 0;
  for (Client& client : clients_) {
    if (client.role != Role::Spare || vacant_.empty()) continue;
    if (!client.arrival) {
      ++coming;
      continue;
    }
    client.role = Role::Member;
    client.rank = client.member = vacant_.extract(vacant_.begin()).value();
  }
  if (vacant_.empty() || (forks_overdue_ && Clock::now() >= *forks_overdue_)) {
    forks_pending_ = 0;
    forks_overdue_.reset();
  }
  while (coming + forks_pending_ < vacant_.size() && ask_for_fork()) forks_overdue_.reset();
  if (forks_pending_ > 0 && !forks_overdue_) forks_overdue_ = Clock::now() + kForkTime;
  return vacant_.empty();
}

bool Keeper::ask_for_fork() {
  const auto forker = std::ranges::find(clients_, Role::Forker, &Client::role);
  if (launcher_ == nullptr || forker == clients_.end()) return false;
  const std::array<Descriptor, 2> output = launcher_->open_output(++last_fork_id_);
  send(forker->socket, Fork{last_fork_id_}, std::array{output[0].get(), output[1].get()});
  ++forks_pending_;
  return true;
}

void Keeper::fork_ahead() {
  const bool has_spare = forks_pending_ > 0 || std::ranges::count(clients_, Role::Spare, &Client::role) > 0;
  if (!has_spare && !alarmed_ && finished_ == 0) ask_for_fork();
}

void Keeper::proceed() {
  Membership members;
  for (Client& client : clients_) {
    if (client.role != Role::Member) continue;
    client.arrival.reset();
    members[client.member] = client.port;
  }
  tell(Role::Member, Proceed{members, std::exchange(loss_, {}), progress_});
  has_proceeded_ = true;
  is_guarding_ = std::ranges::find(clients_, Role::Member, &Client::role) != clients_.end();
  faults_at_step_ += std::exchange(alarmed_, false) ? 1 : 0;
  vacant_.clear();
  deadline_ = start_overdue_ = forks_overdue_ = std::nullopt;
}

void Keeper::finish() {
  is_guarding_ = false;
  ++finished_;
  progress_ = {};
  faults_at_step_ = 0;
  roll_call_.reset();
  for (Client& client : clients_) {
    client.arrival.reset();
    client.is_between_functions = true;
  }
  for (const Role role : {Role::Member, Role::Spare, Role::Forker}) tell(role, Done{});
  held_files_.clear();
}

}  // namespace shoal::survival
