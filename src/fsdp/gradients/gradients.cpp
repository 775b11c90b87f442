#include "fsdp/gradients/gradients.hpp"

#include <algorithm>
#include <utility>

#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {

Gradients::Gradients(UnitState& unit)
    : partial(unit.store.shards().size()),
      unit_(unit),
      slots_(partial.size()),
      aside_(unit.parameters.size()),
      decoys_(unit.parameters.size()) {}

bool Gradients::has_partial() const { return std::ranges::any_of(partial, &at::Tensor::defined); }

bool Gradients::trainable(std::size_t piece) const {
  return unit_.parameters[unit_.store.layout().pieces[piece].parameters[0]].tensor.requires_grad();
}

c10::ScalarType Gradients::reduce_dtype(std::size_t segment) const {
  const c10::ScalarType compute = unit_.store.compute_dtype(segment);
  return c10::isFloatingType(compute) ? unit_.options.mixed_precision.reduce_dtype.value_or(compute) : compute;
}

void Gradients::set_aside() {
  const Layout& layout = unit_.store.layout();
  std::vector<at::Tensor> whole = take_whole();
  for (std::size_t parameter = 0; parameter < whole.size(); ++parameter) {
    if (!whole[parameter].defined()) continue;
    aside_[parameter] = whole[parameter].to(reduce_dtype(layout.pieces[layout.locations[parameter].piece].segment));
  }
  unreduced = true;
  has_set_aside_ = true;
}

std::vector<at::Tensor> Gradients::take_whole() {
  std::vector<at::Tensor> whole(aside_.size());
  for (std::size_t parameter = 0; parameter < whole.size(); ++parameter) {
    at::Tensor gradient = decoys_set_ ? at::Tensor() : std::move(unit_.parameters[parameter].tensor.mutable_grad());
    if (gradient.defined() && gradient.requires_grad()) gradient = gradient.detach();
    if (gradient.defined() && gradient.layout() != c10::kStrided) gradient = gradient.to_dense();
    if (at::Tensor earlier = std::move(aside_[parameter]); earlier.defined()) {
      gradient = gradient.defined() ? earlier.add_(gradient) : earlier;
    }
    if (!gradient.defined()) continue;
    whole[parameter] = gradient.resolve_conj().resolve_neg().contiguous();
    slots_[unit_.store.layout().locations[parameter].piece].used = true;
  }
  unreduced = false;
  has_set_aside_ = false;
  return whole;
}

void Gradients::renew_buffer(std::size_t piece, Counters& counters) {
  Slot& slot = slots_[piece];
  const at::Tensor& local = unit_.store.shards()[piece].local;
  // A gradient that the user kept from an earlier step must not change under them.
  const bool reusable = slot.buffer.defined() && slot.buffer.dtype() == local.dtype() &&
                        slot.buffer.sizes() == local.sizes() && slot.buffer.is_contiguous() &&
                        (!slot.wrapped.defined() || unit_.adapter->is_unreachable(slot.wrapped, slot.buffer));
  if (reusable) return;
  slot.wrapped.reset();
  slot.buffer.reset();
  slot.buffer = unit_.store.allocate_private(local.sizes(), local.scalar_type());
  ++counters.buffers_allocated;
  counters.bytes_allocated += static_cast<std::int64_t>(local.nbytes());
}

Gradients::Target Gradients::target(std::size_t piece, Counters& counters) {
  Slot& slot = slots_[piece];
  if (slot.target.defined()) return {slot.target, true};

  const Shard& shard = unit_.store.shards()[piece];
  const at::Tensor& grad = shard.parameter.grad();
  at::Tensor existing;
  if (grad.defined()) existing = grad.is_same(slot.wrapped) ? slot.buffer : unit_.adapter->unwrap_gradient(grad);
  slot.fresh = !existing.defined() || existing.layout() != c10::kStrided || !existing.is_contiguous() ||
               existing.dtype() != shard.local.dtype() || existing.sizes() != shard.local.sizes();
  if (slot.fresh) {
    renew_buffer(piece, counters);
    if (existing.defined()) slot.buffer.copy_(existing.to_dense());
  }
  slot.absorbed = existing.defined();
  slot.target = slot.fresh ? slot.buffer : existing;
  return {slot.target, existing.defined()};
}

bool Gradients::publish(std::size_t piece, bool used_by_any_rank) {
  Slot& slot = slots_[piece];
  const bool reduced = std::exchange(slot.target, {}).defined();
  // A gradient that is still waiting for a sync keeps its claim.
  if (!unreduced && !partial[piece].defined()) slot.used = false;
  if (!reduced || !used_by_any_rank) return false;
  if (slot.fresh) {
    if (!slot.wrapped.defined()) slot.wrapped = unit_.adapter->wrap_gradient(piece, slot.buffer);
    at::Tensor& grad = unit_.store.shards()[piece].parameter.mutable_grad();
    // A loss may also use the shard itself, and autograd has then left that part here since target().
    if (grad.defined() && !slot.absorbed) slot.buffer.add_(unit_.adapter->unwrap_gradient(grad));
    grad = slot.wrapped;
  }
  return true;
}

void Gradients::check_none_missed() {
  const auto has_gradient = [](const Parameter& parameter) { return parameter.tensor.grad().defined(); };
  if (decoys_set_ || std::ranges::none_of(unit_.parameters, has_gradient)) return;
  discard();
  TORCH_CHECK(false, "A backward through ", unit_.title(), " ran unseen, so its gradients never reached the shards. ",
              "Shoal needs autograd's own engine, with RecordFunction callbacks enabled.");
}

void Gradients::discard() {
  for (std::size_t parameter = 0; parameter < aside_.size(); ++parameter) {
    aside_[parameter].reset();
    if (!decoys_set_) unit_.parameters[parameter].tensor.mutable_grad().reset();
  }
  for (std::size_t piece = 0; piece < slots_.size(); ++piece) {
    partial[piece].reset();
    slots_[piece].target.reset();
    slots_[piece].used = false;
  }
  unreduced = false;
  has_set_aside_ = false;
}

void Gradients::set_decoys() {
  for (std::size_t index = 0; index < decoys_.size(); ++index) {
    const auto& [names, whole, keep_dtype] = unit_.parameters[index];
    at::Tensor& decoy = decoys_[index];
    if (!decoy.defined() || decoy.dtype() != whole.dtype()) {
      decoy = make_placeholder(whole.sizes(), whole.scalar_type(), whole.device());
      withdraw(decoy, c10::str("The gradient of '", names.front(), "' is in the shards, not in the module. Build ",
                               "optimizers on the parameters() of the object that fully_shard or replicate returned, ",
                               "and clip with its clip_grad_norm."));
    }
    whole.mutable_grad() = decoy;
  }
  decoys_set_ = true;
}

void Gradients::clear_decoys() {
  if (!std::exchange(decoys_set_, false)) return;
  for (std::size_t index = 0; index < decoys_.size(); ++index) {
    if (std::exchange(unit_.parameters[index].tensor.mutable_grad(), {}).defined()) continue;
    unit_.store.shards()[unit_.store.layout().locations[index].piece].parameter.mutable_grad().reset();
    aside_[index].reset();
  }
}

}  // namespace shoal::fsdp
