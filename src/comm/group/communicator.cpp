#include "shoal/comm/communicator.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <stdexcept>
#include <utility>

#include "comm/group/call_queue.hpp"
#include "comm/group/forming.hpp"
#include "comm/group/point_to_point.hpp"
#include "comm/group/shared_regions.hpp"
#include "comm/hash.hpp"
#include "comm/net/cores.hpp"
#include "comm/net/wording.hpp"
#include "comm/os/limits.hpp"

namespace shoal::comm {

class Communicator::Impl : public std::enable_shared_from_this<Impl> {
 public:
  Impl(std::shared_ptr<Fabric> shared, Members who, const GroupOptions& options, bool made_by_split)
      : fabric(std::move(shared)),
        members(with_options(std::move(who), options)),
        eager(options.eager),
        made_by_split(made_by_split),
        timeout(checked_timeout(options.timeout)),
        health(fabric->settings, fabric->monitor, *fabric->all_monitors, members),
        executor(*fabric, health),
        queue(executor, health),
        point_to_point(fabric->messenger, health) {
    if (members.subgroup != 0)
      fabric->monitor.declare({members.subgroup, members.context, members.my_name(), members.names});
    if (fabric->roster.flaw) health.fail(*fabric->roster.flaw);
    if (!eager) return;
    CallPlan plan;
    make_plan(plan, CallKind::Connect, {});
    queue.run(plan, timeout);
  }

  static std::shared_ptr<Impl> of_everyone(std::shared_ptr<Fabric> fabric, const GroupOptions& options) {
    const Settings& settings = fabric->settings;
    Members everyone{kFirstContext, settings.rank, std::vector<int>(settings.size), settings.names};
    std::iota(everyone.ranks.begin(), everyone.ranks.end(), 0);
    return std::make_shared<Impl>(std::move(fabric), std::move(everyone), options, false);
  }

  ~Impl() {
    fabric->messenger.forget(members.context);
    fabric->attachments.forget(members.context);
  }

  bool is_usable() const { return fabric->owner_process.is_this_process(); }

  /// Every call that involves other ranks comes through here.
  Impl& checked() {
    if (!is_usable()) throw std::logic_error("a forked child cannot use its parent's group");
    return *this;
  }

  std::shared_ptr<std::byte> noted(std::shared_ptr<std::byte> block, std::size_t bytes) const {
    if (const auto& libfabric = fabric->roster.endpoints.libfabric; libfabric && is_usable())
      libfabric->note_memory(block, bytes);
    return block;
  }

  Milliseconds timeout_of(const CallOptions& options) const {
    return options.timeout ? checked_timeout(*options.timeout) : timeout.load();
  }

  void plan_call(CallPlan& plan, const Collective& collective, const CallOptions& options) {
    make_plan(plan, collective, options.label, members);
    if (plan.signature.kind == CallKind::AllGatherShared) plan.signature.layout = regions.digest_of(plan.inputs.all());
  }

  std::shared_ptr<Request::State> make_request(ProgressEngine& engine, Completion completion) {
    const auto self = shared_from_this();
    return std::make_shared<Request::State>(std::shared_ptr<Health>(self, &health),
                                            std::shared_ptr<ProgressEngine>(self, &engine), std::move(completion));
  }

  Request start_message(MessageCall call, const CallOptions& options, Completion completion) {
    if (call.tag < 0) throw std::invalid_argument("a tag must not be negative");
    call.label = options.label;
    call.timeout = timeout_of(options);
    call.timed_from_start = options.timeout.has_value();
    const auto request = make_request(point_to_point, std::move(completion));
    // The completion may run here, and may destroy the communicator.
    const auto alive = shared_from_this();
    point_to_point.start(std::move(call), request);
    return Request(request);
  }

