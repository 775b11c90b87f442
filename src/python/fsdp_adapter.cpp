#include "python/fsdp_adapter.hpp"

#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace py = pybind11;

namespace shoal::python {
namespace {

/// The attributes that every pass reads.
struct Names {
  py::handle local_tensor = PyUnicode_InternFromString("_local_tensor");
  py::handle whole = PyUnicode_InternFromString("whole");
  py::handle sharded = PyUnicode_InternFromString("sharded");
  py::handle places = PyUnicode_InternFromString("places");
};

const Names& names() {
  static const Names interned;
  return interned;
}

py::object local_of(py::handle dtensor) { return dtensor.attr(names().local_tensor); }

PyObject* field(py::handle tuple, int index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }

/// `place` starts with a dictionary and a key.
PyObject* value_at(py::handle place) { return PyDict_GetItem(field(place, 0), field(place, 1)); }

py::object tensor_of(py::handle parameter, bool whole) {
  return parameter.attr(whole ? names().whole : names().sharded);
}

/// torch.utils.swap_tensors, which Module.to() uses, leaves a tensor's hooks listed but disconnected.
void reconnect_hooks(py::handle dtensor, const at::Tensor& tensor) {
  namespace impl = torch::autograd::impl;
  const auto* variable = reinterpret_cast<const THPVariable*>(dtensor.ptr());
  if (!tensor.requires_grad()) return;
  if (variable->backward_hooks != nullptr && impl::hooks(tensor).empty()) {
    dtensor.attr("_backward_hooks") = py::reinterpret_borrow<py::object>(variable->backward_hooks);
  }
  if (variable->post_accumulate_grad_hooks != nullptr && !impl::post_acc_grad_hooks(tensor)) {
    dtensor.attr("_post_accumulate_grad_hooks") =
        py::reinterpret_borrow<py::object>(variable->post_accumulate_grad_hooks);
  }
}

bool still_holds(py::handle census) {
  const auto has_size = [](py::handle each) { return PyDict_Size(field(each, 0)) == PyLong_AsSsize_t(field(each, 1)); };
  const auto has_value = [](py::handle each) { return value_at(each) == field(each, 2); };
  const auto is_frozen = [](py::handle tensor) { return !THPVariable_Unpack(tensor.ptr()).requires_grad(); };
  const auto all = [&](int index, const auto& test) {
    const auto entries = py::reinterpret_borrow<py::list>(field(census, index));
    return std::all_of(entries.begin(), entries.end(), test);
  };
  return !census.is_none() && all(0, has_size) && all(1, has_value) && all(2, is_frozen);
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

py::object PythonAdapter::find(fsdp::GradientOf kind, std::size_t index) const {
  py::object unit = unit_->get();
  if (unit.is_none()) return unit;
  if (kind == fsdp::GradientOf::Shard) return py::list(unit.attr("shards"))[shards_[index]];
  return py::list(unit.attr("parameters"))[parameters_[index]];
}

py::list PythonAdapter::members() const {
  py::list members;
  const py::object unit = unit_->get();
  if (unit.is_none()) return members;
  const py::list shards = unit.attr("shards");
  const py::list parameters = unit.attr("parameters");
  for (const std::size_t index : shards_) members.append(shards[index]);
  if (shards.is(parameters)) return members;
  for (const std::size_t index : parameters_) members.append(parameters[index]);
  return members;
}

bool PythonAdapter::holds_all_places(const py::list& members) const {
  for (const py::handle member : members) {
    const py::object expected = tensor_of(member, exposed_);
    for (const py::handle place : py::list(member.attr(names().places))) {
      if (value_at(place) != expected.ptr()) return false;
    }
  }
  return true;
}

void PythonAdapter::refresh(std::span<Shard> shards, std::span<const void*> objects, bool trains) {
  const py::gil_scoped_acquire gil;
  const py::object unit = unit_->get();
  if (unit.is_none()) return;
  const py::list own = members();
  const bool is_changed = !holds_all_places(own);
  if (is_changed) {
    const bool was_exposed = exposed_;
    expose(false);
    unit.attr("adopt")(own);
    expose(was_exposed);
  }
  if (trains && (is_changed || !still_holds(unit.attr("census")))) unit.attr("take_census")();
  for (std::size_t index = 0; index < shards.size(); ++index) {
    const py::object dtensor = tensor_of(own[index], /*whole=*/false);
    shards[index].parameter = THPVariable_Unpack(dtensor.ptr());
    shards[index].local = THPVariable_Unpack(local_of(dtensor).ptr());
    // It stays when torch swaps the DTensor's contents.
    objects[index] = dtensor.ptr();
    reconnect_hooks(dtensor, shards[index].parameter);
  }
}

void PythonAdapter::expose(bool whole) {
  if (std::exchange(exposed_, whole) == whole || Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  for (const py::handle member : members()) {
    const py::object leaving = tensor_of(member, !whole);
    const py::object coming = tensor_of(member, whole);
    for (const py::handle place : py::list(member.attr(names().places))) {
      // What the user has put in a parameter's place stays there.
      if (value_at(place) != leaving.ptr()) continue;
      if (PyDict_SetItem(field(place, 0), field(place, 1), coming.ptr()) != 0) throw py::error_already_set();
    }
  }
}

void PythonAdapter::rewrap() {
  const py::gil_scoped_acquire gil;
  for (const py::handle member : members()) member.attr("rewrap")();
}

at::Tensor PythonAdapter::wrap_gradient(fsdp::GradientOf holder, std::size_t index, const at::Tensor& local) {
  const py::gil_scoped_acquire gil;
  const py::object member = find(holder, index);
  if (member.is_none()) return local;
  return member.attr("wrap_gradient")(local, holder == fsdp::GradientOf::Whole).cast<at::Tensor>();
}

fsdp::LocalGradient PythonAdapter::unwrap_gradient(fsdp::GradientOf holder, std::size_t index,
                                                   const at::Tensor& gradient) {
  const py::gil_scoped_acquire gil;
  const bool is_whole = holder == fsdp::GradientOf::Whole;
  if (is_whole) unit_->require();
  const py::object member = find(holder, index);
  if (member.is_none()) return {gradient};
  const py::tuple found = member.attr("unwrap_gradient")(gradient, is_whole);
  return {found[0].cast<at::Tensor>(), found[1].cast<std::optional<std::vector<Placement>>>()};
}

bool PythonAdapter::is_reusable(const at::Tensor& wrapped, const at::Tensor& local) {
  // Each tensor is held by the engine and by its Python object.
  if (wrapped.use_count() != 2 || local.use_count() != 2 || local.storage().use_count() != 1) return false;
  const py::gil_scoped_acquire gil;
  const py::object outer = py::cast(wrapped);
  const py::object inner = local_of(outer);
  // Each Python object is held by its tensor and by this function, and the inner one by the outer too.
  return outer.ref_count() == 2 && inner.ref_count() == 3 && THPVariable_Unpack(inner.ptr()).is_same(local);
}

std::vector<at::Tensor> PythonCodec::encode() {
  const py::gil_scoped_acquire gil;
  return codec_.require().attr("encode")().cast<std::vector<at::Tensor>>();
}

at::Tensor PythonCodec::decode(const std::vector<at::Tensor>& joined, bool for_passes) {
  const py::gil_scoped_acquire gil;
  return codec_.require().attr("decode")(joined, for_passes).cast<at::Tensor>();
}

void PythonCodec::refill(bool present) {
  if (Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  if (const py::object codec = codec_.get(); !codec.is_none()) codec.attr("refill")(present);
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
