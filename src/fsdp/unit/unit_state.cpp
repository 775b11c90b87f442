#include "fsdp/unit/unit_state.hpp"

#include <ATen/ops/full.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/heap.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/settings.hpp"

namespace shoal::fsdp {
namespace {

std::vector<Parameter> checked(std::vector<Parameter> parameters, const UnitOptions& options) {
  check_unit(parameters, options);
  return parameters;
}

/// What must be equal on all ranks for their collectives to mean the same.
std::string describe_unit(const UnitState& unit) {
  std::ostringstream text;
  std::int64_t numel = 0;
  for (const Parameter& parameter : unit.parameters) {
    text << parameter.tensor.sizes() << parameter.tensor.scalar_type() << parameter.tensor.is_meta();
    if (!unit.options.use_orig_params) text << parameter.tensor.requires_grad();
    numel += parameter.tensor.numel();
  }
  text << unit.options.use_orig_params << unit.options.mixed_precision.param_dtype.value_or(c10::kBool);
  constexpr std::size_t digest_range = 100000000;
  return c10::str("shard ", unit.parameters.size(), " parameters of ", numel, " elements (digest of shapes and dtypes ",
                  std::hash<std::string>()(text.str()) % digest_range, ")");
}

std::int64_t agree_on_id(const UnitState& unit) {
  static std::atomic<std::int64_t> last_id = 0;
  const at::Tensor id = at::full({1}, last_id + 1, at::TensorOptions(unit.device).dtype(c10::kLong));
  Collectives(unit.device).all_reduce(unit.mesh, describe_unit(unit), id, c10d::ReduceOp::MAX);
  return last_id = id.item<std::int64_t>();
}

}  // namespace

UnitState::UnitState(std::string unit_name, std::vector<Parameter> unit_parameters, Mesh unit_mesh,
                     const UnitOptions& settings)
    : name(std::move(unit_name)),
      parameters(checked(std::move(unit_parameters), settings)),
      mesh(std::move(unit_mesh)),
      options(settings),
      device(compute_device(parameters, options)),
      id(agree_on_id(*this)),
      store(parameters, mesh, options, device),
      gradients(*this) {
  if (device.is_cpu()) keep_freed_gradients_in_heap();
  options.device = device;
  controls.reshard_after_forward = options.reshard_after_forward;
  if (mesh.reshard && !controls.reshard_after_forward) controls.reshard_after_forward = true;
  Collectives collectives(device);
  for (std::size_t parameter = 0; parameter < parameters.size(); ++parameter) {
    const at::Tensor& tensor = parameters[parameter].tensor;
    if (tensor.is_meta()) continue;
    const at::Tensor values = tensor.detach().to(device).resolve_conj().resolve_neg().contiguous();
    collectives.broadcast(mesh, "broadcast a parameter", values);
    store.write(parameter, values);
  }
  empty_parameters();
}

std::string UnitState::title() const { return unit_title(name); }

std::string UnitState::label(std::string_view action) const {
  return std::string(action) + " " + title() + " #" + std::to_string(id);
}

Adoption UnitState::adopt_shards() {
  adapter->refresh(store.shards());
  const auto& shards = store.shards();
  for (std::size_t piece = 0; weights && piece < shards.size(); ++piece) {
    if (shards[piece].local.dtype() == store.block(piece).dtype()) continue;
    weights->release(/*backward_follows=*/false);
    weights.reset();
  }
  const Adoption adoption = store.adopt();
  if (adoption == Adoption::Retyped) {
    gradients.discard();
    empty_parameters();
  }
  return adoption;
}

void UnitState::copy_requires_grad() {
  for (std::size_t parameter = 0; parameter < parameters.size(); ++parameter) {
    const at::Tensor& whole = parameters[parameter].tensor;
    const bool wanted = store.shards()[store.layout().locations[parameter].piece].parameter.requires_grad();
    if (whole.requires_grad() != wanted) whole.set_requires_grad(wanted);
  }
}

bool UnitState::trainable() const {
  return std::ranges::any_of(parameters, [](const Parameter& parameter) { return parameter.tensor.requires_grad(); });
}

bool UnitState::syncs_gradients() const {
  return controls.requires_gradient_sync && (controls.requires_all_reduce || !mesh.replicas);
}

bool UnitState::needs_gathering() const {
  const auto has_elements = [](const Segment& segment) { return segment.whole_numel > 0; };
  if (std::ranges::none_of(store.layout().segments, has_elements)) return false;
  return store.sharing() == Sharing::Private || (mesh.shard && controls.custom_all_gather());
}

const Group* UnitState::buffer_allocator() const {
  const std::optional<Group>& group = mesh.shard ? mesh.shard : mesh.replicas;
  return controls.allocates_from_group() && group ? &*group : nullptr;
}

FastPaths* UnitState::fast_reduction() const {
  return device.is_cpu() && mesh.shard && !controls.custom_reduce_scatter() ? fast_paths(*mesh.shard) : nullptr;
}

void UnitState::empty_parameters() {
  const Layout& layout = store.layout();
  weight_handles.clear();
  for (std::size_t parameter = 0; parameter < parameters.size(); ++parameter) {
    const at::Tensor& whole = parameters[parameter].tensor;
    const c10::ScalarType dtype = store.compute_dtype(layout.pieces[layout.locations[parameter].piece].segment);
    weight_handles.push_back(make_placeholder(whole.sizes(), dtype, device));
    whole.mutable_grad().reset();
    repoint(whole, weight_handles.back());
  }
  write_absence_messages();
}

void UnitState::write_absence_messages() {
  absence_messages.clear();
  for (const Parameter& parameter : parameters) {
    absence_messages.push_back(c10::str(
        "The weight '", parameter.names.front(), "' of ", title(), " is not present on this rank. It has data ",
        "only while its unit runs. Use it inside a call of the sharded model, or unshard the model first."));
  }
  if (!weights || weights->presence() != Presence::Present) withdraw_weights();
}

void UnitState::attach_weights(std::span<const at::Tensor> segments) const {
  const Layout& layout = store.layout();
  for (std::size_t parameter = 0; parameter < weight_handles.size(); ++parameter) {
    const Location& location = layout.locations[parameter];
    const Piece& piece = layout.pieces[location.piece];
    const at::Tensor& segment = segments[piece.segment];
    attach(weight_handles[parameter], segment, bytes_of(piece.whole_offset + location.offset, segment.scalar_type()));
  }
}

void UnitState::withdraw_weights() const {
  for (std::size_t parameter = 0; parameter < weight_handles.size(); ++parameter) {
    withdraw(weight_handles[parameter], absence_messages[parameter]);
  }
}

at::Tensor allocate_from(CustomCollective& custom, std::int64_t numel, c10::ScalarType dtype, c10::Device device) {
  const at::Tensor buffer = custom.allocate(numel, dtype, device);
  if (!buffer.defined() || buffer.numel() != numel || buffer.scalar_type() != dtype || buffer.device() != device ||
      !buffer.is_contiguous()) {
    throw std::invalid_argument(c10::str("The custom collective '", custom.name(), "' must allocate what it is asked ",
                                         "for: ", numel, " contiguous elements of ", dtype, " on ", device, "."));
  }
  return buffer.dim() == 1 ? buffer : buffer.view({-1});
}

}  // namespace shoal::fsdp
