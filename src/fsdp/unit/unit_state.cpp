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

/// What must be equal on all ranks for their collectives to mean the same.
std::string describe_unit(std::span<const Parameter> parameters, const UnitOptions& options) {
  std::ostringstream text;
  std::int64_t numel = 0;
  for (const Parameter& parameter : parameters) {
    text << parameter.tensor.sizes() << parameter.tensor.scalar_type() << parameter.dim;
    if (!options.use_orig_params) text << parameter.tensor.requires_grad();
    numel += parameter.tensor.numel();
  }
  text << options.use_orig_params << options.mixed_precision.param_dtype.value_or(c10::kBool);
  constexpr std::size_t digest_range = 100000000;
  return c10::str("shard ", parameters.size(), " parameters of ", numel, " elements (digest of shapes and dtypes ",
                  std::hash<std::string>()(text.str()) % digest_range, ")");
}

std::int64_t agree_on_id(const UnitState& unit, std::span<const Parameter> parameters) {
  static std::atomic<std::int64_t> last_id = 0;
  const at::Tensor id = at::full({1}, last_id + 1, at::TensorOptions(unit.device).dtype(c10::kLong));
  Collectives(unit.device).all_reduce(unit.mesh, describe_unit(parameters, unit.options), id, c10d::ReduceOp::MAX);
  const auto agreed = id.item<std::int64_t>();
  // Another thread may be making a unit too.
  for (std::int64_t last = last_id; last < agreed && !last_id.compare_exchange_weak(last, agreed);) {
  }
  return agreed;
}

std::vector<at::Tensor> tensors_of(std::span<const Parameter> parameters) {
  std::vector<at::Tensor> tensors(parameters.size());
  std::ranges::transform(parameters, tensors.begin(), &Parameter::tensor);
  return tensors;
}

}  // namespace

AllControls::AllControls(const UnitOptions& options) {
  reshard_after_forward = options.reshard_after_forward;
  if (options.reshard_size != 0 && !reshard_after_forward) reshard_after_forward = options.reshard_size != 1;
}

UnitState::UnitState(std::string unit_name, const std::vector<Parameter>& described, UnitGroups unit_mesh,
                     const UnitOptions& settings, std::shared_ptr<AllControls> unit_controls)
    : mesh(std::move(unit_mesh)),
      options(settings),
      device(options.device.value()),
      id(agree_on_id(*this, described)),
      hosts(survey_hosts(mesh, device, "find the hosts of a unit")),
      shared_controls(std::move(unit_controls)),
      sources(find_sources(tensors_of(described), mesh, device)),
      store(described, sources, mesh, options, device),
      parameters(described.begin(), described.end()),
      shard_versions_(store.shards().size()) {
  if (device.is_cpu()) keep_freed_gradients_in_heap();
  for (std::size_t parameter = 0; parameter < described.size(); ++parameter) {
    if (const Source source = sources[parameter])
      distribute(store, parameter, described[parameter].tensor, *source, mesh, device);
  }
  rename(std::move(unit_name), std::vector<std::vector<std::string>>(parameters.size()));
  reset_weights();
}

void UnitState::rest() {
  for (Shard& shard : store.shards()) shard.parameter = shard.local;
}

void UnitState::encode() {
  std::size_t piece = 0;
  for (const auto& codec : codecs) {
    for (const at::Tensor& payload : codec->encode()) {
      Shard& shard = store.shards().at(piece++);
      shard.parameter = shard.local = payload;
    }
  }
}

std::string UnitState::title() const { return unit_title(name); }

std::string UnitState::label(std::string_view action) const {
  return std::string(action) + " " + title() + " #" + std::to_string(id);
}

void UnitState::rename(std::string unit_name, std::vector<std::vector<std::string>> parameter_names) {
  TORCH_CHECK(parameter_names.size() == parameters.size(), "rename takes names for every parameter.");
  name = std::move(unit_name);
  for (std::size_t piece = 0; piece < store.shards().size(); ++piece) {
    auto slice = store.shards()[piece].slices.begin();
    for (const std::size_t parameter : store.layout().pieces[piece].parameters) {
      if (!parameter_names[parameter].empty()) slice->names = std::move(parameter_names[parameter]);
      parameters[parameter].rename((slice++)->names, title());
    }
  }
}

bool UnitState::trainable() const {
  return std::ranges::any_of(parameters, [](const WholeParameter& whole) { return whole.tensor().requires_grad(); });
}

bool UnitState::syncs_gradients() const {
  return controls.requires_gradient_sync && (controls.requires_all_reduce || !mesh.replicas);
}

bool UnitState::needs_gathering() const {
  const auto has_elements = [](const Segment& segment) { return segment.whole_numel > 0; };
  if (std::ranges::none_of(store.layout().segments, has_elements)) return false;
  return store.sharing() == Sharing::Private || lacks_mirror || (mesh.shard && controls.custom_all_gather());
}

