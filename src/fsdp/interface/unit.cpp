#include "fsdp/interface/unit.hpp"

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <stdexcept>
#include <utility>

#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/storages.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/schedule/schedule.hpp"
#include "fsdp/schedule/scheduled_unit.hpp"
#include "fsdp/unit/interleaving.hpp"
#include "fsdp/unit/own_memory.hpp"

namespace shoal::fsdp {
namespace {

/// Runs `action` with the shards as the model holds them now.
template <typename Action>
void with_refreshed_shards(ScheduledUnit& unit, const Action& action) {
  const PlainOps plain;
  if (unit.phase == Phase::Running) return action();
  unit.adapter->refresh(unit.store.shards());
  const auto rest = c10::make_scope_exit([&] { unit.adapter->rest(unit.store.shards()); });
  action();
}

/// The same, between passes, for an action that may write them.
template <typename Action>
void with_shards(ScheduledUnit& unit, const Action& action) {
  if (const auto schedule = unit.schedule.lock()) schedule->prepare_for_writes(unit);
  with_refreshed_shards(unit, action);
}

/// A collective, outside a pass.
void take_in_changes(ScheduledUnit& unit) {
  unit.notice_changes();
  if (unit.store.is_guarded()) {
    Collectives(unit.device).barrier(*unit.mesh.shard, unit.label("change the weights of"));
    unit.unguard();
  }
  unit.adopt_shards();
}

template <typename Action>
void for_each_piece(ScheduledUnit& unit, const std::vector<std::size_t>& parameters, const Action& action) {
  if (inside_backward() || unit.phase == Phase::Summoned) return;
  std::map<std::size_t, std::vector<std::size_t>> by_piece;
  for (const std::size_t each : parameters) by_piece[unit.store.layout().locations.at(each).piece].push_back(each);
  with_refreshed_shards(unit, [&] {
    unit.decoys.without([&] {
      for (const auto& [piece, members] : by_piece) action(piece, members);
    });
  });
}

std::vector<at::Tensor> copy_whole(const UnitState& unit) {
  TORCH_INTERNAL_ASSERT(unit.store.has_values());
  const Layout& layout = unit.store.layout();
  Collectives collectives(unit.device);
  std::vector<at::Tensor> whole(unit.parameters.size());
  for (std::size_t index = 0; index < layout.pieces.size(); ++index) {
    const Piece& piece = layout.pieces[index];
    const at::Tensor block = unit.store.block(index).to(unit.device);
    at::Tensor blocks = at::empty({piece.block * layout.ranks}, block.options());
    if (layout.ranks > 1 && piece.block > 0) {
      collectives.wait(collectives.all_gather(*unit.mesh.shard, unit.label("copy"), {blocks}, {block}));
    } else {
      blocks.copy_(block);
    }
    if (layout.is_interleaved(index)) {
      const at::Tensor arrived = std::exchange(blocks, at::empty({piece.numel}, block.options()));
      place_shards(layout, index, arrived, blocks);
    }
    for (const std::size_t parameter : piece.parameters) {
      const Location& location = layout.locations[parameter];
      const WholeParameter& original = unit.parameters[parameter];
      whole[parameter] = isolate(elements(blocks, location.offset, location.numel), original.values().sizes());
      whole[parameter].set_requires_grad(original.tensor().requires_grad());
    }
  }
  return whole;
}

void check_summoned_copy(const WholeParameter& original, const at::Tensor& copy, bool write_back) {
  TORCH_CHECK(!copy.defined() || !copy.is_leaf() || !copy.grad().defined(),
              "A backward ran while full parameters were ", "summoned, so '", original.name(), "' lost its gradient.");
  TORCH_CHECK(!write_back || (copy.defined() && copy.sizes() == original.values().sizes()), "Parameter '",
              original.name(), "' changed its shape, or was removed, while full parameters were summoned.");
}

void take_back_copies(ScheduledUnit& unit, const std::vector<at::Tensor>& whole, bool write_back) {
  TORCH_CHECK(whole.size() == unit.parameters.size(), "dismiss takes a tensor for every parameter.");
  for (std::size_t parameter = 0; parameter < whole.size(); ++parameter) {
    check_summoned_copy(unit.parameters[parameter], whole[parameter], write_back);
  }
  const std::optional<std::size_t> changed = unit.take_changed_shard();
  TORCH_CHECK(!changed || !write_back, "The shard of '", name_of(unit.store.shards()[*changed]), "' was changed while ",
              "full parameters were summoned, and writing them back would undo that. Summon them without write-back.");
  for (std::size_t parameter = 0; parameter < whole.size(); ++parameter) {
    const at::Tensor& copy = whole[parameter];
    if (!copy.defined()) continue;
    WholeParameter& original = unit.parameters[parameter];
    if (original.tensor().is_floating_point() || original.tensor().is_complex()) {
      original.tensor().set_requires_grad(copy.requires_grad());
    }
    if (!write_back) continue;
    TORCH_CHECK(copy.dtype() == unit.shard_of(parameter).local.dtype(), "Parameter '", original.name(), "' was cast ",
                "while full parameters were summoned. Cast the model outside that scope.");
    unit.store.write(parameter, copy);
    if (!copy.is_same(original.tensor()) && !copy.is_inference() && copy._version() > 0) original.outdate();
  }
  if (write_back) unit.store.update_shards();
  unit.merge_requires_grad();
}

}  // namespace

Unit::Unit(std::string name, const std::vector<Parameter>& parameters, UnitGroups mesh, const UnitOptions& options,
           const Unit* sibling) {
  const PlainOps plain;
  state_ = std::make_shared<ScheduledUnit>(std::move(name), parameters, std::move(mesh), options,
                                           sibling != nullptr ? sibling->state_.get() : nullptr);
}

Unit::~Unit() = default;

const std::vector<Shard>& Unit::shards() const { return state_->store.shards(); }

at::Tensor Unit::blank_shard(std::size_t shard) { return state_->store.blank_shard(shard); }

void Unit::release_memory() {
  ScheduledUnit& unit = *state_;
  if (unit.phase != Phase::Resting) return;
  with_refreshed_shards(unit, [&] {
    if (!unit.store.needs_new_blocks()) return;
    unit.end_weights();
    unit.gradients.disown_buffers();
    unit.store.release();
    if (const auto schedule = unit.schedule.lock()) schedule->context().trim_buffers();
  });
}

void Unit::count_writes(std::size_t shard, const at::Tensor& alias) { state_->count_writes(shard, alias); }

std::int64_t Unit::flat_numel(std::size_t shard) const { return state_->store.layout().pieces.at(shard).numel; }

const std::vector<std::size_t>& Unit::parameters_in(std::size_t shard) const {
  return state_->store.layout().pieces.at(shard).parameters;
}

void Unit::set_adapter(std::shared_ptr<ModelAdapter> adapter) {
  state_->adapter = std::move(adapter);
  state_->adapter->rest(state_->store.shards());
}

void Unit::use_plain_shards() {
  for (Shard& shard : state_->store.shards()) shard.local = shard.parameter;
}

void Unit::rename(std::string name, std::vector<std::vector<std::string>> parameter_names) {
  state_->rename(std::move(name), std::move(parameter_names));
}

void Unit::contain(const std::shared_ptr<Unit>& child) {
  child->state_->parent = state_;
  state_->has_children = true;
}

void Unit::accompany(const std::shared_ptr<Unit>& companion) {
  companion->state_->parent = state_;
  companion->state_->is_companion = true;
  state_->companions.push_back(companion->state_);
}

void Unit::set_wrapper(std::size_t parameter, at::Tensor wrapper) {
  state_->parameters.at(parameter).set_wrapper(std::move(wrapper));
}

void Unit::borrow(const std::shared_ptr<Unit>& owner) { state_->borrowed.push_back(owner->state_); }

void Unit::set_forward_prefetch(const std::vector<std::shared_ptr<Unit>>& next) {
  state_->forward_prefetch.clear();
  for (const auto& unit : next) state_->forward_prefetch.push_back(unit->state_);
}

void Unit::set_backward_prefetch(const std::vector<std::shared_ptr<Unit>>& next) {
  state_->backward_prefetch.clear();
  for (const auto& unit : next) state_->backward_prefetch.push_back(unit->state_);
}

const std::string& Unit::name() const { return state_->name; }

const UnitOptions& Unit::options() const { return state_->options; }

UnitControls& Unit::controls() { return state_->controls; }

bool Unit::shares_weights() const { return state_->store.sharing() == Sharing::Host && !state_->needs_gathering(); }

bool Unit::is_running() const { return state_->phase == Phase::Running; }

bool Unit::is_unsharded() const { return state_->retention != Retention::None; }

bool Unit::reshards_after_forward() const { return state_->reshards_after_forward(); }

void Unit::unshard(bool async) {
  const auto schedule = state_->schedule.lock();
  TORCH_CHECK(schedule, "No root runs ", state_->title(), ".");
  for (ScheduledUnit* member : state_->party()) schedule->unshard(*member, async);
}

void Unit::put_shards_back() {
  if (const auto schedule = state_->schedule.lock()) schedule->put_shards_back(*state_);
}

void Unit::reshard() {
  for (ScheduledUnit* member : state_->party()) {
    if (const auto schedule = member->schedule.lock()) schedule->reshard(*member);
  }
}

void Unit::set_requires_gradient_sync(bool sync) {
  state_->controls.requires_gradient_sync = sync;
  state_->controls.requires_all_reduce |= sync;
}

void Unit::set_scatter_group(std::optional<Group> group) { state_->mesh.scatter = std::move(group); }

void Unit::set_stands_in(bool stands_in) { state_->stands_in = stands_in; }

void Unit::set_reworks_gradients(bool reworks) { state_->reworks_gradients = reworks; }

void Unit::expect_gradients() { state_->gradients.unreduced = true; }

void Unit::discard_unsynced_gradients() {
  if (inside_backward()) return;
  with_refreshed_shards(*state_, [&] { state_->decoys.without([&] { state_->gradients.discard(); }); });
}

void Unit::zero_unsynced_gradients(const std::vector<std::size_t>& parameters, bool set_to_none) {
  for_each_piece(*state_, parameters, [&](std::size_t piece, const std::vector<std::size_t>& members) {
    state_->gradients.drop_unsynced(piece, members, set_to_none);
  });
}

void Unit::zero_gradients(const std::vector<std::size_t>& parameters, bool set_to_none) {
  Gradients& gradients = state_->gradients;
  for_each_piece(*state_, parameters, [&](std::size_t piece, const std::vector<std::size_t>& members) {
    set_to_none ? gradients.clear(piece, members) : gradients.zero(piece, members);
  });
  state_->decoys.hide(parameters);
}

void Unit::open_gradient(std::size_t parameter) { state_->decoys.open(parameter); }

bool Unit::has_unsynced_gradients() const { return state_->gradients.has_unsynced(); }

const at::Tensor& Unit::whole(std::size_t parameter) const { return state_->parameters.at(parameter).tensor(); }

std::vector<at::Tensor> Unit::gather_whole() {
  std::vector<at::Tensor> copies;
  with_shards(*state_, [&] {
    if (state_->phase != Phase::Summoned) take_in_changes(*state_);
    copies = copy_whole(*state_);
  });
  return copies;
}

std::vector<at::Tensor> Unit::summon() {
  TORCH_CHECK(state_->phase != Phase::Summoned, "The full parameters of ", state_->title(), " are summoned already.");
  std::vector<at::Tensor> copies = gather_whole();
  state_->phase = Phase::Summoned;
  state_->gradients.stash();
  return copies;
}

void Unit::check_has_own_memory(const std::vector<std::shared_ptr<Unit>>& units) const {
  std::vector<const UnitState*> all(units.size());
  std::ranges::transform(units, all.begin(), [](const auto& each) { return each->state_.get(); });
  fsdp::check_has_own_memory(*state_, all, "whole copies of them cannot be written back");
}

void Unit::dismiss(const std::vector<at::Tensor>& whole, bool write_back) {
  ScheduledUnit& unit = *state_;
  unit.phase = Phase::Resting;
  // An adapter may have pointed the whole parameters themselves at the copies.
  const auto restore = [&] {
    unit.decoys.drop();
    unit.forget_writes();
    unit.gradients.unstash();
  };
  try {
    if (!whole.empty()) with_shards(unit, [&] { take_back_copies(unit, whole, write_back); });
  } catch (...) {
    restore();
    throw;
  }
  restore();
}

void Unit::agree_on_values() {
  ScheduledUnit& unit = *state_;
  with_shards(unit, [&] {
    take_in_changes(unit);
    Collectives collectives(unit.device);
    for (std::size_t piece = 0; piece < shards().size(); ++piece) {
      const bool copied = unit.store.layout().pieces[piece].copied();
      if (!copied && unit.mesh.replica_count() == 1) continue;
      const at::Tensor values = unit.store.block(piece).to(unit.device);
      collectives.broadcast(copied ? unit.mesh : UnitGroups{.replicas = unit.mesh.replicas}, unit.label("agree on"),
                            values);
      unit.store.block(piece).copy_(values);
    }
    unit.store.update_shards();
  });
}

}  // namespace shoal::fsdp
