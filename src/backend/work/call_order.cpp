#include "backend/work/call_order.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "comm/hash.hpp"

namespace shoal::backend {
namespace {

std::atomic<std::uint64_t> moments{0};
thread_local CallbackScope* innermost_scope = nullptr;

}  // namespace

std::uint64_t next_moment() { return moments.fetch_add(1, std::memory_order_relaxed) + 1; }

CallbackNames& CallbackNames::current() {
  thread_local CallbackNames outermost;
  return innermost_scope ? innermost_scope->names_ : outermost;
}

// The group is left out of the name: in a hierarchical sum, callbacks of different groups meet in a third. Calls with
// one number, in one group or several, are told apart by counting.
std::optional<std::string> CallbackNames::next() {
  constexpr std::size_t kMostRemembered = 256;
  if (!latest_ && owner_.empty()) return std::nullopt;
  const Call call = latest_.value_or(Call{});
  const auto earlier = std::ranges::count_if(recent_, [&](const Call& other) {
    return other.is_message == call.is_message && other.number == call.number && !(latest_ && other.group.expired());
  });
  recent_.push_back(call);
  if (recent_.size() > kMostRemembered) recent_.pop_front();

  std::string name = earlier == 0 ? "a callback" : "callback " + std::to_string(earlier + 1);
  if (latest_) name += (call.is_message ? " of message " : " of call ") + std::to_string(call.number);
  // Callbacks may attach each other without end, so a name cannot spell out its owner's.
  if (!owner_.empty()) name += " inside #" + std::to_string(comm::Hash().add(owner_).value() % 1'000'000'000);
  return name;
}

CallbackScope::CallbackScope(const std::string& name) : CallbackScope(current_place(), name) { names_.owner_ = name; }

CallbackScope::CallbackScope(Place place, std::string origin)
    : place_(std::move(place)), origin_(std::move(origin)), outer_(std::exchange(innermost_scope, this)) {}

CallbackScope::~CallbackScope() { innermost_scope = outer_; }

bool CallbackScope::is_open() { return innermost_scope != nullptr; }

Place CallbackScope::current_place() { return innermost_scope ? innermost_scope->place_ : Place(); }

std::string CallOrder::admit() {
  CallbackScope* scope = innermost_scope;
  if (!scope) {
    furthest_.assign(1, next_moment());
    return {};
  }
  ++scope->calls_;
  Place place = scope->place_;
  place.push_back(next_moment());
  if (scope->names_.owner_.empty() && !scope->place_.empty() && place > furthest_) {
    furthest_ = std::move(place);
    return {};
  }
  return "collective " + std::to_string(scope->calls_) + " from " + scope->origin_;
}

}  // namespace shoal::backend
