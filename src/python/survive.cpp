#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "python/bindings.hpp"
#include "survive/job/job.hpp"
#include "survive/run/loop.hpp"

namespace shoal::python {
namespace {

namespace py = pybind11;
using namespace survival;
using WithoutLock = py::call_guard<py::gil_scoped_release>;

class PythonFront final : public Front {
 public:
  Snapshot describe() override { PYBIND11_OVERRIDE_PURE(Snapshot, Front, describe); }
  checkpoint::JobState describe_for_save(bool trainable_only, bool is_after_turn) override {
    PYBIND11_OVERRIDE_PURE(checkpoint::JobState, Front, describe_for_save, trainable_only, is_after_turn);
  }
  checkpoint::LoadSteps steps_to_load() override {
    PYBIND11_OVERRIDE_PURE(checkpoint::LoadSteps, Front, steps_to_load);
  }
  void reinstall(bool with_objects) override { PYBIND11_OVERRIDE_PURE(void, Front, reinstall, with_objects); }
  void forget_load() override { PYBIND11_OVERRIDE_PURE(void, Front, forget_load); }
  Settings settings() override { PYBIND11_OVERRIDE_PURE(Settings, Front, settings); }
  std::optional<std::int64_t> step_in_extra() override {
    PYBIND11_OVERRIDE_PURE(std::optional<std::int64_t>, Front, step_in_extra);
  }
  Gradients gradients() override { PYBIND11_OVERRIDE_PURE(Gradients, Front, gradients); }
  void set_gradients(const Gradients& gradients) override {
    PYBIND11_OVERRIDE_PURE(void, Front, set_gradients, gradients);
  }
  bool has_unsynced_gradients() override { PYBIND11_OVERRIDE_PURE(bool, Front, has_unsynced_gradients); }
  checkpoint::Documents positions(bool all) override {
    PYBIND11_OVERRIDE_PURE(checkpoint::Documents, Front, positions, all);
  }
  void set_positions(const checkpoint::Documents& positions) override {
    PYBIND11_OVERRIDE_PURE(void, Front, set_positions, positions);
  }
  void step() override { PYBIND11_OVERRIDE_PURE(void, Front, step); }
  std::int64_t count_steps() override { PYBIND11_OVERRIDE_PURE(std::int64_t, Front, count_steps); }
  void report_forwards(bool reports) override { PYBIND11_OVERRIDE_PURE(void, Front, report_forwards, reports); }
};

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
  module.attr("STATE_PREFIX") = kStatePrefix;
  module.attr("OWN_GENERATORS") = kOwnGenerators;
  module.attr("BUFFER_PREFIX") = kBufferPrefix;
  module.def("digest", [](const checkpoint::Document& document) { return digest_of(document); });
  module.def("check_restorable", check_restorable);
  py::class_<Snapshot>(module, "Snapshot").def(py::init<checkpoint::JobState, bool>());
  py::class_<Front, PythonFront>(module, "Front").def(py::init());
  // Releasing a store's lock waits for a thread that calls Python.
  py::class_<Loop>(module, "Loop", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](const std::optional<c10::intrusive_ptr<c10d::Backend>>& group, const std::string& folder,
                       int redundancy, const std::optional<std::string>& name) {
        const py::gil_scoped_release unlocked;
        return std::make_unique<Loop>(group.value_or(nullptr), ProtectOptions{folder, redundancy, name});
      }))
      .def_property_readonly("steps_done", &Loop::steps_done)
      .def_property_readonly("can_restore", &Loop::can_restore)
      .def_property_readonly("limit", &Loop::limit)
      .def("start", &Loop::start, WithoutLock())
      .def("count_from", &Loop::count_from)
      .def("begin_loop", &Loop::begin_loop, WithoutLock())
      .def("next_turn", &Loop::next_turn, WithoutLock())
      .def("leave_loop", &Loop::leave_loop, WithoutLock())
      .def("note_use", &Loop::note_use)
      .def("step", &Loop::step, WithoutLock())
      .def("before_forward", &Loop::before_forward, WithoutLock())
      .def(
          "save",
          [](Loop& self, Front& front, int keep_last, bool trainable_only, bool in_background) {
            return Waiter{self.save(front, {keep_last, trainable_only}, in_background)};
          },
          WithoutLock());
}

}  // namespace shoal::python
