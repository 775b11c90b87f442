// Tensors that the ranks of a mesh hold between them: their regions, their norm and digest, and the steps of matrix
// optimizers.
#include <ATen/ops/full.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "comm/digest.hpp"
#include "fsdp/geometry/region_copies.hpp"
#include "fsdp/gradients/gradient_norm.hpp"
#include "fsdp/optim/adafactor.hpp"
#include "fsdp/optim/muon.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "python/bindings.hpp"

namespace py = pybind11;

namespace shoal::python {
namespace {

// As shoal.fsdp._dtensors has them.
using CutTuple = std::tuple<std::int64_t, int, int, int>;
using Runs = std::vector<std::vector<std::pair<std::int64_t, std::int64_t>>>;
using Sizes = std::vector<std::int64_t>;
using ProcessGroups = std::vector<c10d::ProcessGroup*>;

Placement placement_of(const CutTuple& cut) { return Placement::strided_shard(std::get<0>(cut), std::get<3>(cut)); }

Region to_region(const Runs& runs) {
  Region region(runs.size());
  for (std::size_t dim = 0; dim < runs.size(); ++dim) {
    for (const auto& [first, count] : runs[dim]) region[dim].push_back({first, count});
  }
  return region;
}

Runs runs_of(const Sizes& shape, const std::vector<CutTuple>& described) {
  std::vector<Placement> placements;
  std::vector<int> mesh_shape;
  std::vector<int> coordinate;
  for (const CutTuple& cut : described) {
    placements.push_back(placement_of(cut));
    mesh_shape.push_back(std::get<1>(cut));
    coordinate.push_back(std::get<2>(cut));
  }
  Runs runs;
  for (const auto& along_one : region_of(shape, placements, mesh_shape, coordinate)) {
    runs.emplace_back();
    for (const auto& [first, count] : along_one) runs.back().emplace_back(first, count);
  }
  return runs;
}

std::vector<Group> groups_for(const ProcessGroups& given, c10::Device device) {
  std::vector<Group> groups;
  groups.reserve(given.size());
  for (c10d::ProcessGroup* group : given) groups.emplace_back(group->getBackend(device.type()));
  return groups;
}

at::Tensor norm_of(const std::vector<std::pair<ProcessGroups, std::vector<at::Tensor>>>& described, double norm_type,
                   c10::Device device) {
  const fsdp::PlainOps plain;
  std::vector<fsdp::SpreadGradients> sets;
  sets.reserve(described.size());
  for (const auto& [groups, locals] : described) sets.push_back({groups_for(groups, device), locals});
  fsdp::Collectives collectives(device);
  return fsdp::gradient_norm(sets, norm_type, device, collectives);
}

/// A collective over `cutting`. A scalar on `device` that tells apart any two sets of tensors whose bits differ.
at::Tensor spread_digest(const ProcessGroups& cutting, const std::vector<at::Tensor>& locals, c10::Device device) {
  // Each rank's bytes have a range of positions to themselves, and the digests of 2^15 ranks add up within an int64.
  constexpr int bits = 48;
  const fsdp::PlainOps plain;
  const std::vector<Group> groups = groups_for(cutting, device);
  std::uint64_t position = 0;
  for (const Group& group : groups) position = position * group.size() + group.rank();
  position <<= bits;
  comm::Digest digest;
  for (const at::Tensor& local : locals) {
    const at::Tensor values = local.to_dense().cpu().resolve_conj().resolve_neg().contiguous();
    digest.add({static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()}, position);
    position += values.nbytes();
  }
  const auto own = static_cast<std::int64_t>(digest.folded() & ((std::uint64_t{1} << bits) - 1));
  const at::Tensor sum = at::full({}, own, at::TensorOptions(device).dtype(c10::kLong));
  for (const Group& group : groups) {
    fsdp::Collectives(device).all_reduce(fsdp::UnitGroups{.shard = group}, "digest the gradients", sum,
                                         c10d::ReduceOp::SUM);
  }
  return sum;
}

fsdp::SteppedShard describe_stepped(const ProcessGroups& mesh, c10::Device device, Sizes shape,
                                    const std::vector<std::optional<CutTuple>>& cuts, at::Tensor parameter,
                                    at::Tensor gradient) {
  std::vector<MeshAxis> axes;
  for (const Group& group : groups_for(mesh, device)) axes.push_back({"", group});
  std::vector<Placement> placements;
  placements.reserve(cuts.size());
  for (const auto& cut : cuts) placements.push_back(cut ? placement_of(*cut) : Placement::replicate());
  return {{Mesh(axes), placements, std::move(shape)}, device, std::move(parameter), std::move(gradient)};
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
  module.def("region_of", &runs_of);
  module.def("copy_from_region", [](const at::Tensor& local, const at::Tensor& whole, const Runs& runs) {
    fsdp::copy_from_region(local, whole, to_region(runs));
  });
  module.def("copy_into_region", [](const at::Tensor& whole, const Runs& runs, const at::Tensor& local) {
    fsdp::copy_into_region(whole, to_region(runs), local);
  });
  module.def("gradient_norm", &norm_of, unlocked);
  module.def("spread_digest", &spread_digest, unlocked);
  py::class_<fsdp::SteppedShard>(module, "SteppedShard").def(py::init(&describe_stepped));
  module.def("step_muon", &step_muon);
  module.def("step_adafactor", &step_adafactor);
  module.def(
      "sums_of_squares", [](const Shards& shards) { return fsdp::sums_of_squares(shards); }, unlocked);
  module.def(
      "sum_over_shards",
      [](const Shards& shards, const std::vector<Tensors>& terms) { fsdp::sum_over_shards(shards, terms); }, unlocked);
}

}  // namespace shoal::python
