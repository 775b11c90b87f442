#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Event.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "fsdp/gradients/factored.hpp"
#include "fsdp/gradients/loss_scale.hpp"
#include "fsdp/interface/root.hpp"
#include "fsdp/interface/unit.hpp"
#include "fsdp/runtime/storages.hpp"
#include "fsdp/unit/first_values.hpp"
#include "fsdp/unit/layout.hpp"
#include "fsdp/unit/own_memory.hpp"
#include "fsdp/unit/unfilled.hpp"
#include "python/bindings.hpp"
#include "python/fsdp_adapter.hpp"

namespace py = pybind11;

namespace shoal::python {
namespace {

using fsdp::Root;
using fsdp::Unit;
using fsdp::UnitGroups;

// The engine takes the GIL while it holds its own lock, so nothing may call it with the GIL held.
using Unlocked = py::call_guard<py::gil_scoped_release>;

std::optional<Group> group_for(c10d::ProcessGroup* group, c10::Device device) {
  if (group == nullptr) return std::nullopt;
  return Group(group->getBackend(device.type()));
}

void bind_settings(py::module_& module) {
  py::class_<UnitGroups>(module, "Mesh")
      .def(py::init(
          [](c10::Device device, c10d::ProcessGroup* shard, c10d::ProcessGroup* replicas, c10d::ProcessGroup* reshard) {
            return UnitGroups{group_for(shard, device), group_for(replicas, device), group_for(reshard, device)};
          }))
      .def(
          "agree_on_copies",
          [](const UnitGroups& mesh, c10::Device device, const std::vector<std::string>& names,
             std::vector<at::Tensor> tensors,
             bool replace) { return fsdp::agree_on_copies(std::move(tensors), names, mesh, device, replace); },
          Unlocked())
      .def("maximum", &fsdp::maximum_over, Unlocked());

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
void set_custom(UnitControls& controls, py::handle collective) {
  (controls.*Setter)(collective.is_none() ? nullptr : std::make_shared<PythonCollective>(collective));
}

void set_all_reduce_hook(UnitControls& controls, py::handle owner) {
  controls.all_reduce_hook = [owner = std::make_shared<WeakObject>(owner)](const at::Tensor& reduced) {
    const py::gil_scoped_acquire gil;
    owner->require().attr("all_reduce_hook")(reduced);
  };
}

void bind_controls(py::module_& module) {
  py::class_<UnitControls>(module, "UnitControls")
      .def_readwrite("requires_gradient_sync", &UnitControls::requires_gradient_sync)
      .def_readwrite("requires_all_reduce", &UnitControls::requires_all_reduce)
      .def_readwrite("reshard_after_forward", &UnitControls::reshard_after_forward)
      .def_readwrite("reshard_after_backward", &UnitControls::reshard_after_backward)
      .def_readwrite("unshard_in_backward", &UnitControls::unshard_in_backward)
      .def_readwrite("keep_unsharded_storage", &UnitControls::keep_unsharded_storage)
      .def_readwrite("unshard_in_current_stream", &UnitControls::unshard_in_current_stream)
      .def_readwrite("force_sum_reduction", &UnitControls::force_sum_reduction)
      .def_readwrite("max_reductions_in_flight", &UnitControls::max_reductions_in_flight)
      .def_readwrite("gradient_divide_factor", &UnitControls::gradient_divide_factor)
      .def("allocates_from_group", &UnitControls::allocates_from_group)
      .def("set_all_reduce_hook", &set_all_reduce_hook)
      .def("set_custom_all_gather", &set_custom<&UnitControls::set_custom_all_gather>)
      .def("set_custom_reduce_scatter", &set_custom<&UnitControls::set_custom_reduce_scatter>)
      .def("set_custom_all_reduce", &set_custom<&UnitControls::set_custom_all_reduce>)
      .def("set_allocate_memory_from_process_group_for_comm",
           &UnitControls::set_allocate_memory_from_process_group_for_comm);
}

template <typename Adapter>
std::shared_ptr<Unit> make_unit(py::handle owner, std::string name, const std::vector<fsdp::Parameter>& parameters,
                                const UnitGroups& mesh, const UnitOptions& options, const Unit* sibling) {
  auto adapter = std::make_shared<Adapter>(owner);
  const py::gil_scoped_release unlocked;
  auto unit = std::make_shared<Unit>(std::move(name), parameters, mesh, options, sibling);
  unit->set_adapter(std::move(adapter));
  return unit;
}

/// For each shard: its local tensor, and each slice's name, first element, count and offset.
py::list describe_shards(const Unit& unit) {
  py::list shards;
  for (const Shard& shard : unit.shards()) {
    py::list slices;
    for (const ShardSlice& slice : shard.slices) {
      slices.append(py::make_tuple(slice.names.front(), slice.first, slice.count, slice.offset));
    }
    shards.append(py::make_tuple(shard.local, slices));
  }
  return shards;
}

void dismiss(Unit& unit, const std::vector<std::optional<at::Tensor>>& values, bool write_back) {
  std::vector<at::Tensor> whole;
  whole.reserve(values.size());
  for (const std::optional<at::Tensor>& value : values) whole.push_back(value.value_or(at::Tensor()));
  unit.dismiss(whole, write_back);
}

void bind_unit(py::module_& module) {
  py::class_<fsdp::Parameter>(module, "Parameter")
      .def(py::init([](std::string name, at::Tensor tensor, bool keep_dtype, std::optional<int> flat_shard,
                       std::int64_t dim, bool adapts_gradient, bool has_values) {
             return fsdp::Parameter{{std::move(name)}, std::move(tensor), keep_dtype, flat_shard, dim,
                                    adapts_gradient,   has_values};
           }),
           py::arg("name"), py::arg("tensor"), py::arg("keep_dtype"), py::arg("flat_shard") = py::none(),
           py::arg("dim") = 0, py::arg("adapts_gradient") = false, py::arg("has_values") = true);

  // The last unit may end a backend, whose threads take the GIL as they drop their tensors.
  py::class_<Unit, std::shared_ptr<Unit>>(module, "Unit", py::release_gil_before_calling_cpp_dtor())
      .def(py::init(&make_unit<PythonAdapter>))
      .def_static("of_payloads", &make_unit<PayloadAdapter>)
      .def("shards", &describe_shards)
      .def("flat_numel", &Unit::flat_numel)
      .def_property_readonly("controls", &Unit::controls, py::return_value_policy::reference_internal)
      .def("shares_weights", &Unit::shares_weights, Unlocked())
      .def("rename", &Unit::rename, Unlocked())
      .def("contain", &Unit::contain, Unlocked())
      .def("accompany", &Unit::accompany, Unlocked())
      .def("set_wrapper", &Unit::set_wrapper)
      .def("borrow", &Unit::borrow, Unlocked())
      .def("set_forward_prefetch", &Unit::set_forward_prefetch, Unlocked())
      .def("set_backward_prefetch", &Unit::set_backward_prefetch, Unlocked())
      .def("gather_whole", &Unit::gather_whole, Unlocked())
      .def("summon", &Unit::summon, Unlocked())
      .def("dismiss", &dismiss, Unlocked())
      .def("agree_on_values", &Unit::agree_on_values, Unlocked())
      .def("set_requires_gradient_sync", &Unit::set_requires_gradient_sync)
      .def("discard_unsynced_gradients", &Unit::discard_unsynced_gradients, Unlocked())
      .def("zero_unsynced_gradients", &Unit::zero_unsynced_gradients, Unlocked())
      .def("open_gradient", &Unit::open_gradient)
      .def("zero_gradients", &Unit::zero_gradients, Unlocked())
      .def("has_unsynced_gradients", &Unit::has_unsynced_gradients)
      .def("set_scatter_group", [](Unit& unit, c10d::ProcessGroup* group,
                                   c10::Device device) { unit.set_scatter_group(group_for(group, device)); })
      .def("set_stands_in", &Unit::set_stands_in)
      .def("set_reworks_gradients", &Unit::set_reworks_gradients)
      .def("expect_gradients", &Unit::expect_gradients)
      .def("is_running", &Unit::is_running)
      .def("blank_shard", &Unit::blank_shard)
      .def("count_writes", &Unit::count_writes)
      .def("release_memory", &Unit::release_memory, Unlocked())
      .def("is_unsharded", &Unit::is_unsharded)
      .def("reshards_after_forward", &Unit::reshards_after_forward)
      .def("unshard", &Unit::unshard, Unlocked())
      .def("put_shards_back", &Unit::put_shards_back, Unlocked())
      .def("reshard", &Unit::reshard, Unlocked());
}

void set_post_optimizer_event(Root& root, py::handle event) {
  if (Py_TYPE(event.ptr()) != THPEventClass) throw py::type_error("expected a torch.Event");
  auto taken = std::shared_ptr<c10::Event>(&reinterpret_cast<THPEvent*>(event.inc_ref().ptr())->event, [event](auto*) {
    if (Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    event.dec_ref();
  });
  const py::gil_scoped_release unlocked;
  root.set_post_optimizer_event(std::move(taken));
}

void bind_root(py::module_& module) {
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

  py::class_<Root>(module, "Root", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](std::vector<std::shared_ptr<Unit>> units) {
        const py::gil_scoped_release unlocked;
        return std::make_unique<Root>(std::move(units), fsdp::Calls::EachUnit);
      }))
      .def("enter", &Root::enter, Unlocked())
      .def("leave", &Root::leave, Unlocked())
      .def("is_weight", &Root::is_weight, Unlocked())
      .def("reset", &Root::reset, Unlocked())
      .def("before_writes", &Root::before_writes, Unlocked())
      .def("before_step", &Root::before_step, Unlocked())
      .def("after_step", &Root::after_step, Unlocked())
      .def("set_stepper", &Root::set_stepper, Unlocked())
      .def("finish_gradients", &Root::finish_gradients, Unlocked())
      .def("set_post_optimizer_event", &set_post_optimizer_event)
      .def("cast_stream", &Root::cast_stream)
      .def("counters", &Root::counters, Unlocked())
      .def("time_summary", &Root::time_summary, Unlocked());
}

void bind_functions(py::module_& module) {
  module.def("owned_rows", [](std::int64_t rows, int ranks, int rank) {
    const Range range = owned_rows(rows, ranks, rank);
    return std::pair(range.first, range.count);
  });
  module.def("needs_reshard_group", &fsdp::needs_reshard_group);
  module.def("set_factoring_limits",
             [](std::int64_t least, std::int64_t chunked, std::int64_t chunk, std::int64_t rows, double stacked) {
               fsdp::factoring_limits() = {least, chunked, chunk, rows, stacked};
             });
  module.def("overlap", &fsdp::overlap, Unlocked());
  module.def("repoint", &fsdp::repoint);
  module.def("mark_unfilled", &fsdp::mark_unfilled, Unlocked());
  module.def("is_unfilled", &fsdp::is_unfilled, Unlocked());
  module.def("unscale_gradients", &fsdp::unscale_gradients, Unlocked());
}

}  // namespace

void bind_fsdp(py::module_& module) {
  py::module_ fsdp = module.def_submodule("fsdp");
  bind_settings(fsdp);
  bind_controls(fsdp);
  bind_unit(fsdp);
  bind_root(fsdp);
  bind_functions(fsdp);
  bind_spread_tensors(fsdp);
}

}  // namespace shoal::python
