#include "python/bindings.hpp"

namespace shoal::python {

void bind_checkpoint(pybind11::module_& /*module*/) {}

}  // namespace shoal::python
