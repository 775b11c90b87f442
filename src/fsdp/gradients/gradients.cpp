#include "fsdp/gradients/gradients.hpp"

#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <utility>

#include "fsdp/gradients/partial_sums.hpp"
#include "fsdp/runtime/heap.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/runtime/write_watch.hpp"
#include "fsdp/unit/interleaving.hpp"
#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {
namespace {

/// Whether a reduction may write the shard's grad itself. Hooks must see the new part alone, and fused optimizers need
/// a gradient with the strides of its shard.
bool takes_plain_gradient(const Shard& shard) {
  return shard.local.is_contiguous() && (torch::autograd::impl::get_autograd_meta(shard.parameter) == nullptr ||
                                         torch::autograd::impl::hooks(shard.parameter).empty());
}

bool is_wrapper(const at::Tensor& tensor) {
  return tensor.defined() && tensor.key_set().has(c10::DispatchKey::Python) && tensor.has_storage() &&
         tensor.numel() > 0 && tensor.storage().data() == nullptr;
}

c10::ScalarType gradient_dtype(const Shard& shard) {
  const c10::ScalarType own = shard.local.scalar_type();
  return shard.parameter.is_leaf() ? shard.parameter.grad_dtype().value_or(own) : own;
}

}  // namespace

void Delivery::accumulate() {
  const at::Tensor reduced = std::move(gradient);
  if (!reduced.defined()) return;
  const c10::NoGradGuard no_grad;
  at::Tensor hooked = reduced;
  if (shard.requires_grad()) {
    for (const auto& hook : torch::autograd::impl::hooks(shard)) hooked = (*hook)({hooked}).front();
  }
  at::Tensor& grad = shard.mutable_grad();
  if (!grad.defined()) {
    // A hook may have kept what it was given, or what it returned.
    grad = at::empty_like(reduced).copy_(hooked);
  } else if (grad.layout() == c10::kStrided) {
    grad.add_(hooked);
  } else {
    grad = hooked.add(grad);
  }
}

void Delivery::announce() const {
  const c10::NoGradGuard no_grad;
  if (const auto& hook = torch::autograd::impl::post_acc_grad_hooks(shard)) (*hook)(shard);
}

Gradients::Gradients(UnitState& unit)
    : partial(unit.store.shards().size()), unit_(unit), slots_(partial.size()), rests_(unit.parameters.size()) {}

bool Gradients::has_partial() const { return std::ranges::any_of(partial, &at::Tensor::defined); }

std::size_t Gradients::segment_of(std::size_t parameter) const {
  const Layout& layout = unit_.store.layout();
  return layout.pieces[layout.locations[parameter].piece].segment;
}

void Gradients::check_all_are_reduced() const {
  for (std::size_t piece = 0; has_unsynced() && piece < slots_.size(); ++piece) {
    TORCH_CHECK(
        !has_unsynced(piece), "A gradient of '", name_of(unit_.store.shards()[piece]), "' never reached its shard, so ",
        "the step would miss it. Its backward ran without sync, or not through the model's forward, or under ",
        "compiled autograd, or it was assigned. Turn sync on and call finalize_backward(), or call zero_grad().");
  }
}

void Gradients::expect() {
  const bool waiting = unreduced || has_partial();
  for (std::size_t piece = 0; piece < slots_.size(); ++piece) {
    TORCH_CHECK(!slots_[piece].is_lost,
                "An earlier backward failed while it reduced the gradients that had accumulated ",
                "without sync, so that of '", name_of(unit_.store.shards()[piece]),
                "' is incomplete. Call zero_grad(), ", "and start the step again.");
    slots_[piece].expected &= waiting;
    // A frozen parameter may have been assigned a gradient.
    slots_[piece].expected = is_owed(piece) || has_unsynced(piece);
  }
}

bool Gradients::is_owed(std::size_t piece) const {
  const std::size_t first = unit_.store.layout().pieces[piece].parameters.front();
  return slots_[piece].expected || unit_.parameters[first].tensor().requires_grad();
}

void Gradients::defer() {
  for (std::size_t parameter = 0; parameter < unit_.parameters.size(); ++parameter) {
    const at::Tensor& weight = unit_.parameters[parameter].tensor();
    at::Tensor& gradient = weight.mutable_grad();
    if (!gradient.defined()) continue;
    if (gradient.requires_grad()) gradient = gradient.detach();
    const c10::ScalarType dtype = c10::promoteTypes(gradient.scalar_type(), unit_.reduce_dtype(segment_of(parameter)));
    if (dtype != gradient.scalar_type()) gradient = gradient.to(dtype);
  }
  unreduced = true;
  has_deferred_ = true;
}

