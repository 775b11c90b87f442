#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace shoal {

/// Why a checkpoint could not be saved or read. When one rank fails, all ranks get the error, and the group stays
/// usable.
class CheckpointError : public std::runtime_error {
 public:
  /// Python's CheckpointError.Kind has the same numbers.
  enum class Kind : std::uint8_t {
    NotFound,  ///< There is no checkpoint at all. One that lacks a file is Damaged instead.
    Damaged,   ///< A file is missing, malformed, or not what was written.
    Unfit,     ///< The format is too new, or the contents and the model or optimizer do not fit each other.
    System,    ///< The operating system refused something, such as a write to a full disk.
  };

  CheckpointError(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace shoal
