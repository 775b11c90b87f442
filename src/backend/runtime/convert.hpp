#pragma once

#include <c10/core/ScalarType.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include <exception>

#include "backend/runtime/interpreter.hpp"
#include "shoal/comm/types.hpp"

/// Translations between torch's vocabulary and comm's.
namespace shoal::backend {

/// Byte for a dtype that has no arithmetic.
comm::DataType to_data_type(at::ScalarType dtype);

/// Refuses a dtype that cannot be reduced that way.
comm::Reduction to_reduction(const c10d::ReduceOp& op, at::ScalarType dtype);

/// In a catch block: the exception that torch's users should see in place of the current one.
std::exception_ptr current_exception_for_torch();

/// Calls into comm. Its errors come out as torch's, and an interruption as what the signal handler threw.
template <typename Function>
auto translating_errors(Function&& function) {
  try {
    auto result = function();
    throw_if_interrupted();
    return result;
  } catch (...) {
    throw_if_interrupted();
    std::rethrow_exception(current_exception_for_torch());
  }
}

}  // namespace shoal::backend
