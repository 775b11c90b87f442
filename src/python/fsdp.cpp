#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Event.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "fsdp/gradients/factored.hpp"
#include "fsdp/model/microbatches.hpp"
#include "fsdp/model/model.hpp"
#include "fsdp/model/summons.hpp"
#include "fsdp/model/unit_choice.hpp"
#include "fsdp/runtime/storages.hpp"
#include "fsdp/unit/unfilled.hpp"
#include "python/bindings.hpp"
#include "python/fsdp_adapter.hpp"

namespace py = pybind11;

namespace shoal::python {
namespace {

using fsdp::AllControls;
using fsdp::Model;
using fsdp::Unit;

// The engine takes the GIL while it holds its own lock, so nothing may call it with the GIL held.
using Unlocked = py::call_guard<py::gil_scoped_release>;

void bind_settings(py::module_& module) {
  py::enum_<BackwardPrefetch>(module, "BackwardPrefetch")
      .value("PRE", BackwardPrefetch::Pre)
      .value("POST", BackwardPrefetch::Post)
      .value("NONE", BackwardPrefetch::None);

  py::class_<UnitOptions>(module, "UnitOptions")
      .def(py::init([](c10::Device device, std::optional<c10::ScalarType> param_dtype,
                       std::optional<c10::ScalarType> reduce_dtype) {
        return UnitOptions{.mixed_precision = {.param_dtype = param_dtype, .reduce_dtype = reduce_dtype},
                           .device = device};
      }))
      .def_readwrite("reshard_after_forward", &UnitOptions::reshard_after_forward)
      .def_readwrite("reshard_size", &UnitOptions::reshard_size)
      .def_readwrite("offload", &UnitOptions::offload)
      .def_readwrite("pin_memory", &UnitOptions::pin_memory)
      .def_readwrite("shared_weights", &UnitOptions::shared_weights)
      .def_readwrite("writes_weights", &UnitOptions::writes_weights)
      .def_readwrite("use_orig_params", &UnitOptions::use_orig_params)
      .def_readwrite("limit_all_gathers", &UnitOptions::limit_all_gathers)
      .def_readwrite("forward_prefetch", &UnitOptions::forward_prefetch)
      .def_readwrite("backward_prefetch", &UnitOptions::backward_prefetch);
}

template <void (UnitControls::*Setter)(std::shared_ptr<CustomCollective>)>
void set_custom(AllControls& controls, py::handle collective) {
  (controls.*Setter)(collective.is_none() ? nullptr : std::make_shared<PythonCollective>(collective));
}

void set_all_reduce_hook(AllControls& controls, py::handle hook) {
  controls.all_reduce_hook = [hook = std::make_shared<WeakObject>(hook)](const at::Tensor& reduced) {
    const py::gil_scoped_acquire gil;
    hook->require()(reduced);
  };
}

void set_gradient_rework(AllControls& controls, py::handle rework) {
  controls.rework_gradients = nullptr;
  if (rework.is_none()) return;
  controls.rework_gradients = [rework = std::make_shared<WeakObject>(rework)](const auto& unit, auto& gradients) {
    const py::gil_scoped_acquire gil;
    py::list given;
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      const fsdp::WholeParameter& whole = unit.parameters[index];
      if (!gradients[index].defined()) continue;
      given.append(py::make_tuple(gradients[index], whole.values().sizes().vec(), whole.description().dim));
    }
    if (given.empty()) return;
    const py::list reworked = rework->require()(given, unit.mesh.shard_size());
    auto next = reworked.begin();
    for (at::Tensor& gradient : gradients) {
      if (gradient.defined()) gradient = py::cast<at::Tensor>(*next++);
    }
  };
}

void bind_controls(py::module_& module) {
  py::class_<AllControls>(module, "UnitControls")
      .def("assign", [](AllControls& controls, const AllControls& other) { controls = other; })
      .def_readwrite("requires_gradient_sync", &AllControls::requires_gradient_sync)
      .def_readwrite("requires_all_reduce", &AllControls::requires_all_reduce)
      .def_readwrite("reshard_after_forward", &AllControls::reshard_after_forward)
      .def_readwrite("reshard_after_backward", &AllControls::reshard_after_backward)
      .def_readwrite("unshard_in_backward", &AllControls::unshard_in_backward)
      .def_readwrite("keep_unsharded_storage", &AllControls::keep_unsharded_storage)
      .def_readwrite("unshard_in_current_stream", &AllControls::unshard_in_current_stream)
      .def_readwrite("force_sum_reduction", &AllControls::force_sum_reduction)
      .def_readwrite("max_reductions_in_flight", &AllControls::max_reductions_in_flight)
      .def_readwrite("gradient_divide_factor", &AllControls::gradient_divide_factor)
      .def_readwrite("stands_in", &AllControls::stands_in)
      .def_readwrite("may_be_unused", &AllControls::may_be_unused)
      .def("set_all_reduce_hook", &set_all_reduce_hook)
      .def("set_gradient_rework", &set_gradient_rework)
      .def("set_custom_all_gather", &set_custom<&UnitControls::set_custom_all_gather>)
      .def("set_custom_reduce_scatter", &set_custom<&UnitControls::set_custom_reduce_scatter>)
      .def("set_custom_all_reduce", &set_custom<&UnitControls::set_custom_all_reduce>)
      .def("set_allocate_memory_from_process_group_for_comm",
           &AllControls::set_allocate_memory_from_process_group_for_comm);
}

using MaybeTensor = std::optional<at::Tensor>;

fsdp::Parameter describe_parameter(std::string name, at::Tensor tensor, const MaybeTensor& wrapper, bool keep_dtype,
                                   std::optional<int> flat_shard, std::int64_t dim, fsdp::UnitGroups groups,
                                   std::optional<fsdp::OuterSpec> outer, py::handle codec) {
  return {{std::move(name)}, std::move(tensor), wrapper.value_or(at::Tensor()),
          keep_dtype,        flat_shard,        dim,
          std::move(groups), std::move(outer),  codec.is_none() ? nullptr : std::make_shared<PythonCodec>(codec)};
}

std::shared_ptr<Unit> make_unit(py::handle owner, std::string name, std::vector<fsdp::Parameter> parameters,
                                fsdp::UnitGroups groups, const UnitOptions& options) {
  fsdp::AdapterMaker make_adapter = [unit = std::make_shared<WeakObject>(owner)](auto members, auto shards) {
    return std::make_shared<PythonAdapter>(unit, std::move(members), std::move(shards));
  };
  const py::gil_scoped_release unlocked;
  return std::make_shared<Unit>(fsdp::UnitDescription{std::move(name), std::move(parameters), std::move(groups),
                                                      options, std::move(make_adapter)});
}

void set_codecs(Unit& unit, const std::map<std::size_t, py::handle>& given) {
  std::map<std::size_t, std::shared_ptr<fsdp::Codec>> codecs;
  for (const auto& [parameter, codec] : given) codecs[parameter] = std::make_shared<PythonCodec>(codec);
  const py::gil_scoped_release unlocked;
  unit.set_codecs(codecs);
}

/// For each shard: its local tensor, and each slice's parameter, first element, count and offset.
py::list describe_shards(const Unit& unit) {
  py::list shards;
  for (std::size_t index = 0; index < unit.shard_count(); ++index) {
    py::list slices;
    for (const std::size_t parameter : unit.parameters_in(index)) {
      const ShardSlice& slice = unit.shard(index).slices[slices.size()];
      slices.append(py::make_tuple(parameter, slice.first, slice.count, slice.offset));
    }
    shards.append(py::make_tuple(unit.shard(index).local, slices));
  }
  return shards;
}

void end_summons(fsdp::Summons& summons, const std::vector<std::vector<MaybeTensor>>& values) {
  fsdp::Summons::Copies whole(values.size());
  for (std::size_t unit = 0; unit < values.size(); ++unit) {
    for (const MaybeTensor& value : values[unit]) whole[unit].push_back(value.value_or(at::Tensor()));
  }
  summons.end(whole);
}

void bind_unit(py::module_& module) {
  py::class_<fsdp::OuterSpec>(module, "OuterSpec")
      .def(py::init<TensorSpec, std::vector<std::size_t>, std::optional<std::vector<Placement>>>());
  py::class_<fsdp::Parameter>(module, "Parameter")
      .def(py::init(&describe_parameter), py::arg("name"), py::arg("tensor"), py::arg("wrapper"), py::arg("keep_dtype"),
           py::arg("flat_shard"), py::arg("dim"), py::arg("groups"), py::arg("outer"), py::arg("codec"));
  py::enum_<fsdp::Direction>(module, "Direction")
      .value("FORWARD", fsdp::Direction::Forward)
      .value("BACKWARD", fsdp::Direction::Backward);

  // The last unit may end a backend, whose threads take the GIL as they drop their tensors.
  py::class_<Unit, std::shared_ptr<Unit>>(module, "Unit", py::dynamic_attr(), py::release_gil_before_calling_cpp_dtor())
      .def(py::init(&make_unit))
      .def_property_readonly("controls", &Unit::controls, py::return_value_policy::reference_internal)
      .def("contain", &Unit::contain)
      .def("borrow", &Unit::borrow)
      .def("lenders", &Unit::lenders)
      .def("is_outermost", &Unit::is_outermost)
      .def("set_prefetch", &Unit::set_prefetch, Unlocked())
      .def("prefetched", &Unit::prefetched)
      .def("rename", &Unit::rename, Unlocked())
      .def("set_codecs", &set_codecs)
      .def("set_requires_gradient_sync", &Unit::set_requires_gradient_sync)
      .def("set_scatter_group", &Unit::set_scatter_group)
      .def("shards", &describe_shards)
      .def("flat_numel", &Unit::flat_numel)
      .def("blank_shard", &Unit::blank_shard)
      .def("release_memory", &Unit::release_memory, Unlocked())
      .def("count_writes", &Unit::count_writes)
      .def("expect_gradient", &Unit::expect_gradient)
      .def("discard_unsynced_gradients", &Unit::discard_unsynced_gradients, Unlocked())
      .def("zero_unsynced_gradients", &Unit::zero_unsynced_gradients, Unlocked())
      .def("zero_gradients", &Unit::zero_gradients, Unlocked())
      .def("open_gradient", &Unit::open_gradient)
      .def("has_unsynced_gradients", &Unit::has_unsynced_gradients)
      .def("shared_groups", &Unit::shared_groups, Unlocked())
      .def("is_running", &Unit::is_running)
      .def("is_summoned", &Unit::is_summoned)
      .def("reshards_after_forward", &Unit::reshards_after_forward)
      .def("unshard", &Unit::unshard, Unlocked())
      .def("is_unsharded", &Unit::is_unsharded)
      .def("put_shards_back", &Unit::put_shards_back, Unlocked())
      .def("reshard", &Unit::reshard, Unlocked())
      .def("gather_whole", &Unit::gather_whole, Unlocked());

  py::enum_<fsdp::Summoning>(module, "Summoning")
      .value("READ", fsdp::Summoning::Read)
      .value("WRITE", fsdp::Summoning::Write)
      .value("INITIALISE", fsdp::Summoning::Initialise)
      .value("SUBSTITUTE", fsdp::Summoning::Substitute);
  py::class_<fsdp::Summons>(module, "Summons", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](Unit::List units, fsdp::Summoning purpose) {
        const py::gil_scoped_release unlocked;
        return std::make_unique<fsdp::Summons>(std::move(units), purpose);
      }))
      .def("copies", &fsdp::Summons::copies)
      .def("end", &end_summons, Unlocked());
}

