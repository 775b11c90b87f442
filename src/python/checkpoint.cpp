#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/format/file.hpp"
#include "checkpoint/frozen.hpp"
#include "checkpoint/load.hpp"
#include "checkpoint/pretrained.hpp"
#include "checkpoint/save.hpp"
#include "checkpoint/tensors.hpp"
#include "python/bindings.hpp"
#include "shoal/checkpoint/offline.hpp"

namespace shoal::python {
namespace {

namespace py = pybind11;
using namespace checkpoint;

/// The Python types are defined in Python, where type checkers can see them.
void translate_checkpoint_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(std::move(thrown));
  } catch (const CheckpointError& error) {
    const py::object type = error.kind() == CheckpointError::Kind::NotFound
                                ? py::module_::import("builtins").attr("FileNotFoundError")
                                : py::module_::import("shoal.checkpoint").attr("CheckpointError");
    // A path need not be valid UTF-8.
    PyErr_SetObject(type.ptr(), py::bytes(error.what()).attr("decode")("utf-8", "backslashreplace").ptr());
  }
}

void bind_job_state(py::module_& module) {
  py::class_<Part>(module, "Part")
      .def(py::init([](std::vector<std::string> names, const Shape& shape, std::int64_t first, std::int64_t count,
                       std::int64_t offset,
                       const std::vector<std::vector<std::pair<std::int64_t, std::int64_t>>>& runs) {
        Grid grid(runs.size());
        for (std::size_t dim = 0; dim < runs.size(); ++dim) {
          for (const auto& [start, length] : runs[dim]) grid[dim].push_back({start, length});
        }
        Holding held = grid.empty() ? Holding{{first, count}} : holding_of(grid, shape);
        return Part{std::move(names), shape, held.range, offset, std::move(held.grid)};
      }))
      .def_readwrite("sample", &Part::sample);
  py::class_<LocalTensor>(module, "LocalTensor")
      .def(py::init<at::Tensor, std::vector<Part>, bool, bool>())
      .def_readwrite("resizable", &LocalTensor::resizable);
  py::class_<Document>(module, "Document")
      .def(py::init<std::string, std::vector<at::Tensor>>())
      .def_readonly("text", &Document::text)
      .def_readonly("tensors", &Document::tensors);
  py::class_<ParameterState>(module, "ParameterState")
      .def(py::init<std::map<std::string, at::Tensor>, std::string>())
      .def_readonly("elementwise", &ParameterState::elementwise)
      .def_readonly("values", &ParameterState::values);
  py::class_<ParameterGroup>(module, "ParameterGroup")
      .def(py::init<std::vector<std::size_t>, std::string>())
      .def_readonly("settings", &ParameterGroup::settings);
  py::class_<OptimizerState>(module, "OptimizerState")
      .def(py::init<std::string, std::vector<ParameterGroup>, std::map<std::size_t, ParameterState>,
                    std::vector<at::Tensor>>())
      .def_readonly("groups", &OptimizerState::groups)
      .def_readonly("states", &OptimizerState::states)
      .def_readonly("tensors", &OptimizerState::tensors)
      .def_readwrite("rest", &OptimizerState::rest)
      .def_readwrite("wrapper", &OptimizerState::wrapper)
      .def_readwrite("share", &OptimizerState::share);
  py::class_<JobState>(module, "JobState")
      .def(py::init<std::vector<LocalTensor>, std::vector<OptimizerState>, Documents, std::optional<at::Device>>())
      .def_readwrite("separable", &JobState::separable)
      .def("leave_out_frozen", leave_out_frozen);
  py::class_<Loaded>(module, "Loaded")
      .def_readonly("optimizers", &Loaded::optimizers)
      .def_readonly("documents", &Loaded::documents)
      .def_readonly("resized", &Loaded::resized);
  using Step = std::function<void()>;
  py::class_<LoadSteps>(module, "LoadSteps")
      .def(py::init<Describe, decltype(LoadSteps::untie), Step, decltype(LoadSteps::accept), Step>());
}

}  // namespace

void bind_checkpoint(py::module_& parent) {
  py::module_ module = parent.def_submodule("checkpoint");
  py::register_local_exception_translator(translate_checkpoint_error);
  bind_job_state(module);

  // The callbacks take the GIL again by themselves.
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<Ranks>(module, "Ranks")
      .def(py::init([] { return Ranks(nullptr, at::kCPU); }))
      .def(py::init<c10::intrusive_ptr<c10d::Backend>, at::Device>())
      .def_property_readonly("leads", &Ranks::leads)
      .def(
          "together", [](const Ranks& ranks, const std::function<void()>& step) { ranks.together(step); }, without_gil)
      .def("broadcast", [](const Ranks& ranks, const std::string& bytes) {
        std::string received;
        {
          const py::gil_scoped_release released;
          received = ranks.broadcast(bytes);
        }
        return py::bytes(received);
      });
  py::class_<Waiter>(module, "Waiter")
      .def(
          "wait", [](const Waiter& waiter) { waiter.wait(); }, without_gil);
  module.def(
      "save",
      [](const Ranks& ranks, const std::string& path, const Describe& describe, int keep_last) {
        save_state(ranks, path, describe, keep_last);
      },
      without_gil);
  module.def(
      "start_save",
      [](const Ranks& ranks, const std::string& path, const Describe& describe, int keep_last) {
        return Waiter{start_saving_state(ranks, path, describe, keep_last)};
      },
      without_gil);
  module.def(
      "load",
      [](const Ranks& ranks, const std::string& path, const LoadSteps& steps) { load_state(ranks, path, steps); },
      without_gil);
  module.def(
      "load_weights",
      [](const Ranks& ranks, const std::vector<std::string>& paths, const std::string& prefix,
         const decltype(WeightSource::translate)& translate, const std::string& advice, const LoadSteps& steps) {
        return load_weights(ranks, {{paths.begin(), paths.end()}, prefix, translate, advice}, steps);
      },
      without_gil);
  module.def("dtype_name", [](at::ScalarType dtype) { return stored_dtype(dtype, "a tensor"); });
  module.def(
      "is_present",
      [](const std::string& path) {
        refuse_url(path);
        return is_present(path);
      },
      without_gil);
  module.def(
      "export",
      [](const std::string& path, const std::string& folder, bool overwrite,
         std::optional<std::int64_t> max_shard_size) {
        export_checkpoint(path, folder, {overwrite, max_shard_size.value_or(ExportOptions().max_shard_size)});
      },
      without_gil);
}

}  // namespace shoal::python
