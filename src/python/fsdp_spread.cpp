// Tensors that the ranks of a mesh hold between them: their regions, their norm and digest, and work on whole ones.
#include <ATen/ops/full.h>
#include <pybind11/functional.h>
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
#include "fsdp/gradients/whole_tensors.hpp"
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

void transform_wholes(const ProcessGroups& mesh, c10::Device device,
                      const std::vector<std::tuple<at::Tensor, Sizes, std::vector<std::optional<CutTuple>>>>& described,
                      const std::function<at::Tensor(std::size_t, const at::Tensor&)>& transform) {
  std::vector<MeshAxis> axes;
  for (const Group& group : groups_for(mesh, device)) axes.push_back({"", group});
  std::vector<fsdp::SpreadTensor> tensors;
  for (const auto& [local, shape, cuts] : described) {
    std::vector<Placement> placements;
    for (const auto& cut : cuts) placements.push_back(cut ? placement_of(*cut) : Placement::replicate());
    tensors.push_back({local, {Mesh(axes), placements, shape}});
  }
  fsdp::transform_whole_tensors(tensors, device, transform);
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
  module.def("transform_whole_tensors", &transform_wholes, unlocked);
}

}  // namespace shoal::python