  /// Members find the same context without talking, since each counts the splits with these members that it has made.
  Members subgroup(const std::vector<int>& chosen, const std::string& name) {
    Members sub{.me = static_cast<int>(std::ranges::find(chosen, members.me) - chosen.begin())};
    if (sub.me == std::ssize(chosen)) throw std::invalid_argument("only a subgroup's members may call split");
    if (std::set(chosen.begin(), chosen.end()).size() != chosen.size())
      throw std::invalid_argument("a subgroup lists a rank twice");
    Hash hash;
    for (const int member : chosen) {
      check_member(member, members, "subgroup's member");
      sub.ranks.push_back(members.ranks[member]);
      sub.names.push_back(members.names[member]);
      hash.add(member);
    }
    if (!name.empty()) sub.subgroup = Hash().add(members.context).add(name).value();
    const std::lock_guard lock(splits_mutex_);
    const std::uint64_t earlier = splits_[hash.value()]++;
    sub.context = hash.add(members.context).add(earlier).value();
    return sub;
  }

  const std::shared_ptr<Fabric> fabric;
  const Members members;
  const bool eager;
  const bool made_by_split;
  std::atomic<Milliseconds> timeout;
  Health health;
  Executor executor;
  CallQueue queue;
  PointToPoint point_to_point;
  SharedRegions regions;

 private:
  static Members with_options(Members who, const GroupOptions& options) {
    who.permissive = options.permissive;
    return who;
  }

