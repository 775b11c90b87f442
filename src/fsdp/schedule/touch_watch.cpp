#include "fsdp/schedule/touch_watch.hpp"

#include <utility>

#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {
namespace {

/// More than one when a sharded model runs inside another.
thread_local std::vector<TouchWatch*> armed_watches;

}  // namespace

void TouchWatch::set_armed(bool armed) {
  if (armed == callback_.has_value()) return;
  if (armed) {
    callback_ = at::addThreadLocalCallback(
        at::RecordFunctionCallback(on_op).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
    armed_watches.push_back(this);
  } else {
    at::removeCallback(*std::exchange(callback_, std::nullopt));
    std::erase(armed_watches, this);
  }
}

std::unique_ptr<at::ObserverContext> TouchWatch::on_op(const at::RecordFunction& op) {
  for (TouchWatch* watch : armed_watches) watch->inspect(op.inputs());
  return nullptr;
}

void TouchWatch::collect(const c10::IValue& argument) {
  if (argument.isTensor()) {
    const at::Tensor& tensor = argument.toTensor();
    if (!tensor.defined()) return;
    const auto owner = owners_.find(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
    if (owner != owners_.end()) touched_.push_back(owner->second);
  } else if (argument.isList()) {
    for (const c10::IValue& element : argument.toListRef()) collect(element);
  }
}

void TouchWatch::inspect(c10::ArrayRef<const c10::IValue> arguments) {
  if (PlainOps::active() || error_) return;
  touched_.clear();
  for (const c10::IValue& argument : arguments) collect(argument);
  if (touched_.empty()) return;
  try {
    handler_(touched_);
  } catch (...) {
    error_ = std::current_exception();
  }
}

}  // namespace shoal::fsdp