void set_post_optimizer_event(Model& model, py::handle event) {
  if (Py_TYPE(event.ptr()) != THPEventClass) throw py::type_error("expected a torch.Event");
  auto taken = std::shared_ptr<c10::Event>(&reinterpret_cast<THPEvent*>(event.inc_ref().ptr())->event, [event](auto*) {
    if (Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    event.dec_ref();
  });
  const py::gil_scoped_release unlocked;
  model.set_post_optimizer_event(std::move(taken));
}

void bind_model(py::module_& module) {
  py::class_<Counters>(module, "Counters")
      .def_readonly("all_gathers", &Counters::all_gathers)
      .def_readonly("prefetches", &Counters::prefetches)
      .def_readonly("reductions", &Counters::reductions)
      .def_readonly("buffers_allocated", &Counters::buffers_allocated)
      .def_readonly("bytes_allocated", &Counters::bytes_allocated)
      .def_readonly("max_units_present", &Counters::max_units_present)
      .def_readonly("max_gathers_in_flight", &Counters::max_gathers_in_flight);

  py::class_<TimeSummary>(module, "TimeSummary")
      .def_readonly("passes", &TimeSummary::passes)
      .def_readonly("compute", &TimeSummary::compute)
      .def_readonly("communication", &TimeSummary::communication)
      .def_readonly("waiting", &TimeSummary::waiting);

  py::class_<Model>(module, "Model", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](const std::shared_ptr<Unit>& root) {
        const py::gil_scoped_release unlocked;
        return std::make_unique<Model>(root, fsdp::Calls::EachUnit);
      }))
      .def("units", &Model::units)
      .def("start", &Model::start, Unlocked())
      .def("is_started", &Model::is_started)
      .def("enter", &Model::enter, Unlocked())
      .def("leave", &Model::leave, Unlocked())
      .def("is_weight", &Model::is_weight, Unlocked())
      .def("reset", &Model::reset, Unlocked())
      .def("before_writes", &Model::before_writes, Unlocked())
      .def("before_step", &Model::before_step, Unlocked())
      .def("after_step", &Model::after_step, Unlocked())
      .def("set_stepper", &Model::set_stepper, Unlocked())
      .def("finish_gradients", &Model::finish_gradients, Unlocked())
      .def("set_post_optimizer_event", &set_post_optimizer_event)
      .def("cast_stream", &Model::cast_stream)
      .def("counters", &Model::counters, Unlocked())
      .def("time_summary", &Model::time_summary, Unlocked());
  using fsdp::Microbatches;
  py::class_<Microbatches>(module, "Microbatches", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](const std::vector<Model*>& models, const std::vector<at::Tensor>& plain,
                       const std::optional<Group>& world, std::int64_t count, std::uint64_t seed) {
             const py::gil_scoped_release unlocked;
             return std::make_unique<Microbatches>(models, plain, world, count, seed);
           }),
           py::keep_alive<1, 2>())
      .def("next", &Microbatches::next, Unlocked())
      .def("seed_of", &Microbatches::seed_of)
      .def("end", &Microbatches::end, Unlocked());
}

