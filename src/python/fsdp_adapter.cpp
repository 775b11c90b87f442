#include "python/fsdp_adapter.hpp"

#include <torch/csrc/autograd/python_variable.h>

#include <stdexcept>

namespace py = pybind11;

namespace shoal::python {
namespace {

enum PlaceField : std::uint8_t { Dictionary, Key, Inside, Outside };

PyObject* field(py::handle place, PlaceField index) { return PyTuple_GET_ITEM(place.ptr(), index); }

py::object local_of(py::handle dtensor) {
  static const py::handle name = PyUnicode_InternFromString("_local_tensor");
  return dtensor.attr(name);
}

}  // namespace

WeakObject::~WeakObject() {
  if (Py_IsInitialized() != 0) {
    const PyGILState_STATE state = PyGILState_Ensure();
    reference_.dec_ref();
    PyGILState_Release(state);
  }
}

py::object WeakObject::require() const {
  py::object object = get();
  if (object.is_none()) throw std::runtime_error("shoal: the sharded model was deleted before its backward ran");
  return object;
}

void PythonAdapter::adopt_replacements(py::handle owner) const {
  if (exposed_) return;
  for (const py::handle place : py::list(owner.attr("places"))) {
    if (PyDict_GetItem(field(place, Dictionary), field(place, Key)) != field(place, Outside)) {
      owner.attr("adopt")();
      return;
    }
  }
}

void PythonAdapter::refresh(std::span<Shard> shards) {
  const py::gil_scoped_acquire gil;
  const py::object owner = owner_.get();
  if (owner.is_none()) return;
  adopt_replacements(owner);
  const py::list dtensors = owner.attr("dtensors");
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const py::object dtensor = dtensors[i];
    shards[i].parameter = THPVariable_Unpack(dtensor.ptr());
    shards[i].local = THPVariable_Unpack(local_of(dtensor).ptr());
  }
}

void PythonAdapter::rest(std::span<Shard> shards) {
  // Module.to() swaps the contents of a DTensor, which torch refuses while C++ holds it.
  for (Shard& shard : shards) shard.parameter = shard.local;
}

void PythonAdapter::expose(bool whole) {
  if (whole == exposed_ || Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  const py::object owner = owner_.get();
  if (owner.is_none()) return;
  adopt_replacements(owner);
  exposed_ = whole;
  for (const py::handle place : py::list(owner.attr("places"))) {
    if (PyDict_SetItem(field(place, Dictionary), field(place, Key), field(place, whole ? Inside : Outside)) != 0) {
      throw py::error_already_set();
    }
  }
}

at::Tensor PythonAdapter::wrap_gradient(std::size_t index, const at::Tensor& local) {
  const py::gil_scoped_acquire gil;
  const py::object owner = owner_.get();
  return owner.is_none() ? local : owner.attr("wrap_gradient")(index, local).cast<at::Tensor>();
}

at::Tensor PythonAdapter::unwrap_gradient(const at::Tensor& gradient) {
  const py::gil_scoped_acquire gil;
  const py::object owner = owner_.get();
  return owner.is_none() ? gradient : owner.attr("unwrap_gradient")(gradient).cast<at::Tensor>();
}

bool PythonAdapter::is_unreachable(const at::Tensor& wrapped, const at::Tensor& local) {
  // Each tensor is held by the engine and by its Python object.
  if (wrapped.use_count() != 2 || local.use_count() != 2 || local.storage().use_count() != 1) return false;
  const py::gil_scoped_acquire gil;
  const py::object outer = py::cast(wrapped);
  const py::object inner = local_of(outer);
  // Each Python object is held by its tensor and by this function, and the inner one by the outer too.
  return outer.ref_count() == 2 && inner.ref_count() == 3 && THPVariable_Unpack(inner.ptr()).is_same(local);
}

at::Tensor PythonCollective::allocate(std::int64_t numel, c10::ScalarType dtype, c10::Device device) {
  const py::gil_scoped_acquire gil;
  return collective_.require().attr("allocate")(numel, dtype, device).cast<at::Tensor>();
}

c10::intrusive_ptr<c10d::Work> PythonCollective::run(const at::Tensor& output, const at::Tensor& input,
                                                     const Group& /*group*/) {
  const py::gil_scoped_acquire gil;
  collective_.require().attr("run")(output, input);
  return nullptr;
}

}  // namespace shoal::python
