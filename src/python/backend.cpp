#include "python/bindings.hpp"

namespace shoal::python {

void bind_backend(pybind11::module_& /*module*/) {}

}  // namespace shoal::python
