#pragma once

#include <c10/util/Exception.h>

#include <string>
#include <vector>

#include "shoal/comm/error.hpp"

namespace shoal {

/// A failure of a group, as torch's error. It has no C++ backtrace, which would bury the report and differ from rank to
/// rank.
class GroupError : public c10::DistBackendError {
 public:
  explicit GroupError(const comm::Error& error)
      : DistBackendError(std::string(error.what())), kind_(error.kind()), culprits_(error.culprits()) {}

  comm::ErrorKind kind() const { return kind_; }
  /// The ranks at fault, if they are known, by their ranks in the job.
  const std::vector<int>& culprits() const { return culprits_; }

 private:
  comm::ErrorKind kind_;
  std::vector<int> culprits_;
};

/// Throws a GroupError. In a process that has imported Shoal into Python, it throws Python's error of that kind.
[[noreturn]] void throw_group_error(const comm::Error& error);

}  // namespace shoal
