#include "fsdp/runtime/write_watch.hpp"

#include <torch/library.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "comm/os/process.hpp"

namespace shoal::fsdp {
namespace {

/// Every call passes it, below autograd and tensor subclasses, and only factories have kernels there.
constexpr c10::DispatchKey kWatchKey = c10::DispatchKey::BackendSelect;

struct WatchedThread {
  std::weak_ptr<WriteObserver> observer;
  comm::OwnerProcess process;
  int pauses = 0;
};

thread_local WatchedThread watched_thread;

/// Their schemas do not say that they write their first argument, but their names do.
bool is_writing_collective(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("c10d::") && schema.name().ends_with('_');
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

void announce_all(const c10::IValue& value, Write write) {
  if (value.isTensor()) announce_write(value.toTensor(), write);
  if (!value.isList()) return;
  for (const c10::IValue& element : value.toListRef()) announce_all(element, write);
}

void watch_operators() {
  // Never destroyed, since other threads may still call operators at the exit.
  auto& libraries = *new std::map<std::string, torch::Library>;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || op->hasKernelForDispatchKey(kWatchKey) || op->hasTag(at::Tag::inplace_view)) continue;
    const c10::FunctionSchema& schema = op->schema();
    if (!is_writing_collective(schema) && std::ranges::none_of(schema.arguments(), is_written)) continue;
    const std::string space(name.getNamespace().value_or(""));
    libraries.try_emplace(space, torch::Library::IMPL, space, kWatchKey, __FILE__, __LINE__)
        .first->second.impl(c10::toString(name).c_str(),
                            torch::CppFunction::makeFromBoxedFunction<announce_and_call>());
  }
}

}  // namespace

void observe_writes(std::weak_ptr<WriteObserver> observer) {
  static std::once_flag once;
  std::call_once(once, watch_operators);
  watched_thread.observer = std::move(observer);
  watched_thread.process = {};
}

std::shared_ptr<WriteObserver> write_observer() {
  const WatchedThread& thread = watched_thread;
  return thread.pauses == 0 && thread.process.is_this_process() ? thread.observer.lock() : nullptr;
}

void announce_write(const at::Tensor& tensor, Write write) {
  const std::shared_ptr<WriteObserver> observer = write_observer();
  if (!observer || !tensor.defined() || !tensor.is_cpu() || tensor.layout() != c10::kStrided) return;
  if (tensor.is_nested() || !tensor.has_storage() || tensor.numel() == 0) return;
  const Unobserved own_writes;
  observer->before_write(tensor, write);
}

void announce_and_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (write_observer()) {
    const c10::FunctionSchema& schema = op.schema();
    const bool zeroes = schema.name() == "aten::zero_" || schema.name() == "aten::_foreach_zero_";
    const auto values = torch::jit::last(*stack, schema.arguments().size());
    for (std::size_t index = 0; index < values.size(); ++index) {
      if (is_written(schema.arguments()[index]) || (index == 0 && is_writing_collective(schema)))
        announce_all(values[index], zeroes ? Write::Replaces : Write::Changes);
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kWatchKey), stack);
}

Unobserved::Unobserved() { ++watched_thread.pauses; }

Unobserved::~Unobserved() { --watched_thread.pauses; }

}  // namespace shoal::fsdp