bool Gradients::has_unsynced() const {
  return unreduced || has_partial() || std::ranges::any_of(slots_, &Slot::is_lost);
}

bool Gradients::has_unsynced(std::size_t piece) const {
  const auto has_one = [&](std::size_t parameter) { return unit_.parameters[parameter].tensor().grad().defined(); };
  return slots_[piece].is_lost || (partial[piece].defined() && slots_[piece].used) ||
         std::ranges::any_of(unit_.store.layout().pieces[piece].parameters, has_one);
}

at::Tensor Gradients::round(std::size_t parameter, const at::Tensor& gradient, c10::ScalarType dtype) {
  if (!gradient.defined() || gradient.scalar_type() == dtype) return gradient;
  at::Tensor rounded = gradient.to(dtype);
  at::Tensor& rest = rests_[parameter];
  const at::Tensor more = gradient.sub(rounded).nan_to_num_(0, 0, 0);
  rest = rest.defined() ? rest.add_(more) : more;
  return rounded;
}

bool Gradients::has_rest(std::size_t piece) const {
  const auto has_one = [&](std::size_t parameter) { return rests_[parameter].defined(); };
  return std::ranges::any_of(unit_.store.layout().pieces[piece].parameters, has_one);
}

at::Tensor Gradients::take_from_autograd(std::size_t parameter) const {
  const WholeParameter& whole = unit_.parameters[parameter];
  at::Tensor gradient = std::move(whole.tensor().mutable_grad());
  if (whole.adapts_gradient() || is_wrapper(gradient)) gradient = settle_gradient(unit_, parameter, gradient);
  if (!gradient.defined()) return gradient;
  if (gradient.requires_grad()) gradient = gradient.detach();
  if (gradient.layout() != c10::kStrided) gradient = gradient.to_dense();
  const Layout& layout = unit_.store.layout();
  const std::size_t piece = layout.locations[parameter].piece;
  return layout.is_interleaved(piece) ? line_up_shards(layout, piece, gradient.resolve_conj().resolve_neg()) : gradient;
}

at::Tensor Gradients::take_whole(std::size_t parameter) {
  at::Tensor gradient = take_from_autograd(parameter);
  Slot& slot = slots_[unit_.store.layout().locations[parameter].piece];
  if (slot.is_wide && rests_[parameter].defined()) {
    const at::Tensor rest = std::move(rests_[parameter]);
    gradient = gradient.defined() ? rest.add_(gradient) : rest;
  }
  if (!gradient.defined()) return gradient;
  slot.used = true;
  return gradient.resolve_conj().resolve_neg().contiguous();
}

std::vector<at::Tensor> Gradients::take_whole() {
  std::vector<at::Tensor> whole(unit_.parameters.size());
  for (std::size_t parameter = 0; parameter < whole.size(); ++parameter) whole[parameter] = take_whole(parameter);
  unreduced = false;
  has_deferred_ = false;
  return whole;
}

void Gradients::renew_buffer(std::size_t piece, Counters& counters) {
  Slot& slot = slots_[piece];
  const at::Tensor& local = unit_.store.shards()[piece].local;
  const c10::ScalarType dtype = gradient_dtype(unit_.store.shards()[piece]);
  // A gradient that the user kept from an earlier step must not change under them.
  const bool reusable = slot.buffer.defined() && slot.buffer.scalar_type() == dtype &&
                        slot.buffer.sizes() == local.sizes() && slot.buffer.is_contiguous() &&
                        (!slot.wrapped.defined() || unit_.adapter->is_reusable(slot.wrapped, slot.buffer));
  if (reusable) return;
  slot.wrapped.reset();
  slot.buffer.reset();
  slot.buffer = unit_.store.allocate_private(local.sizes(), dtype);
  // No reduction writes the gaps between the parameters of a flat shard.
  if (!unit_.options.use_orig_params) as_bytes(slot.buffer).zero_();
  if (std::exchange(slot.lent, false)) return;
  ++counters.buffers_allocated;
  counters.bytes_allocated += static_cast<std::int64_t>(slot.buffer.nbytes());
}

