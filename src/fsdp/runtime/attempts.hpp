#pragma once

#include <exception>

namespace shoal::fsdp {

/// Runs several actions although some throw, and keeps the first exception.
class Attempts {
 public:
  template <typename Action>
  void operator()(const Action& action) {
    try {
      action();
    } catch (...) {
      if (!error_) error_ = std::current_exception();
    }
  }

  bool failed() const { return error_ != nullptr; }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::exception_ptr error_;
};

}  // namespace shoal::fsdp
