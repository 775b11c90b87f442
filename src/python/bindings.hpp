#pragma once

#include <torch/csrc/utils/pybind.h>

#include <functional>

/// Each function adds one layer to the extension shoal._C.
namespace shoal::python {

/// pybind11 would turn a bare std::function into a Python function that keeps the GIL while it waits.
struct Waiter {
  std::function<void()> wait;
};

void bind_backend(pybind11::module_& module);
void bind_callbacks(pybind11::module_& module);
void bind_record_streams(pybind11::module_& module);
void bind_fsdp(pybind11::module_& module);
void bind_spread_tensors(pybind11::module_& module);
void bind_checkpoint(pybind11::module_& module);
void bind_survive(pybind11::module_& module);

}  // namespace shoal::python