Gradients::Target Gradients::target(std::size_t piece, Counters& counters) {
  Slot& slot = slots_[piece];
  const Shard& shard = unit_.store.shards()[piece];
  if (unit_.controls.sums_in_order) {
    TORCH_CHECK(
        !std::exchange(slot.is_in_round, true), "The gradient of '", name_of(shard), "' is reduced twice in one ",
        "microbatch, so the order of its sum would depend on the ranks. Add the losses, and call backward once.");
    TORCH_CHECK(takes_plain_gradient(shard), "'", name_of(shard),
                "' has a hook on its gradient, or is not contiguous, ",
                "which microbatches does not take: the hook would see other sums on other numbers of ranks.");
  }
  if (slot.target.defined()) return {slot.target, true};

  slot.target = of_shard(piece);
  slot.target_is_grad = slot.target.defined() && takes_plain_gradient(shard) && slot.target.layout() == c10::kStrided &&
                        slot.target.is_contiguous() && slot.target.scalar_type() == gradient_dtype(shard) &&
                        slot.target.sizes() == shard.local.sizes();
  if (!slot.target_is_grad) {
    slot.target.reset();
    renew_buffer(piece, counters);
    slot.target = slot.buffer;
  }
  announce_write(slot.target, slot.target_is_grad ? Write::Changes : Write::Replaces);
  return {slot.target, slot.target_is_grad};
}

std::optional<Delivery> Gradients::publish(std::size_t piece, bool used_by_any_rank) {
  Slot& slot = slots_[piece];
  const bool reduced = std::exchange(slot.target, {}).defined();
  // A gradient that is still waiting for a sync keeps its claim.
  if (!unreduced && !partial[piece].defined()) slot.used = false;
  // A matrix that was frozen after its forward is still reduced from its factors, of which there are none.
  if (!reduced || !used_by_any_rank || !is_owed(piece)) return std::nullopt;
  has_published_ = true;

  const Shard& shard = unit_.store.shards()[piece];
  if (slot.target_is_grad) return Delivery{shard.parameter, {}};
  // A loss may also use the shard itself, and autograd may have left that part in its grad since target().
  if (shard.parameter.grad().defined() || !takes_plain_gradient(shard)) {
    const at::Tensor& like = unit_.store.has_values() ? shard.local : slot.buffer;
    const at::Tensor copy = at::empty_like(like, slot.buffer.options()).copy_(slot.buffer);
    return Delivery{shard.parameter, unit_.adapter->wrap_gradient(GradientOf::Shard, piece, copy)};
  }
  if (!slot.wrapped.defined()) slot.wrapped = unit_.adapter->wrap_gradient(GradientOf::Shard, piece, slot.buffer);
  shard.parameter.mutable_grad() = slot.wrapped;
  return Delivery{shard.parameter, {}};
}

void Gradients::begin_round() {
  for (Slot& slot : slots_) slot.is_in_round = false;
}

at::Tensor Gradients::of_shard(std::size_t piece) const {
  const at::Tensor& grad = unit_.store.shards()[piece].parameter.grad();
  return grad.defined() ? unit_.adapter->unwrap_gradient(GradientOf::Shard, piece, grad).local : grad;
}

void Gradients::publish_zeros(std::size_t piece) const {
  const Shard& shard = unit_.store.shards()[piece];
  const at::Tensor zeros = unit_.store.allocate_private(shard.local.sizes(), gradient_dtype(shard)).zero_();
  shard.parameter.mutable_grad() = unit_.adapter->wrap_gradient(GradientOf::Shard, piece, zeros);
}

void Gradients::disown_buffers() {
  for (Slot& slot : slots_) {
    if (slot.target.defined()) continue;
    slot.wrapped.reset();
    slot.buffer.reset();
  }
}

void Gradients::lend_buffers_to_heap(std::span<Gradients* const> all) {
  std::vector<Slot*> idle;
  for (Gradients* gradients : all) {
    for (std::size_t piece = 0; piece < gradients->slots_.size(); ++piece) {
      Slot& slot = gradients->slots_[piece];
      const bool in_use = slot.target.defined() || gradients->unit_.store.shards()[piece].parameter.grad().defined();
      if (!in_use && slot.buffer.defined() && is_worth_returning_to_heap(slot.buffer)) idle.push_back(&slot);
    }
  }
  // The highest one stays, or malloc would hand the top of its heap to the kernel, to be faulted in again.
  const auto highest =
      std::ranges::max_element(idle, {}, [](const Slot* slot) { return slot->buffer.const_data_ptr(); });
  for (Slot* slot : idle) {
    if (slot == *highest) continue;
    slot->wrapped.reset();
    slot->buffer.reset();
    slot->lent = true;
  }
}

