#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

/// Keeps collectives that callbacks issue from pairing with the wrong calls of other ranks.
///
/// A callback runs at once if its future is complete, and otherwise later, on another thread, so ranks can issue the
/// same calls in different orders.
///
/// A callback that Shoal sees being attached, as it does Python's, gets a *name* that is the same on all ranks wherever
/// it runs. Its calls carry the name in their labels, and so pair only with each other.
///
/// C++ attaches callbacks unseen, and one that runs at once looks like its caller. *Program order* is the one in which
/// every callback runs at once. A call that keeps to it goes as any other. One that has been overtaken says in its
/// label where it came from, and so pairs only with the same call, overtaken in the same way.
namespace shoal::backend {

/// A place in program order: the moments at which the futures of the enclosing callbacks were handed out, outermost
/// first. Places compare as words do.
using Place = std::vector<std::uint64_t>;

/// Counts up, for the whole process, because a callback of one group may call another.
std::uint64_t next_moment();

/// Names the callbacks that one thread, or one callback, attaches: each after the last future that it asked for.
class CallbackNames {
 public:
  struct Call {
    std::weak_ptr<const void> group;
    bool is_message = false;
    std::uint64_t number = 0;
  };

  /// Those of the code that this thread is running.
  static CallbackNames& current();

  void note_future(Call call) { latest_ = std::move(call); }
  /// Nothing for code that has had nothing to do with Shoal's futures.
  std::optional<std::string> next();

 private:
  friend class CallbackScope;
  friend class CallOrder;
  std::string owner_;  // The name of the callback that attaches them, if any.
  std::optional<Call> latest_;
  std::deque<Call> recent_;
};

/// While it lives, this thread runs the callbacks of one call, or one named callback.
class CallbackScope {
 public:
  /// `origin` names the call alike on all ranks. An empty place is overtaken by everything.
  CallbackScope(Place place, std::string origin);
  explicit CallbackScope(const std::string& name);
  ~CallbackScope();
  CallbackScope(const CallbackScope&) = delete;
  CallbackScope& operator=(const CallbackScope&) = delete;

  static bool is_open();
  /// Empty outside callbacks.
  static Place current_place();

 private:
  friend class CallbackNames;
  friend class CallOrder;
  Place place_;
  std::string origin_;
  CallbackNames names_;
  int calls_ = 0;
  CallbackScope* outer_;
};

/// The collectives of one group. Its owner admits them one at a time, in the order in which they are queued.
class CallOrder {
 public:
  /// For a collective that this thread issues. Returns what to add to its label, if anything.
  std::string admit();

 private:
  Place furthest_;
};

}  // namespace shoal::backend
