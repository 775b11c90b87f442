// Tensors that the ranks of a mesh hold between them: their regions, their norm and digest, and the steps of matrix
// optimizers.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "fsdp/geometry/region_copies.hpp"
#include "fsdp/gradients/gradient_norm.hpp"
#include "fsdp/gradients/loss_scale.hpp"
#include "fsdp/optim/adafactor.hpp"
#include "fsdp/optim/muon.hpp"
#include "fsdp/runtime/agreement.hpp"
#include "fsdp/unit/first_values.hpp"
#include "python/bindings.hpp"

namespace py = pybind11;

namespace shoal::python {
namespace {

using Groups = std::vector<Group>;
using Placements = std::vector<Placement>;
using Sizes = std::vector<std::int64_t>;
// A region, as Python has it.
using Runs = std::vector<std::vector<std::pair<std::int64_t, std::int64_t>>>;

Region to_region(const Runs& runs) {
  Region region(runs.size());
  for (std::size_t dim = 0; dim < runs.size(); ++dim) {
    for (const auto& [first, count] : runs[dim]) region[dim].push_back({first, count});
  }
  return region;
}

Runs runs_of(const Sizes& shape, const Placements& placements, const std::vector<int>& mesh_shape,
             const std::vector<int>& coordinate) {
  Runs runs;
  for (const auto& along_one : region_of(shape, placements, mesh_shape, coordinate)) {
    runs.emplace_back();
    for (const auto& [first, count] : along_one) runs.back().emplace_back(first, count);
  }
  return runs;
}

TensorSpec make_spec(const Groups& mesh, Placements placements, Sizes shape) {
  std::vector<MeshAxis> axes;
  for (const Group& group : mesh) axes.push_back({"", group});
  return {Mesh(axes), std::move(placements), std::move(shape)};
}

/// See is_lined_up in shoal.fsdp._mesh.
bool is_lined_up(const Group& cutting, const Groups& across, const Groups& mesh, c10::Device device) {
  const char* label = "compare places in the mesh";
  const bool differs =
      fsdp::first_difference({static_cast<std::uint64_t>(cutting.rank())}, across, device, label).has_value();
  return !fsdp::on_any_rank({differs}, mesh, device, label).front();
}

std::optional<std::size_t> first_unequal(const std::vector<at::Tensor>& tensors, const Groups& groups,
                                         c10::Device device, const std::string& label) {
  std::vector<std::uint64_t> digests(tensors.size());
  std::ranges::transform(tensors, digests.begin(), fsdp::digest_of_values);
  return fsdp::first_difference(digests, groups, device, label);
}

using Shards = std::vector<fsdp::SteppedShard>;
using Tensors = std::vector<at::Tensor>;

void step_muon(const Shards& shards, const Tensors& momenta, const py::dict& group) {
  const auto options = MuonOptions(group["lr"].cast<double>())
                           .weight_decay(group["weight_decay"].cast<double>())
                           .momentum(group["momentum"].cast<double>())
                           .nesterov(group["nesterov"].cast<bool>())
                           .ns_coefficients(group["ns_coefficients"].cast<MuonOptions::Coefficients>())
                           .eps(group["eps"].cast<double>())
                           .ns_steps(group["ns_steps"].cast<std::int64_t>())
                           .adjust_lr_fn(group["adjust_lr_fn"].cast<std::optional<std::string>>());
  const py::gil_scoped_release unlocked;
  fsdp::check_options(options);
  fsdp::step_muon(shards, momenta, options);
}

/// For each shard, the steps that it has made, and its variance or its two factors, which are updated in place.
void step_adafactor(const Shards& shards, const std::vector<std::pair<std::int64_t, Tensors>>& described,
                    const py::dict& group) {
  const auto options = AdafactorOptions(group["lr"].cast<double>())
                           .beta2_decay(group["beta2_decay"].cast<double>())
                           .eps(group["eps"].cast<AdafactorOptions::Epsilons>())
                           .d(group["d"].cast<double>())
                           .weight_decay(group["weight_decay"].cast<double>())
                           .maximize(group["maximize"].cast<bool>());
  const py::gil_scoped_release unlocked;
  std::vector<AdafactorParamState> states;
  for (const auto& [steps, moments] : described) {
    AdafactorParamState& state = states.emplace_back().step(steps);
    moments.size() == 1 ? state.variance(moments[0]) : state.row_var(moments.at(0)).col_var(moments.at(1));
  }
  fsdp::step_adafactor(shards, states, options);
}

}  // namespace

void bind_spread_tensors(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  py::class_<Group>(module, "Group").def(py::init([](c10d::ProcessGroup& group, c10::Device device) {
    return Group(group.getBackend(device.type()));
  }));
  py::class_<fsdp::UnitGroups>(module, "UnitGroups")
      .def(py::init<std::optional<Group>, std::optional<Group>, std::optional<Group>>())
      .def("axes", &fsdp::UnitGroups::axes);
  py::class_<Placement>(module, "Placement")
      .def_static("replicate", &Placement::replicate)
      .def_static("partial", &Placement::partial)
      .def_static("strided_shard", &Placement::strided_shard)
      .def("split_factor", &Placement::split_factor);
  py::class_<TensorSpec>(module, "TensorSpec").def(py::init(&make_spec));
  module.def("needs_reshard_group", &fsdp::needs_reshard_group);
  module.def("region_of", &runs_of);
  module.def("shard_last",
             [](const Sizes& shape, const Placements& placements, const std::vector<int>& mesh_shape, std::size_t axis,
                std::int64_t dim) { return shard_last(shape, placements, mesh_shape, axis, dim); });
  module.def("copy_from_region", [](const at::Tensor& local, const at::Tensor& whole, const Runs& runs) {
    fsdp::copy_from_region(local, whole, to_region(runs));
  });
  module.def("copy_into_region", [](const at::Tensor& whole, const Runs& runs, const at::Tensor& local) {
    fsdp::copy_into_region(whole, to_region(runs), local);
  });

  module.def("is_lined_up", &is_lined_up, unlocked);
  module.def("first_unequal", &first_unequal, unlocked);
  module.def("agree_on_copies", &fsdp::agree_on_copies, unlocked);
  module.def("unscale_gradients", &fsdp::unscale_gradients, unlocked);
  py::class_<fsdp::SpreadGradients>(module, "SpreadGradients").def(py::init<Groups, Tensors>());
  module.def("gradient_norm", &fsdp::gradient_norm, unlocked);
  module.def("takes_norms_exactly", &fsdp::takes_norms_exactly);
  module.def("check_copies", &fsdp::check_copies, unlocked);

  py::class_<fsdp::SteppedShard>(module, "SteppedShard")
      .def(py::init<TensorSpec, c10::Device, at::Tensor, at::Tensor>());
  module.def("step_muon", &step_muon);
  module.def("step_adafactor", &step_adafactor);
  module.def(
      "sums_of_squares", [](const Shards& shards) { return fsdp::sums_of_squares(shards); }, unlocked);
  module.def(
      "sum_over_shards",
      [](const Shards& shards, const std::vector<Tensors>& terms) { fsdp::sum_over_shards(shards, terms); }, unlocked);
}

}  // namespace shoal::python
