#include "fsdp/model/unit.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <utility>

#include "fsdp/runtime/storages.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/schedule/schedule.hpp"
#include "fsdp/unit/settings.hpp"

namespace shoal::fsdp {

Unit::Unit(UnitDescription description)
    : name_(std::move(description.name)),
      options_(description.options),
      controls_(std::make_shared<AllControls>(options_)),
      make_adapter_(std::move(description.make_adapter)) {
  const PlainOps plain;
  check_unit(description.parameters, options_);
  options_.device = compute_device(description.parameters, options_);
  std::vector<at::Tensor> originals;
  for (const Parameter& each : description.parameters) originals.push_back(each.tensor.variable_data());
  make_groups(description.parameters, description.groups);
  for (std::size_t parameter = 0; parameter < originals.size(); ++parameter) {
    const auto [group, index] = parameters_[parameter];
    find_overlaps({groups_[group].state, index}, originals[parameter], overlaps_);
  }
}

void Unit::make_groups(const std::vector<Parameter>& parameters, const UnitGroups& own) {
  groups_ = make_parameter_groups(name_, parameters, own, options_, controls_);
  parameters_.resize(parameters.size());
  std::map<std::size_t, Member> by_first_parameter;
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    const std::vector<std::size_t>& members = groups_[group].parameters;
    const std::vector<Piece>& pieces = groups_[group].state->store.layout().pieces;
    for (std::size_t index = 0; index < members.size(); ++index) parameters_[members[index]] = {group, index};
    for (std::size_t piece = 0; piece < pieces.size(); ++piece) {
      by_first_parameter[members[pieces[piece].parameters.front()]] = {group, piece};
    }
  }
  shards_.clear();
  std::vector<std::vector<std::size_t>> shards_of_group(groups_.size());
  for (const auto& [first, shard] : by_first_parameter) {
    shards_of_group[shard.group].push_back(shards_.size());
    shards_.push_back(shard);
  }
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    ScheduledUnit& state = *groups_[group].state;
    if (make_adapter_) {
      state.adapter = make_adapter_(groups_[group].parameters, shards_of_group[group]);
    } else {
      for (Shard& shard : state.store.shards()) shard.local = shard.parameter;
    }
    state.rest();
  }
}

void Unit::set_codecs(const std::map<std::size_t, std::shared_ptr<Codec>>& codecs) {
  const PlainOps plain;
  std::vector<Parameter> parameters;
  for (const Member member : parameters_) {
    ScheduledUnit& state = state_of(member);
    const CurrentShards current(state);
    const WholeParameter& whole = state.parameters[member.index];
    Parameter& again = parameters.emplace_back(whole.description());
    const bool trains = whole.tensor().requires_grad();
    const auto dtype = state.shard_of(member.index).local.scalar_type();
    repoint(again.tensor, at::empty(whole.values().sizes(), at::TensorOptions(c10::kMeta).dtype(dtype)));
    again.tensor.set_requires_grad(trains);
    again.groups = state.mesh;
    if (const auto codec = codecs.find(parameters.size() - 1); codec != codecs.end()) {
      again.codec = codec->second;
      state.store.blank_shard(member.index);  // The shard moves out, so the old memory can go.
    }
    if (again.codec) again.wrapper.reset();
  }
  make_groups(parameters, UnitGroups(leader().mesh));
}

void Unit::contain(const std::shared_ptr<Unit>& child) {
  children_.push_back(child);
  child->is_outermost_ = false;
}

void Unit::set_prefetch(Direction direction, const List& next) {
  prefetches_[direction].assign(next.begin(), next.end());
  link();
}

Unit::List Unit::prefetched(Direction direction) const {
  List next;
  if (!prefetches_.contains(direction)) return next;
  for (const auto& link : prefetches_.at(direction)) {
    if (auto unit = link.lock()) next.push_back(std::move(unit));
  }
  return next;
}

void Unit::link() const {
  const auto leaders = [](const List& units) {
    ScheduledUnit::Links links;
    for (const auto& unit : units) links.push_back(unit->groups_.front().state);
    return links;
  };
  for (const auto& child : children_) child->leader().parent = groups_.front().state;
  leader().has_children = !children_.empty();
  leader().borrowed = leaders(lenders_);
  leader().forward_prefetch = leaders(prefetched(Direction::Forward));
  leader().backward_prefetch = leaders(prefetched(Direction::Backward));
}

std::vector<std::shared_ptr<ScheduledUnit>> Unit::states() const {
  std::vector<std::shared_ptr<ScheduledUnit>> all;
  for (const ParameterGroup& group : groups_) {
    all.push_back(group.state);
    if (group.payloads) all.push_back(group.payloads);
  }
  return all;
}

void Unit::rename(std::string name, const std::vector<std::vector<std::string>>& parameter_names) {
  name_ = std::move(name);
  for (const ParameterGroup& group : groups_) {
    std::vector<std::vector<std::string>> names;
    for (const std::size_t parameter : group.parameters) names.push_back(parameter_names.at(parameter));
    group.state->rename(name_, std::move(names));
  }
}

void Unit::set_requires_gradient_sync(bool sync) const {
  controls_->requires_gradient_sync = sync;
  controls_->requires_all_reduce |= sync;
}

void Unit::set_scatter_group(const Group& shard, const std::optional<Group>& scatter) const {
  for (const auto& state : states()) {
    if (state->mesh.shard && state->mesh.shard->backend() == shard.backend()) state->mesh.scatter = scatter;
  }
}

const at::Tensor& Unit::whole(std::size_t parameter) const {
  const Member member = parameters_.at(parameter);
  return state_of(member).parameters[member.index].tensor();
}

const Shard& Unit::shard(std::size_t index) const {
  return state_of(shards_.at(index)).store.shards()[shards_[index].index];
}

