#include "backend/backend.hpp"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/runtime/interpreter.hpp"
#include "backend/startup/gloo.hpp"
#include "backend/startup/store.hpp"
#include "python/bindings.hpp"
#include "shoal/backend/group.hpp"
#include "shoal/backend/label.hpp"

namespace shoal::python {
namespace {

namespace py = pybind11;
using backend::Backend;
using backend::Options;
using WithoutLock = py::call_guard<py::gil_scoped_release>;

// In the order of comm::Transport.
constexpr std::array<std::string_view, 3> kTransports = {"auto", "tcp", "libfabric"};

void check_signals() {
  if (!Py_IsInitialized()) return;
  // Only the main thread runs handlers, and any other would be ended by taking the lock of an interpreter that exits.
  if (gettid() != getpid()) return;
  const py::gil_scoped_acquire lock;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void run_without_lock(const std::function<void()>& waiting) {
  std::optional<py::gil_scoped_release> unlocked;
  if (Py_IsInitialized() && PyGILState_Check()) unlocked.emplace();
  waiting();
}

/// torch has two ways of turning an exception into Python's, and only for this class do both let it choose its type.
struct TypedError final : torch::PyTorchError {
  TypedError(PyObject* type, const std::string& message) : PyTorchError(message), type(type) {}
  PyObject* python_type() override { return type; }
  PyObject* type;
};

// These are set when the module is loaded, and never freed.
PyObject* argument_error = nullptr;
std::array<PyObject*, static_cast<std::size_t>(comm::ErrorKind::System) + 1> group_errors{};

PyObject*& type_for(comm::ErrorKind kind) { return group_errors.at(static_cast<std::size_t>(kind)); }

void bind_errors(py::module_& module) {
  using comm::ErrorKind;
  const py::tuple bases = py::make_tuple(py::handle(PyExc_ValueError), py::handle(PyExc_RuntimeError));
  argument_error = py::exception<TypedError>(module, "ArgumentError", bases).release().ptr();
  py::enum_<ErrorKind> kinds(module, "ErrorKind");
  kinds.value("SYSTEM", ErrorKind::System);
  type_for(ErrorKind::System) = py::object(py::module_::import("torch._C").attr("_DistBackendError")).release().ptr();
  const auto add = [&](ErrorKind kind, const char* constant, const char* name, const char* meaning) {
    kinds.value(constant, kind);
    const py::dict members(py::arg("_kind") = kind);
    type_for(kind) = PyErr_NewExceptionWithDoc(c10::str("shoal.", name).c_str(), meaning, type_for(ErrorKind::System),
                                               members.ptr());
    module.attr(name) = py::handle(type_for(kind));
  };
  add(ErrorKind::Mismatch, "MISMATCH", "MismatchError", "Ranks made different calls.");
  add(ErrorKind::PeerLost, "PEER_LOST", "PeerLostError", "A rank died, left early or was cut off.");
  add(ErrorKind::Timeout, "TIMEOUT", "TimedOutError", "A rank did not enter a call, or did not finish it, in time.");
  add(ErrorKind::Aborted, "ABORTED", "AbortedError", "A rank aborted the group, or was interrupted.");
}

/// The error that the group has failed with, or None.
py::object error_of(const Backend& group) {
  const std::optional<comm::Error> error = group.communicator()->error();
  return error ? py::handle(type_for(error->kind()))(error->what()) : py::none();
}

c10::intrusive_ptr<Options> make_options(bool eager, const std::optional<std::string>& transport,
                                         std::optional<std::string> interface,
                                         std::optional<std::chrono::milliseconds> peer_timeout,
                                         std::optional<std::string> host, std::optional<std::string> instruction_set,
                                         std::optional<bool> avoid_record_streams,
                                         const std::optional<std::filesystem::path>& key_file,
                                         std::optional<int> streams, std::optional<bool> encrypt) {
  const auto* named = std::ranges::find(kTransports, transport.value_or("auto"));
  if (named == kTransports.end()) {
    throw py::value_error("transport is \"" + *transport + "\", but must be \"auto\", \"tcp\" or \"libfabric\".");
  }
  auto options = c10::make_intrusive<Options>();
  options->comm.group.eager = eager;
  if (transport) options->comm.transport = static_cast<comm::Transport>(named - kTransports.begin());
  options->comm.interface = std::move(interface);
  options->comm.peer_timeout = peer_timeout;
  options->comm.host = std::move(host);
  options->comm.instruction_set = std::move(instruction_set);
  if (key_file) options->comm.key_file = key_file->string();
  options->comm.streams = streams;
  options->comm.encrypt = encrypt;
  options->avoid_record_streams = avoid_record_streams;
  return options;
}

void bind_options(py::module_& module) {
  const auto copy = [](const Options& options) { return c10::make_intrusive<Options>(options); };
  py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(
      module, "Options", "A group's settings, for pg_options=. One left as None is the parent's or the environment's.")
      .def(py::init(&make_options), py::kw_only(), py::arg("eager") = false, py::arg("transport") = py::none(),
           py::arg("interface") = py::none(), py::arg("peer_timeout") = py::none(), py::arg("host") = py::none(),
           py::arg("instruction_set") = py::none(), py::arg("avoid_record_streams") = py::none(),
           py::arg("key_file") = py::none(), py::arg("streams") = py::none(), py::arg("encrypt") = py::none())
      .def_property_readonly("eager", [](const Options& options) { return options.comm.group.eager; })
      .def_property_readonly("transport",
                             [](const Options& options) -> std::optional<std::string_view> {
                               if (!options.comm.transport) return std::nullopt;
                               return kTransports.at(static_cast<std::size_t>(*options.comm.transport));
                             })
      .def_property_readonly("interface", [](const Options& options) { return options.comm.interface; })
      .def_property_readonly("peer_timeout", [](const Options& options) { return options.comm.peer_timeout; })
      .def_property_readonly("host", [](const Options& options) { return options.comm.host; })
      .def_property_readonly("instruction_set", [](const Options& options) { return options.comm.instruction_set; })
      .def_property_readonly("key_file", [](const Options& options) { return options.comm.key_file; })
      .def_property_readonly("streams", [](const Options& options) { return options.comm.streams; })
      .def_property_readonly("encrypt", [](const Options& options) { return options.comm.encrypt; })
      .def_readonly("avoid_record_streams", &Options::avoid_record_streams)
      .def("__copy__", copy)
      .def("__deepcopy__", [copy](const Options& options, const py::dict& /*memo*/) { return copy(options); });
}

c10::intrusive_ptr<Backend> create(const Backend::StorePtr& store, int rank, int size, Options options,
                                   std::chrono::milliseconds timeout, Backend* parent, const std::vector<int>& members,
                                   bool await_reconfigure, const std::string& name) {
  options.group_name = name;
  options.timeout = timeout;
  options.await_reconfigure = await_reconfigure;
  options.comm.group.permissive = false;  // The options may be a copy of those of a group that stands in for Gloo.
  if (parent) return parent->subgroup(members, options, store);
  options.comm.names = members;
  options.comm.group.name = name;
  options.global_ranks_in_group.assign(members.begin(), members.end());
  return c10::make_intrusive<Backend>(store, rank, size, options);
}

c10::intrusive_ptr<Backend> create_for_gloo(const Backend::StorePtr& store, int rank, int size, Options options,
                                            std::chrono::milliseconds timeout, Backend* parent,
                                            const std::vector<int>& members, bool await_reconfigure,
                                            const std::string& name, const backend::GlooDevice& device) {
  const py::gil_scoped_release unlocked;
  options.group_name = name;
  options.timeout = timeout;
  options.await_reconfigure = await_reconfigure;
  return backend::stand_in_for_gloo(store, rank, size, std::move(options), device, parent, members);
}

py::dict describe(const Backend& group) {
  const auto communicator = group.communicator();
  const comm::Description description = communicator->describe();
  py::list hosts;
  py::list addresses;
  for (const auto& member : description.members) {
    hosts.append(member.host);
    addresses.append(member.address);
  }
  const auto error = communicator->error();
  py::dict result;
  result["connected"] = description.connected;
  result["made_by"] = description.made_by_split ? "split" : "store";
  result["transports"] = description.transports;
  result["provider"] = description.provider.empty() ? py::none() : py::cast(description.provider);
  result["links"] = description.links;
  result["encryption"] = description.encryption.empty() ? py::none() : py::cast(description.encryption);
  result["hosts"] = hosts;
  result["addresses"] = addresses;
  result["instruction_set"] = description.instruction_set;
  result["lost"] = communicator->lost();
  result["error"] = error ? py::cast(error->what()) : py::none();
  return result;
}

/// A Label whose end does not depend on when Python drops the object.
class LabelScope {
 public:
  explicit LabelScope(std::string text) : label_(std::in_place, std::move(text)) {}
  void close() { label_.reset(); }

 private:
  std::optional<Label> label_;
};

}  // namespace

void bind_backend(py::module_& module) {
  bind_errors(module);
  backend::install({check_signals, run_without_lock, [] { return !Py_IsInitialized(); },
                    [](const std::string& message) { throw TypedError(argument_error, message); },
                    [](const comm::Error& error) {
                      return std::make_exception_ptr(TypedError(type_for(error.kind()), error.what()));
                    }});
  bind_options(module);
  py::class_<backend::GlooDevice>(module, "GlooDevice").def(py::init<std::string, std::string, std::optional<bool>>());

  // Not declared as multiple inheritance, which pybind11 cannot do with intrusive_ptr. c10d's base must stay the first.
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init(&create_for_gloo))
      .def_static("create", &create, WithoutLock())
      .def_property_readonly("options",
                             [](const Backend& self) { return c10::make_intrusive<Options>(self.options()); })
      .def("get_error", &Backend::getError, WithoutLock())
      .def("_set_default_timeout", &Backend::setTimeout)
      .def("_describe", &describe)
      .def("_error", &error_of)
      .def("_name_subgroup", &Backend::name_subgroup)
      .def("_prepare_for_exit", &Backend::prepare_for_exit, WithoutLock());

  py::class_<LabelScope>(module, "Label").def(py::init<std::string>()).def("close", &LabelScope::close);

  module.def("read_launch", [] {
    const Launch launch = read_launch();
    return std::pair(launch.rank, launch.size);
  });
  module.def(
      "open_store",
      [](std::chrono::milliseconds timeout, const Options* options) {
        comm::Options chosen = options ? options->comm : comm::Options();
        chosen.group.timeout = timeout;
        return backend::open_store_with(read_launch(), chosen);
      },
      py::arg("timeout"), py::arg("options") = nullptr, WithoutLock());
}

}  // namespace shoal::python
