#pragma once

#include <sstream>
#include <string>

#include "shoal/checkpoint/error.hpp"

namespace shoal::checkpoint {

using Kind = CheckpointError::Kind;

template <typename... Pieces>
std::string concat(const Pieces&... pieces) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << pieces);
  return text.str();
}

template <typename... Pieces>
[[noreturn]] void fail(Kind kind, const Pieces&... pieces) {
  throw CheckpointError(kind, concat(pieces...));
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
