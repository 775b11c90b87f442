#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "python/bindings.hpp"
#include "survive/job/job.hpp"
#include "survive/run/protection.hpp"

namespace shoal::python {
namespace {

namespace py = pybind11;
using namespace survival;
using Tensors = std::vector<at::Tensor>;
using WithoutLock = py::call_guard<py::gil_scoped_release>;

/// Takes over the lists that Adam's `_init_group` made, and counts the step.
void defer_group(Snapshot& snapshot, fsdp::AdamSettings settings, const std::array<Tensors, 6>& lists) {
  const auto& [parameters, gradients, averages, squares, maxima, counts] = lists;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    settings.step = counts[index].add_(1).item<std::int64_t>();
    snapshot.batches.push_back(
        {settings, {parameters[index]}, {gradients[index]}, {averages[index]}, {squares[index]}});
    if (!maxima.empty()) snapshot.batches.back().maxima = {maxima[index]};
  }
}

void bind_job(py::module_& module) {
  py::enum_<Action>(module, "Action")
      .value("RUN", Action::Run)
      .value("DONE", Action::Done)
      .value("RERAISE", Action::Rethrow)
      .value("DISMISSED", Action::Dismissed);
  using Step = std::function<void()>;
  module.def(
      "enter",
      [](int min_ranks, int multiple_of, int tries, Step abort_groups, Step destroy_groups, std::function<pid_t()> fork,
         decltype(Hooks::set_variable) set_variable) {
        Job::of_this_process().enter(
            {min_ranks, multiple_of, tries},
            {std::move(abort_groups), std::move(destroy_groups), std::move(fork), std::move(set_variable)});
      },
      WithoutLock());
  module.def(
      "begin", [] { return Job::of_this_process().begin(); }, WithoutLock());
  module.def(
      "fail",
      [](std::optional<comm::ErrorKind> kind, const std::string& message) {
        return Job::of_this_process().fail({kind, message});
      },
      WithoutLock());
  module.def(
      "finish", [] { return Job::of_this_process().finish(); }, WithoutLock());
  module.def(
      "end", [] { Job::of_this_process().end(); }, WithoutLock());
}

}  // namespace

void bind_survive(py::module_& parent) {
  py::module_ module = parent.def_submodule("survive");
  bind_job(module);
  module.attr("DOCUMENT") = kRunName;
  module.def("digest", [](const at::Tensor& tensor) {
    const at::Tensor plain = tensor.cpu().resolve_conj().resolve_neg().contiguous();
    return digest_of({static_cast<const std::byte*>(plain.const_data_ptr()), plain.nbytes()});
  });
  py::class_<Snapshot>(module, "Snapshot")
      .def(py::init([](bool defers) { return Snapshot{.defers = defers}; }))
      .def_readwrite("state", &Snapshot::state)
      .def_readwrite("is_new", &Snapshot::is_new)
      .def("defer", [](Snapshot& self, double lr, double beta1, double beta2, double decay, double eps, bool maximize,
                       const std::array<Tensors, 6>& lists) {
        defer_group(self, {lr, beta1, beta2, decay, eps, maximize}, lists);
      });
  // Releasing a store's lock waits for a thread that calls Python.
  py::class_<Protection>(module, "Protection", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](const std::optional<c10::intrusive_ptr<c10d::Backend>>& group, const std::string& folder,
                       int redundancy, const std::optional<std::string>& name) {
        const py::gil_scoped_release unlocked;
        return Protection(group.value_or(nullptr), {folder, redundancy, name});
      }))
      .def_property_readonly("is_recording", &Protection::is_recording)
      .def_property_readonly("steps_done", &Protection::steps_done)
      .def("restore", &Protection::restore, WithoutLock())
      .def("resume", &Protection::resume, WithoutLock())
      .def("step", &Protection::step, WithoutLock())
      .def(
          "save",
          [](const Protection& self, const checkpoint::Describe& describe, int keep_last, bool in_background) {
            return Waiter{self.save(describe, keep_last, in_background)};
          },
          WithoutLock());
}

}  // namespace shoal::python
