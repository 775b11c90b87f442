#include "python/bindings.hpp"

namespace shoal::python {

void bind_fsdp(pybind11::module_& /*module*/) {}

}  // namespace shoal::python
