#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <cstddef>
#include <exception>
#include <functional>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

namespace shoal::fsdp {

/// The unit that each weight's storage belongs to.
using StorageOwners = std::unordered_map<const c10::StorageImpl*, std::size_t>;

/// Reports, before each op on this thread but the engine's own, the units whose weights are among its arguments. This
/// is how a unit is found whose module has no hooks, or whose weight another module uses directly.
class TouchWatch {
 public:
  using Handler = std::function<void(std::span<const std::size_t>)>;

  TouchWatch(const StorageOwners& owners, Handler handler) : owners_(owners), handler_(std::move(handler)) {}
  ~TouchWatch() { set_armed(false); }
  TouchWatch(const TouchWatch&) = delete;
  TouchWatch& operator=(const TouchWatch&) = delete;

  /// Disarm it on the thread that armed it.
  void set_armed(bool armed);
  /// The first exception of the handler, which LibTorch would have swallowed.
  std::exception_ptr take_error() { return std::exchange(error_, nullptr); }

 private:
  static std::unique_ptr<at::ObserverContext> on_op(const at::RecordFunction& op);
  void inspect(c10::ArrayRef<const c10::IValue> arguments);
  void collect(const c10::IValue& argument);

  const StorageOwners& owners_;
  Handler handler_;
  std::optional<at::CallbackHandle> callback_;
  std::vector<std::size_t> touched_;
  std::exception_ptr error_;
};

}  // namespace shoal::fsdp
