#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/folder_locks.hpp"
#include "checkpoint/format/file.hpp"
#include "checkpoint/format/folder.hpp"
#include "checkpoint/format/inspect.hpp"
#include "checkpoint/frozen.hpp"
#include "checkpoint/load.hpp"
#include "checkpoint/pretrained.hpp"
#include "checkpoint/save.hpp"
#include "checkpoint/tensors.hpp"
#include "python/bindings.hpp"
#include "python/checkpoint_storage.hpp"
#include "shoal/checkpoint/offline.hpp"

namespace shoal::python {
namespace {

namespace py = pybind11;
using namespace checkpoint;

/// It is defined in Python, where type checkers can see it.
py::object error_class() { return py::module_::import("shoal.checkpoint").attr("CheckpointError"); }

void translate_checkpoint_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(std::move(thrown));
  } catch (const CheckpointError& error) {
    // A path need not be valid UTF-8.
    const py::object message = py::bytes(error.what()).attr("decode")("utf-8", "backslashreplace");
    if (error.kind() == CheckpointError::Kind::NotFound) return PyErr_SetObject(PyExc_FileNotFoundError, message.ptr());
    const py::object type = error_class();
    PyErr_SetObject(type.ptr(), type(message, type.attr("Kind")(static_cast<int>(error.kind()))).ptr());
  }
}

/// Turns the CheckpointError of a step in Python into C++'s, whose kind reaches the other ranks.
template <typename Result, typename... Arguments>
std::function<Result(Arguments...)> keeping_kind(std::function<Result(Arguments...)> step) {
  if (!step) return step;
  return [step = std::move(step)](Arguments... arguments) {
    try {
      return step(std::forward<Arguments>(arguments)...);
    } catch (const py::error_already_set& error) {
      const py::gil_scoped_acquire locked;
      if (!error.matches(error_class())) throw;
      const auto kind = static_cast<CheckpointError::Kind>(error.value().attr("kind").attr("value").cast<int>());
      throw CheckpointError(kind, py::bytes(py::str(error.value()).attr("encode")("utf-8", "backslashreplace")));
    }
  };
}

/// Runs `make` without the GIL.
py::bytes bytes_from(const std::function<std::string()>& make) {
  std::string made;
  {
    const py::gil_scoped_release released;
    made = make();
  }
  return {made};
}

/// In Python a run of a region is a pair.
using RegionAsPairs = std::vector<std::vector<std::pair<std::int64_t, std::int64_t>>>;

ShardSlice make_slice(std::vector<std::string> names, Shape shape, std::int64_t first, std::int64_t count,
                      std::int64_t offset, const RegionAsPairs& pairs) {
  Region region(pairs.size());
  for (std::size_t dim = 0; dim < pairs.size(); ++dim) {
    for (const auto& [start, length] : pairs[dim]) region[dim].push_back({start, length});
  }
  return {std::move(names), std::move(shape), first, count, offset, std::move(region)};
}

RegionAsPairs region_as_pairs(const ShardSlice& slice) {
  RegionAsPairs pairs(slice.region.size());
  for (std::size_t dim = 0; dim < pairs.size(); ++dim) {
    for (const Range& run : slice.region[dim]) pairs[dim].emplace_back(run.first, run.count);
  }
  return pairs;
}

