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

/// An asynchronous call. It progresses whether or not anyone waits. Its buffers must stay valid until it ends.
///
/// A collective's timeout counts from when it begins to run. A message may stand for as long as the group lives: the
/// group's timeout counts only from the first wait() or start_clock(), or, for a send, from the group's destruction.
/// A timeout in the message's CallOptions counts from the start.
class Request {
 public:
  struct State;
  explicit Request(std::shared_ptr<State> state) : state_(std::move(state)) {}

  bool done() const;
  /// Throws the call's Error if it failed.
  void wait() const;
  /// As wait(), but returns false if the call is still running after `patience`. For a message that takes the place
  /// of the group's timeout.
  bool wait_for(std::chrono::milliseconds patience) const;
  /// Makes a message's timeout count from now, for a caller that waits through the Completion.
  void start_clock() const;
  /// For a receive that is done, the rank that sent.
  int source() const;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace shoal::comm
