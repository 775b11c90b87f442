#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <string>

#include "shoal/comm/error.hpp"

namespace shoal::backend {

/// What a process that runs Python needs of the backend. The extension installs it when it is loaded.
struct Interpreter {
  /// Runs signal handlers, which may throw. Any thread may call it.
  void (*check_signals)() = nullptr;
  /// Runs something that waits for other threads, without the lock that they may need.
  void (*run_unlocked)(const std::function<void()>&) = nullptr;
  bool (*has_ended)() = nullptr;
  /// Throws its error for a bad argument. Any thread may call it.
  void (*refuse)(const std::string& message) = nullptr;
  /// Makes its error for a group's. Any thread may call it.
  std::exception_ptr (*to_exception)(const comm::Error& error) = nullptr;
};

void install(const Interpreter& interpreter);

/// How often a wait asks interrupted().
inline constexpr std::chrono::milliseconds kInterruptPoll{50};

/// Whether a signal handler wants this thread's wait to end. Its exception is kept for throw_if_interrupted().
bool interrupted();
void throw_if_interrupted();

/// What throw_group_error() throws.
std::exception_ptr to_exception(const comm::Error& error);

void run_unlocked(const std::function<void()>& waiting);

/// Whether the process is exiting and can no longer run, or even drop, a callback of the user's.
bool interpreter_has_ended();

}  // namespace shoal::backend
