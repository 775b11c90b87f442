#include "backend/runtime/interpreter.hpp"

#include <exception>
#include <utility>

namespace shoal::backend {
namespace {

Interpreter installed;
thread_local std::exception_ptr interruption;

}  // namespace

void install(const Interpreter& interpreter) { installed = interpreter; }

bool interrupted() {
  try {
    if (!interruption && installed.check_signals) installed.check_signals();
  } catch (...) {
    interruption = std::current_exception();
  }
  return interruption != nullptr;
}

void throw_if_interrupted() {
  if (interruption) std::rethrow_exception(std::exchange(interruption, nullptr));
}

bool interpreter_has_ended() { return installed.has_ended && installed.has_ended(); }

void run_unlocked(const std::function<void()>& waiting) {
  if (installed.run_unlocked) {
    installed.run_unlocked(waiting);
  } else {
    waiting();
  }
}

}  // namespace shoal::backend
