#include "fsdp/gradients/decoys.hpp"

#include <ATen/ops/zeros.h>

#include <string>
#include <utility>

#include "fsdp/runtime/storages.hpp"
#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {
namespace {

at::Tensor make_decoy(const at::Tensor& like, const std::string& message) {
  at::Tensor decoy = make_placeholder(like.sizes(), like.scalar_type(), like.device());
  withdraw(decoy, message);
  return decoy;
}

}  // namespace

Decoys::Decoys(Gradients& gradients)
    : gradients_(gradients),
      tensors_(gradients.unit().parameters.size()),
      summands_(tensors_.size()),
      shown_(tensors_.size()) {}

const at::Tensor& Decoys::decoy_of(std::size_t parameter) {
  const WholeParameter& whole = gradients_.unit().parameters[parameter];
  at::Tensor& decoy = tensors_[parameter];
  at::Tensor& summand = summands_[parameter];
  if (!decoy.defined() || decoy.dtype() != whole.values().dtype()) {
    decoy = make_decoy(whole.values(),
                       c10::str("The gradient of '", whole.name(), "' is in the shards, not in the module's ",
                                "whole parameter. Use it outside forward, after reshard() if the unit has ",
                                "kept its weights, and build optimizers on the parameters() of the object ",
                                "that fully_shard or replicate returned."));
    summand.reset();
  }
  if (takes_sums_ && !summand.defined())
    summand = gradients_.unit().adapter->wrap_gradient(GradientOf::Whole, parameter, decoy);
  return takes_sums_ ? summand : decoy;
}

bool Decoys::is_decoy(std::size_t parameter, const at::Tensor& grad) const {
  return grad.defined() && (grad.is_same(tensors_[parameter]) || grad.is_same(summands_[parameter]));
}

void Decoys::show(bool takes_sums) {
  is_showing_ = true;
  takes_sums_ = takes_sums;
  for (std::size_t parameter = 0; parameter < tensors_.size(); ++parameter) {
    const WholeParameter& whole = gradients_.unit().parameters[parameter];
    if (whole.tensor().grad().defined()) shown_[parameter] = Shown::Unsynced;
    if (whole.tensor().grad().defined() || !gradients_.exists(parameter)) continue;
    whole.tensor().mutable_grad() = decoy_of(parameter);
    shown_[parameter] = Shown::Decoy;
  }
}

void Decoys::open(std::size_t parameter) {
  const WholeParameter& whole = gradients_.unit().parameters.at(parameter);
  if (!takes_sums_ || !is_decoy(parameter, whole.tensor().grad())) return;
  whole.tensor().mutable_grad() = at::zeros(whole.values().sizes(), whole.values().options());
  shown_[parameter] = Shown::Unsynced;
}

void Decoys::show_on_shards() {
  if (!gradients_.has_unsynced()) return;
  const std::vector<Shard>& shards = gradients_.unit().store.shards();
  on_shards_.resize(shards.size());
  for (std::size_t piece = 0; piece < shards.size(); ++piece) {
    if (!gradients_.has_unsynced(piece)) continue;
    at::Tensor& grad = shards[piece].parameter.mutable_grad();
    const bool lacks_one = !grad.defined();
    if (lacks_one) {
      grad = make_decoy(shards[piece].local,
                        c10::str("The gradient of '", name_of(shards[piece]), "' waits for a backward ",
                                 "with sync. To drop it, set it to none, or call the model's zero_grad."));
    }
    on_shards_[piece] = {grad, grad._version(), lacks_one};
  }
}

void Decoys::take_from_shards() {
  const UnitState& unit = gradients_.unit();
  const std::vector<ShardGradient> shown = std::exchange(on_shards_, {});
  for (std::size_t piece = 0; piece < shown.size(); ++piece) {
    const ShardGradient& before = shown[piece];
    if (!before.tensor.defined()) continue;
    at::Tensor& grad = unit.store.shards()[piece].parameter.mutable_grad();
    const bool is_same = grad.is_same(before.tensor);
    if (is_same && before.is_decoy) {
      grad.reset();
    } else if (!grad.defined() || (!(is_same && grad._version() == before.version) && !grad.any().item<bool>())) {
      gradients_.drop_unsynced(piece, unit.store.layout().pieces[piece].parameters, /*set_to_none=*/true);
    }
  }
}

void Decoys::take(bool takes_gradients) {
  const UnitState& unit = gradients_.unit();
  is_showing_ = false;
  const WholeParameter* stranded = nullptr;
  for (std::size_t piece = 0; piece < unit.store.shards().size(); ++piece) {
    std::vector<std::size_t> removed;
    std::vector<at::Tensor> given;
    for (const std::size_t parameter : unit.store.layout().pieces[piece].parameters) {
      at::Tensor& grad = unit.parameters[parameter].tensor().mutable_grad();
      const Shown shown = std::exchange(shown_[parameter], Shown::Nothing);
      if (is_decoy(parameter, grad)) {
        grad.reset();
        continue;
      }
      if (grad.defined() && !takes_gradients && !gradients_.unreduced) {
        stranded = &unit.parameters[parameter];
        grad.reset();
        continue;
      }
      gradients_.unreduced |= grad.defined();
      const bool is_added = grad.defined() && takes_sums_ && unit.controls.stands_in;
      if ((shown == Shown::Decoy && !is_added) || (shown == Shown::Unsynced && !grad.defined())) {
        removed.push_back(parameter);
        given.push_back(grad);
      }
    }
    if (!removed.empty()) gradients_.clear(piece, removed);
    for (std::size_t index = 0; index < removed.size(); ++index) {
      unit.parameters[removed[index]].tensor().mutable_grad() = given[index];
    }
  }
  take_from_shards();
  TORCH_CHECK(stranded == nullptr, "The whole parameter '", stranded->name(),
              "' got a gradient that never reached its ",
              "shard. Either it was assigned, or a backward ran unseen: Shoal needs autograd's own engine, not ",
              "compiled autograd, with RecordFunction callbacks enabled.");
}

void Decoys::without(c10::function_ref<void()> action) {
  const bool was_showing = is_showing_;
  take(/*takes_gradients=*/true);
  action();
  if (was_showing) show(takes_sums_);
}

void Decoys::hide(std::size_t parameter) {
  if (shown_[parameter] != Shown::Decoy) return;
  shown_[parameter] = Shown::Nothing;
  gradients_.unit().parameters[parameter].tensor().mutable_grad().reset();
}

void Decoys::drop() {
  is_showing_ = false;
  const UnitState& unit = gradients_.unit();
  for (std::size_t parameter = 0; parameter < tensors_.size(); ++parameter) {
    at::Tensor& grad = unit.parameters[parameter].tensor().mutable_grad();
    if (is_decoy(parameter, grad)) grad.reset();
  }
  shown_.assign(shown_.size(), Shown::Nothing);
  take_from_shards();
}

}  // namespace shoal::fsdp
