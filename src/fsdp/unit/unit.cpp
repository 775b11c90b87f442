#include "fsdp/unit/unit.hpp"

#include <ATen/ops/empty.h>

#include <stdexcept>
#include <utility>

#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/schedule/schedule.hpp"
#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {
namespace {

/// Takes in the shards between passes, and ends what depends on their old values.
void take_in_shards(UnitState& unit, bool materialize) {
  if (const auto schedule = unit.schedule.lock()) schedule->prepare_for_writes(unit);
  const PlainOps plain;
  try {
    if (materialize) {
      unit.adapter->refresh(unit.store.shards());
      unit.store.materialize();
    }
    unit.adopt_shards();
  } catch (...) {
    unit.adapter->rest(unit.store.shards());
    throw;
  }
  unit.adapter->rest(unit.store.shards());
}

}  // namespace

Unit::Unit(std::string name, std::vector<Parameter> parameters, Mesh mesh, const UnitOptions& options) {
  const PlainOps plain;
  state_ = std::make_shared<UnitState>(std::move(name), std::move(parameters), std::move(mesh), options);
}

Unit::~Unit() = default;

const std::vector<Shard>& Unit::shards() const { return state_->store.shards(); }

std::int64_t Unit::flat_numel(std::size_t shard) const { return state_->store.layout().pieces.at(shard).numel; }

void Unit::refresh() { take_in_shards(*state_, /*materialize=*/false); }

void Unit::set_adapter(std::shared_ptr<ModelAdapter> adapter) { state_->adapter = std::move(adapter); }

void Unit::rename(std::string name, std::vector<std::vector<std::string>> parameter_names) {
  UnitState& unit = *state_;
  TORCH_CHECK(parameter_names.size() == unit.parameters.size(), "rename takes names for every parameter.");
  unit.name = std::move(name);
  for (std::size_t piece = 0; piece < shards().size(); ++piece) {
    auto slice = unit.store.shards()[piece].slices.begin();
    for (const std::size_t parameter : unit.store.layout().pieces[piece].parameters) {
      if (!parameter_names[parameter].empty()) unit.parameters[parameter].names = std::move(parameter_names[parameter]);
      (slice++)->names = unit.parameters[parameter].names;
    }
  }
  unit.write_absence_messages();
}

void Unit::contain(const std::shared_ptr<Unit>& child) {
  child->state_->parent = state_;
  state_->has_children = true;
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

std::vector<at::Tensor> Unit::gather_whole() {
  refresh();
  const PlainOps plain;
  UnitState& unit = *state_;
  const Layout& layout = unit.store.layout();
  Collectives collectives(unit.device);
  std::vector<at::Tensor> whole(unit.parameters.size());
  for (std::size_t index = 0; index < layout.pieces.size(); ++index) {
    const Piece& piece = layout.pieces[index];
    const at::Tensor block = unit.store.block(index).to(unit.device);
    const at::Tensor blocks = at::empty({piece.block * layout.ranks}, block.options());
    if (layout.ranks > 1 && piece.block > 0) {
      collectives.wait(collectives.all_gather(*unit.mesh.shard, unit.label("copy"), {blocks}, {block}));
    } else {
      blocks.copy_(block);
    }
    for (const std::size_t parameter : piece.parameters) {
      const Location& location = layout.locations[parameter];
      whole[parameter] =
          isolate(elements(blocks, location.offset, location.numel), unit.weight_handles[parameter].sizes());
    }
  }
  return whole;
}

void Unit::write_back(const std::vector<at::Tensor>& whole) {
  UnitState& unit = *state_;
  TORCH_CHECK(whole.size() == unit.parameters.size(), "write_back takes a tensor for every parameter.");
  take_in_shards(unit, /*materialize=*/true);
  const PlainOps plain;
  for (std::size_t parameter = 0; parameter < whole.size(); ++parameter) unit.store.write(parameter, whole[parameter]);
}

}  // namespace shoal::fsdp