std::vector<std::size_t> Unit::parameters_in(std::size_t shard) const {
  const Member member = shards_.at(shard);
  std::vector<std::size_t> parameters = state_of(member).store.layout().pieces[member.index].parameters;
  for (std::size_t& parameter : parameters) parameter = groups_[member.group].parameters[parameter];
  return parameters;
}

std::int64_t Unit::flat_numel(std::size_t shard) const {
  return state_of(shards_.at(shard)).store.layout().pieces[shards_[shard].index].numel;
}

at::Tensor Unit::blank_shard(std::size_t shard) const {
  ShardStore& store = state_of(shards_.at(shard)).store;
  return store.has_values() ? store.blank_shard(shards_[shard].index) : at::Tensor();
}

void Unit::release_memory() const {
  const PlainOps plain;
  for (const auto& state : states()) {
    if (state->phase != Phase::Resting) continue;
    const CurrentShards current(*state);
    if (!state->store.needs_new_blocks()) continue;
    state->end_weights();
    state->gradients.disown_buffers();
    state->store.release();
    if (const auto schedule = state->schedule.lock()) schedule->context().trim_buffers();
  }
}

void Unit::count_writes(std::size_t shard, const at::Tensor& alias) const {
  state_of(shards_.at(shard)).count_writes(shards_[shard].index, alias);
}

void Unit::expect_gradient(std::size_t parameter) const {
  state_of(parameters_.at(parameter)).gradients.unreduced = true;
}

void Unit::discard_unsynced_gradients() const {
  if (inside_backward()) return;
  const PlainOps plain;
  for (const ParameterGroup& group : groups_) {
    const CurrentShards current(*group.state);
    group.state->decoys.without([&] { group.state->gradients.discard(); });
  }
}

void Unit::for_each_piece(const std::vector<std::size_t>& parameters, PieceAction action) const {
  if (inside_backward() || is_summoned()) return;
  std::map<std::size_t, std::map<std::size_t, std::vector<std::size_t>>> by_group_and_piece;
  for (const std::size_t parameter : parameters) {
    const Member member = parameters_.at(parameter);
    const std::size_t piece = state_of(member).store.layout().locations[member.index].piece;
    by_group_and_piece[member.group][piece].push_back(member.index);
  }
  const PlainOps plain;
  for (const auto& entry : by_group_and_piece) {
    ScheduledUnit& state = *groups_[entry.first].state;
    const CurrentShards current(state);
    state.decoys.without([&] {
      for (const auto& [piece, members] : entry.second) action(state.gradients, piece, members);
    });
  }
}

void Unit::zero_unsynced_gradients(const std::vector<std::size_t>& parameters, bool set_to_none) const {
  for_each_piece(parameters, [&](Gradients& gradients, std::size_t piece, const std::vector<std::size_t>& members) {
    gradients.drop_unsynced(piece, members, set_to_none);
  });
}

void Unit::zero_gradients(const std::vector<std::size_t>& parameters, bool set_to_none) const {
  for_each_piece(parameters, [&](Gradients& gradients, std::size_t piece, const std::vector<std::size_t>& members) {
    set_to_none ? gradients.clear(piece, members) : gradients.zero(piece, members);
  });
  for (const std::size_t each : parameters) state_of(parameters_[each]).decoys.hide(parameters_[each].index);
}

void Unit::open_gradient(std::size_t parameter) const {
  state_of(parameters_.at(parameter)).decoys.open(parameters_[parameter].index);
}

bool Unit::has_unsynced_gradients() const {
  return std::ranges::any_of(groups_, [](const auto& group) { return group.state->gradients.has_unsynced(); });
}

int Unit::shared_groups() const {
  return static_cast<int>(std::ranges::count_if(groups_, [](const ParameterGroup& group) {
    return group.state->store.sharing() == Sharing::Host && !group.state->needs_gathering();
  }));
}

bool Unit::is_running() const {
  return std::ranges::any_of(groups_, [](const auto& group) { return group.state->phase == Phase::Running; });
}

bool Unit::is_summoned() const { return leader().phase == Phase::Summoned; }

bool Unit::reshards_after_forward() const { return leader().reshards_after_forward(); }

void Unit::unshard(bool async) const {
  const auto schedule = leader().schedule.lock();
  TORCH_CHECK(schedule, "No root runs ", leader().title(), ".");
  for (const auto& state : states()) schedule->unshard(*state, async);
}

bool Unit::is_unsharded() const { return leader().retention != Retention::None; }

void Unit::put_shards_back() const {
  for (const auto& state : states()) {
    if (const auto schedule = state->schedule.lock()) schedule->put_shards_back(*state);
  }
}

void Unit::reshard() const {
  for (const auto& state : states()) {
    if (const auto schedule = state->schedule.lock()) schedule->reshard(*state);
  }
}

std::vector<at::Tensor> Unit::gather_whole() const {
  std::vector<at::Tensor> whole(parameters_.size());
  for (const ParameterGroup& group : groups_) {
    if (!group.has_codecs()) group.scatter(group.gather_whole(), whole);
  }
  return whole;
}

void Unit::agree_on_values() const { std::ranges::for_each(groups_, &ParameterGroup::agree_on_values); }

void Unit::list_groups(std::vector<Group>& groups) const {
  for (const ParameterGroup& group : groups_) {
    for (const Group& axis : group.state->mesh.axes()) add_group(groups, axis);
    for (const WholeParameter& whole : group.state->parameters) {
      const std::optional<OuterSpec>& outer = whole.description().outer;
      if (!outer) continue;
      for (const std::size_t axis : outer->axes) add_group(groups, outer->spec.mesh().axes()[axis].group);
    }
  }
}

}  // namespace shoal::fsdp
