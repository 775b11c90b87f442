#pragma once

#include <sstream>
#include <string>

#include "shoal/checkpoint/error.hpp"

namespace shoal::checkpoint {

using Kind = CheckpointError::Kind;

template <typename... Values>
std::string concat(const Values&... values) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << values);
  return text.str();
}

template <typename... Values>
[[noreturn]] void fail(Kind kind, const Values&... values) {
  throw CheckpointError(kind, concat(values...));
}

/// Runs `read`, and puts the name of what it reads before the message of its CheckpointError.
template <typename Read>
auto reading(const std::string& name, const Read& read) {
  try {
    return read();
  } catch (const CheckpointError& error) {
    fail(error.kind(), name, error.kind() == Kind::Damaged ? " is damaged: " : ": ", error.what());
  }
}

}  // namespace shoal::checkpoint
