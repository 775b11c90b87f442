#include "backend/work/call_order.hpp"

#include <atomic>
#include <utility>

namespace shoal::backend {
namespace {

std::atomic<std::uint64_t> moments{0};
thread_local CallbackScope* innermost_scope = nullptr;

}  // namespace

std::uint64_t next_moment() { return moments.fetch_add(1, std::memory_order_relaxed) + 1; }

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
  if (!scope->place_.empty() && place > furthest_) {
    furthest_ = std::move(place);
    return {};
  }
  return "collective " + std::to_string(scope->calls_) + " from " + scope->origin_;
}

}  // namespace shoal::backend
