#include <string>

#include "backend/work/call_order.hpp"
#include "python/bindings.hpp"

namespace shoal::python {

void bind_callbacks(pybind11::module_& module) {
  module.def("_name_callback", [] { return backend::CallbackNames::current().next(); });
  module.def("_run_callback", [](const std::string& name, pybind11::handle callback, pybind11::handle future) {
    const backend::CallbackScope scope(name);
    return callback(future);
  });
}

}  // namespace shoal::python