  std::mutex splits_mutex_;
  std::map<std::uint64_t, std::uint64_t> splits_;
};

Communicator::Communicator(Store& store, int rank, int size, const Options& options) {
  auto fabric = Fabric::create(store, Settings(rank, size, options), checked_timeout(options.group.timeout),
                               std::make_shared<MonitorSet>(), [](int /*awaited*/) {});
  impl_ = Impl::of_everyone(std::move(fabric), options.group);
}

Communicator::Communicator(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

Communicator::~Communicator() {
  if (impl_->is_usable()) {
    impl_->queue.close();
    impl_->point_to_point.close();
  } else {
    // The threads that teardown would join and the locks that it would take belong to the parent.
    static auto* const abandoned = new std::vector<std::shared_ptr<Impl>>;
    const std::lock_guard lock(process_mutex());
    abandoned->push_back(impl_);
  }
}

int Communicator::rank() const { return impl_->members.me; }

int Communicator::size() const { return impl_->members.size(); }

void Communicator::run(const Collective& collective, const CallOptions& options) {
  // Taken and put back, so that a steady call allocates nothing and a nested one, from a callback, does no harm.
  thread_local std::unique_ptr<CallPlan> spare;
  std::unique_ptr<CallPlan> plan = spare ? std::move(spare) : std::make_unique<CallPlan>();
  Impl& impl = impl_->checked();
  impl.plan_call(*plan, collective, options);
  impl.queue.run(*plan, impl.timeout_of(options));
  spare = std::move(plan);
}

Request Communicator::start(const Collective& collective, const CallOptions& options, Completion completion) {
  // The completion may destroy this communicator on the progress thread before the queue has returned.
  const std::shared_ptr<Impl> impl = impl_;
  CallPlan plan;
  impl->checked().plan_call(plan, collective, options);
  const auto request = impl->make_request(impl->queue, std::move(completion));
  impl->queue.start(std::move(plan), impl->timeout_of(options), request);
  return Request(request);
}

Request Communicator::send(ConstBlock data, DataType type, int destination, int tag, const CallOptions& options,
                           Completion completion) {
  check_member(destination, impl_->members, "destination");
  return impl_->checked().start_message({true, destination, tag, type, checked_extent(data.data, data.count, type)},
                                        options, std::move(completion));
}

Request Communicator::receive(Block data, DataType type, int source, int tag, const CallOptions& options,
                              Completion completion) {
  static_assert(kAnySource == Situation::kAnyone);
  if (source != kAnySource) check_member(source, impl_->members, "source");
  return impl_->checked().start_message({false, source, tag, type, checked_extent(data.data, data.count, type)},
                                        options, std::move(completion));
}

std::shared_ptr<std::byte> Communicator::allocate(std::size_t bytes) {
  return impl_->noted(impl_->fabric->arena->allocate(bytes), bytes);
}

std::shared_ptr<std::byte> Communicator::allocate_shared(std::size_t bytes, const CallOptions& options) {
  Impl& impl = impl_->checked();
  CallPlan plan;
  make_plan(plan, CallKind::AllocateShared, options.label);
  plan.signature.count = bytes;
  const std::shared_ptr<Mapping> region = impl.queue.run(plan, impl.timeout_of(options));
  impl.regions.add(plan.signature.number, region);
  return impl.noted({region, region->data()}, bytes);
}

std::size_t Communicator::memory_share() const {
  const Topology& topology = impl_->executor.topology();
  const std::size_t here = topology.members_on(topology.host_of(rank())).size();
  return memory_limit() / std::max(impl_->fabric->ranks_on_machine, here) * here;
}

std::unique_ptr<Communicator> Communicator::split(const std::vector<int>& members, const GroupOptions& options) {
  checked_timeout(options.timeout);
  auto impl = std::make_shared<Impl>(impl_->fabric, impl_->checked().subgroup(members, options.name), options, true);
  return std::unique_ptr<Communicator>(new Communicator(std::move(impl)));
}

std::unique_ptr<Communicator> Communicator::split(const std::vector<int>& members, Store& store, Options options) {
  const Milliseconds timeout = checked_timeout(options.group.timeout);
  if (!options.names.empty()) throw std::invalid_argument("a subgroup's ranks keep their names, so pass none");
  Members chosen = impl_->checked().subgroup(members, options.group.name);
  options.names = chosen.names;
  Settings settings(chosen.me, chosen.size(), options, &impl_->fabric->settings);
  settings.spare_cores = spare_cores(impl_->fabric->roster.cards, impl_->fabric->roster.rank);
  Impl stand_in(impl_->fabric, std::move(chosen), {}, true);
  auto fabric = form_subgroup(stand_in.health, impl_->fabric->all_monitors, store, std::move(settings), timeout);
  fabric->ranks_on_machine = impl_->fabric->ranks_on_machine;
  return std::unique_ptr<Communicator>(new Communicator(Impl::of_everyone(std::move(fabric), options.group)));
}

void Communicator::abort(const std::string& reason) {
  if (!impl_->is_usable()) return;
  // A death that is already known is the likelier cause, and keeps the blame.
  if (const auto known = impl_->health.error()) {
    impl_->health.note_raised(impl_->health.fail({known->kind(), known->what(), known->culprits()}));
    return;
  }
  const int name = impl_->members.my_name();
  impl_->health.fail(
      {ErrorKind::Aborted, rank_text(name) + " aborted the group" + (reason.empty() ? "" : "\n" + reason), {name}});
}

std::optional<Error> Communicator::error() const { return impl_->checked().health.error(); }

std::vector<int> Communicator::lost() const {
  std::vector<int> lost;
  std::vector<int> names;
  for (int member = 0; member < size(); ++member) {
    if (!impl_->checked().fabric->monitor.is_gone(impl_->members.ranks[member])) continue;
    lost.push_back(member);
    names.push_back(impl_->members.names[member]);
  }
  impl_->fabric->all_monitors->learn(names);
  return lost;
}

void Communicator::set_timeout(std::chrono::milliseconds timeout) { impl_->timeout = checked_timeout(timeout); }

std::uint64_t Communicator::calls() const { return impl_->queue.issued() - (impl_->eager ? 1 : 0); }

Description Communicator::describe() const {
  Impl& impl = impl_->checked();
  const Topology& topology = impl.executor.topology();
  Description description{.connected = impl.queue.issued() > 0,
                          .made_by_split = impl.made_by_split,
                          .instruction_set = impl.fabric->settings.kernels->name,
                          .connections = impl.fabric->messenger.connections()};
  for (int member = 0; member < size(); ++member) {
    const Card& card = impl.fabric->roster.cards[impl.members.ranks[member]];
    description.members.push_back(
        {impl.members.names[member], topology.host_of(member), card.address.to_string(), card.machine});
  }
  if (topology.hosts() < size()) description.transports.emplace_back("shm");
  const Roster& roster = impl.fabric->roster;
  if (topology.hosts() > 1) description.transports.emplace_back(roster.endpoints.libfabric ? "libfabric" : "tcp");
  if (roster.endpoints.libfabric) description.provider = roster.cards[roster.rank].libfabric.provider;
  description.links = roster.endpoints.links;
  if (roster.credentials.key) description.encryption = "TLS 1.3";
  return description;
}

}  // namespace shoal::comm