void bind_job_state(py::module_& module) {
  py::class_<ShardSlice>(module, "ShardSlice")
      .def(py::init(&make_slice))
      .def_readonly("names", &ShardSlice::names)
      .def_property_readonly("shape", [](const ShardSlice& slice) { return py::tuple(py::cast(slice.shape)); })
      .def_readonly("first", &ShardSlice::first)
      .def_readonly("count", &ShardSlice::count)
      .def_readonly("offset", &ShardSlice::offset)
      .def_property_readonly("region", region_as_pairs);
  py::class_<LocalTensor>(module, "LocalTensor")
      .def(py::init<at::Tensor, std::vector<ShardSlice>, bool, bool>())
      .def_readwrite("resizable", &LocalTensor::resizable)
      .def_readwrite("may_have_copies", &LocalTensor::may_have_copies)
      .def_readwrite("has_replicas", &LocalTensor::has_replicas);
  py::class_<Document>(module, "Document")
      .def(py::init<std::string, std::vector<at::Tensor>>())
      .def_readwrite("shards", &Document::shards)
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
      .def_readwrite("shards", &OptimizerState::shards)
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
      .def_readonly("resized", &Loaded::resized)
      .def_readonly("has_same_ranks", &Loaded::has_same_ranks)
      .def_readonly("salts", &Loaded::salts)
      .def(
          "read_whole",
          [](const Loaded& loaded, const std::string& owner, const std::string& name) {
            return loaded.read_whole(owner, name);
          },
          py::call_guard<py::gil_scoped_release>())
      .def("fill",
           [](const Loaded& loaded, const std::string& owner, const LocalTensor& shard) { loaded.fill(owner, shard); });
  using Step = std::function<void()>;
  py::class_<LoadSteps>(module, "LoadSteps")
      .def(py::init([](const Describe& describe, const decltype(LoadSteps::untie)& untie, const Step& allocate,
                       const decltype(LoadSteps::accept)& accept, const Step& install) {
        return LoadSteps{describe, untie, allocate, keeping_kind(accept), keeping_kind(install)};
      }))
      .def_readwrite("takes_first_copy", &LoadSteps::takes_first_copy)
      .def("set_regroup",
           [](LoadSteps& self, const decltype(LoadSteps::regroup)& step) { self.regroup = keeping_kind(step); });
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
          "together", [](const Ranks& ranks, const std::function<void()>& step) { ranks.together(keeping_kind(step)); },
          without_gil)
      .def("unite", &Ranks::unite, without_gil)
      .def("broadcast", [](const Ranks& ranks, const std::string& bytes) {
        return bytes_from([&] { return ranks.broadcast(bytes); });
      });
  py::class_<Waiter>(module, "Waiter")
      .def(
          "wait", [](const Waiter& waiter) { waiter.wait(); }, without_gil);
  module.def("save", save_state, without_gil);
  module.def(
      "start_save",
      [](const Ranks& ranks, const fs::path& path, const Describe& describe, int keep_last) {
        return Waiter{start_saving_state(ranks, path, describe, keep_last)};
      },
      without_gil);
  module.def("load", load_state, without_gil);
  module.def(
      "load_weights",
      [](const Ranks& ranks, const std::vector<fs::path>& paths, const std::string& prefix,
         const decltype(WeightSource::translate)& translate, const std::string& advice, const LoadSteps& steps) {
        return load_weights(ranks, {paths, prefix, keeping_kind(translate), advice}, steps);
      },
      without_gil);
  module.def("dtype_name", [](at::ScalarType dtype) { return stored_dtype(dtype, "a tensor"); });
  module.def("is_present", is_present, without_gil);
  module.def("is_folder", is_folder, without_gil);
  module.def("read_file", [](const fs::path& path, std::int64_t max_bytes) {
    return bytes_from([&] { return read_file(path, max_bytes); });
  });
  module.def("inspect", [](const fs::path& path, bool all_tensors) {
    return bytes_from([&] { return inspect(path, all_tensors); });
  });
  module.def("verify", [](const fs::path& path) { return bytes_from([&] { return verify_checkpoint(path); }); });
  module.def(
      "export",
      [](const fs::path& path, const fs::path& folder, bool overwrite, std::optional<std::int64_t> max_shard_size,
         std::optional<int> rank) {
        export_checkpoint(path, folder, {overwrite, max_shard_size.value_or(ExportOptions().max_shard_size), rank});
      },
      without_gil);
  module.def("set_store_opener", use_python_stores);
  module.def(
      "holds_torch_checkpoint",
      [](const Ranks& ranks, const fs::path& path) {
        finish_background_save(ranks);
        bool holds = false;
        ranks.together([&] { holds = ranks.leads() && holds_torch_checkpoint(path); });
        return ranks.broadcast(holds);
      },
      without_gil);
  module.def(
      "prepare_for_exit",
      [] {
        const bool all_succeeded = end_background_saves();
        release_folders();
        return all_succeeded;
      },
      without_gil);
}

}  // namespace shoal::python
