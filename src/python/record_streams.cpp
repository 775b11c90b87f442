#include "shoal/backend/record_streams.hpp"

#include <pybind11/stl.h>

#include <optional>

#include "python/bindings.hpp"

namespace shoal::python {

void bind_record_streams(pybind11::module_& module) {
  // Python keeps the nesting, because its scopes need not end in the order, or on the thread, that C++ requires.
  module.def("_exchange_avoid_record_streams", [](std::optional<bool> choice) {
    thread_local std::optional<AvoidRecordStreams> scope;
    const std::optional<bool> outer = AvoidRecordStreams::current();
    scope.reset();
    if (choice) scope.emplace(*choice);
    return outer;
  });
}

}  // namespace shoal::python
