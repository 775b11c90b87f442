#include "python/bindings.hpp"

PYBIND11_MODULE(_C, module) {
  // Our classes derive from c10d's, which this import registers.
  pybind11::module_::import("torch.distributed");
  shoal::python::bind_backend(module);
  shoal::python::bind_callbacks(module);
  shoal::python::bind_record_streams(module);
  shoal::python::bind_fsdp(module);
  shoal::python::bind_checkpoint(module);
  shoal::python::bind_survive(module);
}