bool Gradients::are_spent() const {
  const auto has_gradient = [](const Shard& shard) { return shard.parameter.grad().defined(); };
  return has_published_ && std::ranges::none_of(unit_.store.shards(), has_gradient);
}

bool Gradients::exists(std::size_t parameter) const {
  const std::size_t piece = unit_.store.layout().locations[parameter].piece;
  return slots_[piece].is_lost || partial[piece].defined() || unit_.store.shards()[piece].parameter.grad().defined();
}

void Gradients::zero_parts(const at::Tensor& block, std::size_t piece,
                           const std::vector<std::size_t>& parameters) const {
  const Layout& layout = unit_.store.layout();
  if (!block.defined()) return;
  if (parameters.size() == layout.pieces[piece].parameters.size()) return void(block.detach().zero_());
  const int rank = unit_.mesh.shard_rank();
  for (const std::size_t parameter : parameters) {
    block.detach().narrow(0, layout.offset_in_block(parameter, rank), layout.owned(parameter, rank).count).zero_();
  }
}

void Gradients::drop_unsynced(std::size_t piece, const std::vector<std::size_t>& parameters, bool set_to_none) {
  for (const std::size_t parameter : parameters) {
    rests_[parameter].reset();
    at::Tensor& gradient = unit_.parameters[parameter].tensor().mutable_grad();
    if (set_to_none) gradient.reset();
    if (gradient.defined()) gradient.zero_();
  }
  // The block stays, because all ranks must know alike that its sum over the replicas is to come.
  zero_parts(partial[piece], piece, parameters);
  slots_[piece].is_lost = false;
  if (set_to_none && parameters.size() == unit_.store.layout().pieces[piece].parameters.size())
    slots_[piece].used = false;
}

void Gradients::zero(std::size_t piece, const std::vector<std::size_t>& parameters) {
  drop_unsynced(piece, parameters, /*set_to_none=*/false);
  zero_parts(of_shard(piece), piece, parameters);
}

void Gradients::clear(std::size_t piece, const std::vector<std::size_t>& parameters) {
  drop_unsynced(piece, parameters, /*set_to_none=*/true);
  if (parameters.size() < unit_.store.layout().pieces[piece].parameters.size()) return zero(piece, parameters);
  unit_.store.shards()[piece].parameter.mutable_grad().reset();
}

void Gradients::stash() {
  for (const WholeParameter& whole : unit_.parameters) stash_.push_back(std::move(whole.tensor().mutable_grad()));
}

void Gradients::unstash() {
  const auto cast = [&](const at::Tensor& gradient, std::size_t segment, c10::ScalarType least) {
    return gradient.defined() ? gradient.to(c10::promoteTypes(least, unit_.reduce_dtype(segment))) : gradient;
  };
  for (std::size_t parameter = 0; parameter < stash_.size(); ++parameter) {
    const at::Tensor& weight = unit_.parameters[parameter].tensor();
    weight.mutable_grad() = cast(stash_[parameter], segment_of(parameter), weight.scalar_type());
  }
  stash_.clear();
  for (std::size_t piece = 0; piece < partial.size(); ++piece) {
    if (partial[piece].defined())
      partial[piece] = partial[piece].to(unit_.reduce_dtype(unit_.store.layout().pieces[piece].segment));
  }
}

void Gradients::discard() {
  for (const WholeParameter& whole : unit_.parameters) whole.tensor().mutable_grad().reset();
  for (at::Tensor& rest : rests_) rest.reset();
  stash_.clear();
  for (std::size_t piece = 0; piece < slots_.size(); ++piece) {
    partial[piece].reset();
    slots_[piece].target.reset();
    slots_[piece].used = false;
    slots_[piece].is_lost = false;
  }
  unreduced = false;
  has_deferred_ = false;
}

void Gradients::abandon(bool has_reduced) {
  const bool was_waiting = std::exchange(was_waiting_, false);
  if ((was_waiting && !has_reduced) || std::ranges::any_of(slots_, &Slot::is_lost)) return;
  discard();
  for (std::size_t piece = 0; piece < slots_.size(); ++piece) slots_[piece].is_lost = was_waiting && is_owed(piece);
}

}  // namespace shoal::fsdp
