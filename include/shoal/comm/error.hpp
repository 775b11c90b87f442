#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace shoal::comm {

enum class ErrorKind : std::uint8_t {
  Mismatch,  ///< Ranks made different calls.
  PeerLost,  ///< A rank died, left early or was cut off.
  Timeout,   ///< A rank did not enter a call, or did not finish it, in time.
  Aborted,   ///< A rank called abort() or was interrupted.
  System,    ///< The operating system refused something, or a peer broke the protocol.
};

/// A failure of the group. Every rank that can still answer gets the same one, and the group then fails every
/// further call with it. The first line of what() names the ranks at fault, each as "rank N", and no others.
/// The outputs of a failed call hold unspecified values, except after a Mismatch, which leaves them untouched.
///
/// A bad argument throws std::invalid_argument instead, before anything is sent, and leaves the group usable.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, std::vector<int> culprits = {})
      : std::runtime_error(message), kind_(kind), culprits_(std::move(culprits)) {}

  ErrorKind kind() const { return kind_; }
  /// The ranks at fault, numbered as in the message (see Options::names).
  const std::vector<int>& culprits() const { return culprits_; }

 private:
  ErrorKind kind_;
  std::vector<int> culprits_;
};

}  // namespace shoal::comm
