#pragma once

#include <cstdint>
#include <string>
#include <vector>

/// Keeps collectives that callbacks issue from pairing with the wrong calls of other ranks.
///
/// A callback runs at once if its future is complete, and otherwise later, on another thread, so ranks can issue the
/// same calls in different orders. *Program order* is the one in which every callback runs at once. A call that keeps
/// to it goes as any other. One that has been overtaken says in its label where it came from, and so pairs only with
/// the same call, overtaken in the same way.
namespace shoal::backend {

/// A place in program order: the moments at which the futures of the enclosing callbacks were handed out, outermost
/// first. Places compare as words do.
using Place = std::vector<std::uint64_t>;

/// Counts up, for the whole process, because a callback of one group may call another.
std::uint64_t next_moment();

/// While it lives, this thread runs the callbacks of one call.
class CallbackScope {
 public:
  /// `origin` names the call alike on all ranks. An empty place is overtaken by everything.
  CallbackScope(Place place, std::string origin);
  ~CallbackScope();
  CallbackScope(const CallbackScope&) = delete;
  CallbackScope& operator=(const CallbackScope&) = delete;

  static bool is_open();
  /// Empty outside callbacks.
  static Place current_place();

 private:
  friend class CallOrder;
  Place place_;
  std::string origin_;
  int calls_ = 0;
  CallbackScope* outer_;
};

/// The collectives of one group. Its owner admits them one at a time, in the order in which they are queued.
class CallOrder {
 public:
  /// For a collective that this thread issues. Returns what to add to its label, which is nothing in program order.
  std::string admit();

 private:
  Place furthest_;
};

}  // namespace shoal::backend
