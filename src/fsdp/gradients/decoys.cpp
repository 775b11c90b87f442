#include "fsdp/gradients/decoys.hpp"

#include <utility>

#include "fsdp/runtime/storages.hpp"
#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {

Decoys::Decoys(Gradients& gradients)
    : gradients_(gradients), tensors_(gradients.unit().parameters.size()), shown_(tensors_.size()) {}

void Decoys::show() {
  for (std::size_t parameter = 0; parameter < tensors_.size(); ++parameter) {
    if (!gradients_.exists(parameter)) continue;
    const WholeParameter& whole = gradients_.unit().parameters[parameter];
    const at::Tensor& values = whole.values();
    at::Tensor& decoy = tensors_[parameter];
    if (!decoy.defined() || decoy.dtype() != values.dtype()) {
      decoy = make_placeholder(values.sizes(), values.scalar_type(), values.device());
      withdraw(decoy, c10::str("The gradient of '", whole.name(), "' is in the shards, not in the module's whole ",
                               "parameter. Use it outside forward, and build optimizers on the parameters() of the ",
                               "object that fully_shard or replicate returned."));
    }
    whole.tensor().mutable_grad() = decoy;
    shown_[parameter] = true;
  }
}

void Decoys::take() {
  const UnitState& unit = gradients_.unit();
  const WholeParameter* stranded = nullptr;
  for (std::size_t piece = 0; piece < unit.store.shards().size(); ++piece) {
    std::vector<std::size_t> removed;
    for (const std::size_t parameter : unit.store.layout().pieces[piece].parameters) {
      const at::Tensor grad = std::move(unit.parameters[parameter].tensor().mutable_grad());
      if (!grad.defined() && shown_[parameter]) removed.push_back(parameter);
      if (grad.defined() && !grad.is_same(tensors_[parameter])) stranded = &unit.parameters[parameter];
      shown_[parameter] = false;
    }
    if (!removed.empty()) gradients_.clear(piece, removed);
  }
  TORCH_CHECK(stranded == nullptr, "The whole parameter '", stranded->name(),
              "' got a gradient that never reached its ",
              "shard. Either it was assigned, or a backward ran unseen: Shoal needs autograd's own engine, not ",
              "compiled autograd, with RecordFunction callbacks enabled.");
}

void Decoys::drop() {
  for (const WholeParameter& whole : gradients_.unit().parameters) whole.tensor().mutable_grad().reset();
  shown_.assign(shown_.size(), false);
}

}  // namespace shoal::fsdp