bool UnitState::computes_on_shard(std::size_t parameter) const {
  const std::size_t piece = store.layout().locations[parameter].piece;
  return store.sharing() == Sharing::Alone && parameters[parameter].values().dtype() == store.block(piece).dtype();
}

const Group* UnitState::buffer_allocator() const {
  const std::optional<Group>& group = mesh.shard ? mesh.shard : mesh.replicas;
  return controls.allocates_from_group() && group ? &*group : nullptr;
}

FastPaths* UnitState::fast_reduction() const {
  return device.is_cpu() && mesh.shard && !controls.custom_reduce_scatter() ? fast_paths(mesh.scatter_group())
                                                                            : nullptr;
}

void UnitState::reset_weights() {
  const Layout& layout = store.layout();
  for (std::size_t parameter = 0; parameter < parameters.size(); ++parameter) {
    parameters[parameter].reset(store.compute_dtype(layout.pieces[layout.locations[parameter].piece].segment), device);
  }
  adapter->rewrap();
}

void UnitState::attach_weights(std::span<const at::Tensor> segments) {
  if (!store.has_values()) return;
  const Layout& layout = store.layout();
  for (std::size_t parameter = 0; parameter < parameters.size(); ++parameter) {
    const Location& location = layout.locations[parameter];
    const Piece& piece = layout.pieces[location.piece];
    const at::Tensor& segment = segments[piece.segment];
    parameters[parameter].attach(segment, bytes_of(piece.whole_offset + location.offset, segment.scalar_type()));
  }
  for (const auto& codec : codecs) codec->refill(/*present=*/true);
}

void UnitState::withdraw_weights() {
  for (WholeParameter& whole : parameters) whole.withdraw();
  for (const auto& codec : codecs) codec->refill(/*present=*/false);
}

bool UnitState::has_exported_weight() const { return std::ranges::any_of(parameters, &WholeParameter::is_exported); }

c10::ScalarType UnitState::reduce_dtype(std::size_t segment) const {
  const c10::ScalarType compute = store.compute_dtype(segment);
  return c10::isFloatingType(compute) ? options.mixed_precision.reduce_dtype.value_or(compute) : compute;
}

void UnitState::allow_wide_gradients() const {
  for (const Piece& piece : store.layout().pieces) {
    const c10::ScalarType compute = store.compute_dtype(piece.segment);
    if (c10::promoteTypes(compute, reduce_dtype(piece.segment)) == compute) continue;
    for (const std::size_t parameter : piece.parameters) {
      const at::Tensor& weight = parameters[parameter].tensor();
      if (weight.requires_grad() && weight.grad_dtype() == compute) weight.set_grad_dtype(std::nullopt);
    }
  }
}

void UnitState::merge_requires_grad() {
  const WholeParameter* partly_changed = nullptr;
  for (std::size_t piece = 0; piece < store.shards().size(); ++piece) {
    const at::Tensor& shard = store.shards()[piece].parameter;
    const std::vector<std::size_t>& members = store.layout().pieces[piece].parameters;
    const auto is_changed = [&](std::size_t member) { return parameters[member].changed_requires_grad().has_value(); };
    if (std::ranges::all_of(members, is_changed)) {
      shard.set_requires_grad(parameters[members.front()].tensor().requires_grad());
    } else if (const auto changed = std::ranges::find_if(members, is_changed); changed != members.end()) {
      partly_changed = &parameters[*changed];
    }
    for (const std::size_t member : members) parameters[member].set_requires_grad(shard.requires_grad());
  }
  TORCH_CHECK(partly_changed == nullptr, "The requires_grad of '", partly_changed->name(), "' was changed, but it ",
              "lies in one flat shard with parameters whose flag was not. Shard the model with use_orig_params.");
}

std::optional<std::size_t> UnitState::take_changed_shard() {
  std::optional<std::size_t> first;
  for (std::size_t piece = 0; piece < shard_versions_.size(); ++piece) {
    const at::Tensor& shard = store.shards()[piece].parameter;
    ShardVersion& known = shard_versions_[piece];
    const std::int64_t version = shard.is_inference() ? 0 : shard._version();
    const bool is_same_tensor = std::exchange(known.tensor, shard.unsafeGetTensorImpl()) == shard.unsafeGetTensorImpl();
    if (std::exchange(known.version, version) == version || !is_same_tensor) continue;
    for (const std::size_t parameter : store.layout().pieces[piece].parameters) parameters[parameter].outdate();
    if (!first) first = piece;
  }
  return first;
}

void UnitState::count_writes(std::size_t piece, const at::Tensor& alias) {
  if (!alias.is_inference()) alias.unsafeGetTensorImpl()->set_version_counter(shard_versions_.at(piece).of_aliases);
}

