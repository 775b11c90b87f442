#include "fsdp/model/parameter_group.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "fsdp/runtime/agreement.hpp"
#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/storages.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/schedule/schedule.hpp"
#include "fsdp/unit/interleaving.hpp"

namespace shoal::fsdp {
namespace {

void accompany(const std::shared_ptr<ScheduledUnit>& leader, const std::shared_ptr<ScheduledUnit>& companion) {
  companion->parent = leader;
  companion->is_companion = true;
  leader->companions.push_back(companion);
}

/// Runs `action`, which may write the shards, between passes.
template <typename Action>
void with_shards(ScheduledUnit& unit, const Action& action) {
  if (const auto schedule = unit.schedule.lock()) schedule->prepare_for_writes(unit);
  const PlainOps plain;
  unit.encode();
  const CurrentShards current(unit);
  action();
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

std::vector<at::Tensor> copy_whole(const UnitState& unit) {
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

std::vector<at::Tensor> decode(const ParameterGroup& group, const std::vector<at::Tensor>& joined, bool for_passes) {
  std::vector<at::Tensor> whole;
  auto next = joined.begin();
  for (const auto& codec : group.payloads->codecs) {
    const auto first = std::exchange(next, next + static_cast<std::ptrdiff_t>(group.payload_counts[whole.size()]));
    whole.push_back(codec->decode({first, next}, for_passes));
  }
  return whole;
}

}  // namespace

std::vector<ParameterGroup> make_parameter_groups(const std::string& name, const std::vector<Parameter>& parameters,
                                                  const UnitGroups& own, const UnitOptions& options,
                                                  const std::shared_ptr<AllControls>& controls) {
  struct Plan {
    UnitGroups groups;
    bool has_codecs = false;
    std::vector<std::size_t> places;
    std::vector<Parameter> parameters;
  };
  std::vector<Plan> plans{{own}};
  for (std::size_t place = 0; place < parameters.size(); ++place) {
    const Plan wanted{parameters[place].groups.value_or(own), parameters[place].codec != nullptr};
    auto plan = std::ranges::find_if(plans, [&](const Plan& each) {
      return same_groups(each.groups, wanted.groups) && each.has_codecs == wanted.has_codecs;
    });
    if (plan == plans.end()) plan = plans.insert(plan, wanted);
    plan->places.push_back(place);
    plan->parameters.push_back(parameters[place]);
  }
  std::vector<ParameterGroup> made;
  for (const Plan& plan : plans) {
    UnitOptions settings = options;
    settings.writes_weights &= !plan.has_codecs;
    made.push_back(
        {std::make_shared<ScheduledUnit>(name, plan.parameters, plan.groups, settings, controls), plan.places});
    if (made.size() > 1) accompany(made.front().state, made.back().state);
  }
  return made;
}

void ParameterGroup::start_codecs() {
  if (!has_codecs() || payloads) return;
  const PlainOps plain;
  // The codecs read the shards that the model holds now.
  const CurrentShards current(*state);
  std::vector<Parameter> described;
  std::vector<std::uint64_t> sizes;
  payload_counts.clear();
  for (const WholeParameter& whole : state->parameters) {
    const std::vector<at::Tensor> own = whole.description().codec->encode();
    std::vector<std::int64_t> extents;
    for (const at::Tensor& rows : own) {
      const at::Tensor joined =
          at::empty({rows.size(0), rows.size(1) * state->mesh.shard_size()}, rows.options().device(c10::kMeta));
      described.push_back({.names = {whole.name()}, .tensor = joined, .keep_dtype = true, .dim = 1});
      extents.insert(extents.end(), {rows.size(0), static_cast<std::int64_t>(rows.nbytes())});
    }
    sizes.push_back(digest_of(extents.data(), extents.size() * sizeof(std::int64_t)));
    payload_counts.push_back(own.size());
  }
  if (const auto odd = first_difference(sizes, state->mesh.axes(), state->device, "compare the sizes of payloads")) {
    throw std::invalid_argument(c10::str(
        "fsdp_pre_all_gather of parameter ", state->parameters[*odd].name(), " returned ",
        "tensors of different sizes on different ranks. It must pad a shard that has fewer rows than the first."));
  }

  ParameterGroup started = *this;
  started.payloads =
      std::make_shared<ScheduledUnit>(state->name, described, state->mesh, state->options, state->shared_controls);
  for (const WholeParameter& whole : state->parameters) started.payloads->codecs.push_back(whole.description().codec);
  // A subclass is built around payloads that have their data.
  const auto alone = std::make_shared<Schedule>(std::vector{started.payloads}, Calls::EachUnit);
  alone->start();
  alone->unshard(*started.payloads, /*async=*/false);
  std::vector<at::Tensor> joined(described.size());
  std::ranges::transform(described, joined.begin(), &Parameter::tensor);
  const std::vector<at::Tensor> whole = decode(started, joined, /*for_passes=*/true);
  alone->reshard(*started.payloads);
  for (std::size_t index = 0; index < whole.size(); ++index) state->parameters[index].set_wrapper(whole[index]);
  payloads = started.payloads;
  accompany(state->parent.lock(), payloads);
}

std::vector<at::Tensor> ParameterGroup::gather_whole() const {
  ScheduledUnit& unit = has_codecs() ? *payloads : *state;
  std::vector<at::Tensor> copies;
  with_shards(unit, [&] {
    if (unit.phase != Phase::Summoned) take_in_changes(unit);
    copies = copy_whole(unit);
  });
  return has_codecs() ? decode(*this, copies, /*for_passes=*/false) : copies;
}

void ParameterGroup::take_back(const std::vector<at::Tensor>& whole, bool write_back) const {
  with_shards(*state, [&] { take_back_copies(*state, whole, write_back); });
}

void ParameterGroup::agree_on_values() const {
  if (has_codecs()) return;
  ScheduledUnit& unit = *state;
  with_shards(unit, [&] {
    take_in_changes(unit);
    Collectives collectives(unit.device);
    for (std::size_t piece = 0; piece < unit.store.shards().size(); ++piece) {
      const Piece& place = unit.store.layout().pieces[piece];
      const Parameter& first = unit.parameters[place.parameters.front()].description();
      if (!place.copied() && unit.mesh.replica_count() == 1 && !first.outer) continue;
      const at::Tensor values = unit.store.block(piece).to(unit.device);
      // Units have numbers of their own along the other axes, so the label cannot be the unit's.
      const std::string label =
          c10::str("agree on '", first.names.front(), "' of shape ", c10::IntArrayRef(place.shape));
      collectives.broadcast(place.copied() ? unit.mesh : UnitGroups{.replicas = unit.mesh.replicas}, label, values);
      for (const std::size_t axis : first.outer ? first.outer->axes : std::vector<std::size_t>()) {
        const TensorSpec& spec = first.outer->spec;
        if (spec.placements()[axis].is_replicate())
          collectives.broadcast({.shard = spec.mesh().axes()[axis].group}, label, values);
      }
      unit.store.block(piece).copy_(values);
    }
    unit.store.update_shards();
  });
}

void ParameterGroup::scatter(const std::vector<at::Tensor>& own, std::vector<at::Tensor>& all) const {
  for (std::size_t index = 0; index < own.size(); ++index) all[parameters[index]] = own[index];
}

std::vector<at::Tensor> ParameterGroup::select(const std::vector<at::Tensor>& all) const {
  std::vector<at::Tensor> own(parameters.size());
  std::ranges::transform(parameters, own.begin(), [&](std::size_t parameter) { return all.at(parameter); });
  return own;
}

}  // namespace shoal::fsdp
