// All that differs between launchers.
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "backend/recovery.hpp"
#include "comm/hash.hpp"
#include "comm/os/procfs.hpp"
#include "shoal/backend/group.hpp"
#include "survive/job/election.hpp"
#include "survive/job/regrouping.hpp"
#include "survive/job/spare.hpp"

namespace shoal::survival {
namespace {

using namespace std::chrono_literals;

constexpr const char* kTorchrunMark = "TORCHELASTIC_RESTART_COUNT";

/// Hosts that are simulated on one machine have a keeper each.
std::string host_suffix() { return c10::str('/', std::hash<std::string>()(comm::environment_value("SHOAL_HOST"))); }

/// The process that torchrun's agent started. That may be a wrapper script, which has the rank's variables, as the
/// agent does not.
comm::ProcessStatus find_worker() {
  const std::string mark = c10::str(kTorchrunMark, '=', comm::environment_value(kTorchrunMark));
  for (const comm::ProcessStatus& process : comm::ancestry_of(getpid())) {
    if (process.parent <= 1 || std::ranges::count(comm::environment_of(process.parent), mark) == 0) return process;
  }
  return {};
}

Origin origin_of(const Launch& launch, pid_t worker) {
  // Each launch of an agent has a folder of its own, in which each attempt has one.
  const std::string errors = comm::environment_value("TORCHELASTIC_ERROR_FILE");
  const std::size_t attempt = errors.rfind("/attempt_");
  comm::Hash job;
  job.add(comm::environment_value("TORCHELASTIC_RUN_ID")).add(attempt == errors.npos ? "" : errors.substr(0, attempt));
  // A worker's own arguments change when it is restarted by multiprocessing.
  if (worker != getpid()) {
    for (const std::string& argument : comm::arguments_of(getpid())) job.add(argument);
  }
  return {std::to_string(job.value()), unique_name_of(worker), launch.local_rank, launch.attempt};
}

/// torchrun's agents restart every rank. The keeper lasts as long as its host's agent. It must never be destroyed,
/// because it is called at the exit.
class UnderTorchrun final : public Recovery {
 public:
  UnderTorchrun(Session& session, const Launch& launch, const comm::ProcessStatus& worker)
      : keeper_("agent/" + unique_name_of(worker.parent) + host_suffix(), worker.parent,
                {.member = launch.rank, .origin = origin_of(launch, worker.id)}) {
    session.loss = keeper_.welcome().loss;
    if (session.loss.what.empty() && launch.attempt > 0 && keeper_.welcome().is_first) {
      session.loss = {"the ranks were restarted, and a host's keeper is new", monotonic_now()};
    }
    on_exit([](int status, void* self) { static_cast<UnderTorchrun*>(self)->note_exit(status); }, this);
  }

  Action begin() override {
    note_groups_made();
    return Action::Run;
  }
  Action fail(const Failure& failure) override {
    keeper_.send(protocol::Leave{failure.summary()});
    return Action::Rethrow;
  }
  Action finish() override {
    keeper_.send(protocol::AtWork{false});
    return Action::Done;
  }
  void note_groups_made() override {
    note_step();
    keeper_.send(protocol::AtWork{true});
  }
  /// No thread listens here.
  void note_step() override {
    if (!keeper_.has_ended()) keeper_.listen(0ms);
  }
  bool can_restore() const override { return true; }
  KeeperClient* keeper() override { return &keeper_; }

 private:
  void note_exit(int status) {
    if (status == 0 && owner_.is_this_process()) keeper_.send(protocol::Leave{});
  }

  KeeperClient keeper_;
  comm::OwnerProcess owner_;
};

/// `shoal run` is the keeper of the job's only host, and may have spares.
std::unique_ptr<Recovery> under_shoal_run(Session& session, const std::string& address, Descriptor socket) {
  protocol::Hello hello;
  if (std::getenv("RANK") != nullptr) {
    hello.member = read_launch().rank;
  } else if (can_fork(socket.get())) {
    const std::optional<std::int64_t> fork_id = fork_spares(socket, session.hooks.fork ? session.hooks.fork : ::fork);
    if (!fork_id) return nullptr;
    hello.fork_id = *fork_id;
    socket = protocol::dial(address);
  }
  // A spare that was forked has no other tie to the launcher.
  auto keeper = std::make_unique<KeeperClient>(address, std::move(socket), hello);
  return std::make_unique<Regrouping>(session, std::move(keeper), hello.member, /*vote_poll=*/-1ms);
}

/// Under Slurm and mpirun, the ranks start their keepers, and their hosts vote.
class AmongRanks final : public Regrouping {
 public:
  AmongRanks(Session& session, const Launch& launch)
      : Regrouping(session, join_keeper(launch), launch.rank, /*vote_poll=*/500ms) {
    launch_ = launch;
  }

  Action begin() override {
    if (election_) return Regrouping::begin();
    // Such a keeper does not know how many ranks it has, until all have met.
    const comm::SideChannel channel = backend::open_side_channel(launch_);
    stores_ = StoreHost(channel);
    hosts_ = election_ =
        std::make_shared<Election>(launch_, channel, keeper_->welcome().identity, stores_.open_candidate());
    const protocol::Message answer = arrive(protocol::Reason::Start, 0, backend::latest_timeout());
    if (const auto* stop = std::get_if<protocol::Stop>(&answer)) keeper_->give_up(stop->why);
    const std::optional<Action> action = take_rank(election_->first_members());
    const Loss& loss = std::get<protocol::Proceed>(answer).loss;
    session_.loss.add(loss);
    return action && loss.what.empty() ? *action : regroup(protocol::Reason::Fault, backend::latest_timeout());
  }

 private:
  static std::unique_ptr<KeeperClient> join_keeper(const Launch& launch) {
    // A job may outlive its store, whose address can then be another's.
    const auto store = open_store(launch, comm::GroupOptions().timeout);
    if (std::uint64_t job = 0; launch.rank == 0) {
      comm::fill_random(&job, sizeof job);
      store->set("job", std::to_string(job));
    }
    const std::string address = "job/" + store->get_to_str("job") + host_suffix();
    return std::make_unique<KeeperClient>(address, /*launcher=*/0, protocol::Hello{launch.rank});
  }

  bool wait_for_other_hosts() override {
    aborter_.disarm();
    return election_->finish(members_, backend::latest_timeout(), [this] { return keeper_->has_news(); });
  }

  std::shared_ptr<Election> election_;
};

}  // namespace

bool launcher_restarts_ranks() { return !comm::environment_value(kTorchrunMark).empty(); }

std::unique_ptr<Recovery> choose_recovery(Session& session) {
  if (launcher_restarts_ranks()) return std::make_unique<UnderTorchrun>(session, read_launch(), find_worker());
  for (const comm::ProcessStatus& process : comm::ancestry_of(getppid())) {
    const std::string address = launcher_address(process.id);
    if (Descriptor socket = protocol::dial(address)) return under_shoal_run(session, address, std::move(socket));
  }
  const Launch launch = read_launch();
  return launch.size == 1 ? std::make_unique<Recovery>() : std::make_unique<AmongRanks>(session, launch);
}

}  // namespace shoal::survival