bool UnitState::take_alias_writes() {
  std::int64_t writes = 0;
  for (std::size_t piece = 0; piece < shard_versions_.size(); ++piece) {
    const at::Tensor& local = store.shards()[piece].local;
    writes += shard_versions_[piece].of_aliases.current_version() + (local.is_inference() ? 0 : local._version());
  }
  return std::exchange(alias_writes_, writes) != writes;
}

bool UnitState::accept_assignments() {
  bool any = false;
  for (std::size_t parameter = 0; parameter < parameters.size(); ++parameter) {
    if (!(options.writes_weights || computes_on_shard(parameter)) || !parameters[parameter].is_assigned()) continue;
    store.leave_aliases_behind(store.layout().locations[parameter].piece);
    parameters[parameter].accept_assignment();
    any = true;
  }
  return any;
}

std::optional<std::size_t> UnitState::take_lost_write() {
  std::optional<std::size_t> first;
  bool reached_blocks = false;
  for (std::size_t parameter = 0; parameter < parameters.size(); ++parameter) {
    const bool undone = parameters[parameter].is_assigned();
    if (!parameters[parameter].take_written()) continue;
    if (computes_on_shard(parameter) && !undone) {
      reached_blocks = true;
      if (mesh.replica_count() > 1) written_alone.insert(parameter);
    } else if (!first) {
      first = parameter;
    }
  }
  if (reached_blocks) store.update_shards();
  return first;
}

bool UnitState::keep_assignments() {
  bool any = false;
  for (WholeParameter& whole : parameters) any |= store.has_values() && whole.keep_assignment();
  return any;
}

void UnitState::keep_edits(bool shards_changed) {
  const WholeParameter* assigned = nullptr;
  const WholeParameter* escaped = nullptr;
  for (std::size_t parameter = 0; parameter < parameters.size(); ++parameter) {
    WholeParameter& whole = parameters[parameter];
    const bool was_assigned = whole.is_assigned();
    if (!whole.take_written() || (whole.values().numel() == 0 && store.has_values())) continue;
    if (was_assigned) {
      assigned = &whole;
    } else if (!whole.is_attached() ||
               (store.sharing() == Sharing::Host && !needs_gathering() && !whole.is_private())) {
      escaped = &whole;
    } else if (!computes_on_shard(parameter)) {
      whole.keep_edit();
    } else if (!shards_changed) {
      store.update_shards();
    }
  }
  if (assigned != nullptr) refuse_edit(*assigned, "its .data was given another shape, dtype or device");
  if (escaped != nullptr) refuse_edit(*escaped, "it is a tensor subclass, or NumPy had its address");
}

bool UnitState::has_edits() const { return std::ranges::any_of(parameters, &WholeParameter::has_edit); }

bool UnitState::write_back(bool shards_changed) {
  bool any = false;
  for (std::size_t parameter = 0; parameter < parameters.size(); ++parameter) {
    const bool was_assigned = parameters[parameter].is_edit_assigned();
    const at::Tensor edited = parameters[parameter].take_edit();
    if (!edited.defined()) continue;
    any = true;
    if (shards_changed) refuse_edit(parameters[parameter], "the unit's shards were changed too");
    const at::Tensor own = store.in_shard(parameter);
    const at::Tensor part = store.own_part(parameter, edited).view(own.sizes()).to(own.device());
    if (as_bytes(part).equal(as_bytes(own.to(part.scalar_type()).contiguous()))) continue;
    if (part.dtype() != own.dtype()) refuse_edit(parameters[parameter], "it is in the dtype of mixed precision");
    if (was_assigned) store.leave_aliases_behind(store.layout().locations[parameter].piece);
    store.in_shard(parameter).copy_(part);
  }
  return any;
}

void UnitState::drop_edits() {
  for (WholeParameter& whole : parameters) whole.drop_edit();
}

void UnitState::refuse_edit(const WholeParameter& whole, const char* obstacle) const {
  TORCH_CHECK(false, "The weight '", whole.name(), "' was changed while ", title(),
              " kept it whole, and the change cannot ", "reach its shards, because ", obstacle,
              ". Call reshard() on the unit before changing its weights.");
}

void UnitState::forget_writes() {
  for (WholeParameter& whole : parameters) whole.take_written();
}

void UnitState::refuse_write(std::size_t parameter) const {
  const char* in_forward = options.writes_weights
                               ? "With writes_weights, only the unit's own forward may change its floating weights."
                               : "If forward must make it, set writes_weights for the unit.";
  TORCH_CHECK(false, "The weight '", parameters[parameter].name(), "' of ", title(), " was changed in place while it ",
              "was whole. Such a write is lost, or races with other ranks. ", in_forward, " Otherwise write to the ",
              "shards, or inside the scope that summons full parameters.");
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
