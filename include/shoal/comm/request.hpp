#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "shoal/comm/error.hpp"

namespace shoal::comm {

/// How an asynchronous call ended.
struct Outcome {
  std::optional<Error> error;
  int source = -1;  ///< For a receive, the rank that sent.
};

/// Runs once when a call ends, before its Request reports that, on a progress thread or on the thread that started
/// the call. It may start further calls and drop the last reference to the communicator. It must not throw. Later
/// calls of the group wait for it, so it must not wait for them.
using Completion = std::function<void(const Outcome&)>;

/// An asynchronous call. It progresses and meets its deadline whether or not anyone waits. Its buffers must stay
/// valid until it ends.
class Request {
 public:
  struct State;
  explicit Request(std::shared_ptr<State> state) : state_(std::move(state)) {}

  bool done() const;
  /// Throws the call's Error if it failed.
  void wait() const;
  /// As wait(), but returns false if the call is still running after `patience`.
  bool wait_for(std::chrono::milliseconds patience) const;
  /// For a receive that is done, the rank that sent.
  int source() const;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace shoal::comm
