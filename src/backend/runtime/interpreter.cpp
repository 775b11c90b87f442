#include "backend/runtime/interpreter.hpp"

#include <c10/util/Exception.h>

#include <exception>
#include <utility>

#include "backend/runtime/flight_log.hpp"
#include "backend/runtime/refusal.hpp"
#include "shoal/backend/error.hpp"

namespace shoal::backend {
namespace {

Interpreter installed;
thread_local std::exception_ptr interruption;

}  // namespace

void install(const Interpreter& interpreter) { installed = interpreter; }

bool interrupted() {
  try {
    FlightEntry::note_blocked();
    if (!interruption && installed.check_signals) installed.check_signals();
  } catch (...) {
    interruption = std::current_exception();
  }
  return interruption != nullptr;
}

void throw_if_interrupted() {
  if (interruption) std::rethrow_exception(std::exchange(interruption, nullptr));
}

void refuse(const std::string& message) {
  if (installed.refuse) installed.refuse(message);
  throw c10::ValueError(message);
}

std::exception_ptr to_exception(const comm::Error& error) {
  return installed.to_exception ? installed.to_exception(error) : std::make_exception_ptr(GroupError(error));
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

void shoal::throw_group_error(const comm::Error& error) { std::rethrow_exception(backend::to_exception(error)); }