void bind_functions(py::module_& module) {
  py::class_<fsdp::ModuleDescription>(module, "ModuleDescription")
      .def(py::init<std::size_t, std::vector<std::size_t>>());
  module.def("choose_units", &fsdp::choose_units);
  module.def(
      "finish_initialisation",
      [](const Unit::List& units, std::vector<bool> given, std::vector<bool> left, bool left_is_error) {
        const fsdp::Marks all = fsdp::finish_initialisation(units, {std::move(given), std::move(left)}, left_is_error);
        return std::pair(all.given, all.left);
      },
      Unlocked());
  module.def("set_factoring_limits",
             [](std::int64_t least, std::int64_t chunked, std::int64_t chunk, std::int64_t rows, double stacked) {
               fsdp::factoring_limits() = {least, chunked, chunk, rows, stacked};
             });
  module.def("repoint", &fsdp::repoint);
  module.def("mark_unfilled", &fsdp::mark_unfilled, Unlocked());
  module.def("is_unfilled", &fsdp::is_unfilled, Unlocked());
}

}  // namespace

void bind_fsdp(py::module_& module) {
  py::module_ fsdp = module.def_submodule("fsdp");
  bind_spread_tensors(fsdp);
  bind_settings(fsdp);
  bind_controls(fsdp);
  bind_unit(fsdp);
  bind_model(fsdp);
  bind_functions(fsdp);
}

}  // namespace shoal::python
