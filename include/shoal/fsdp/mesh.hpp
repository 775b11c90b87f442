#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoal/backend/group.hpp"
#include "shoal/fsdp/placement.hpp"
#include "shoal/fsdp/region.hpp"

namespace shoal {

/// One axis of a mesh, as one rank sees it.
struct MeshAxis {
  std::string name;
  /// The ranks that differ from this one only along the axis. Its rank() is this rank's coordinate.
  Group group;

  bool operator==(const MeshAxis& other) const {
    return name == other.name && group.backend() == other.group.backend();
  }
};

/// Makes the group of `members`, which are ranks of the world, on a backend that Group::split cannot divide. Every rank
/// calls it for every group, in the same order, and it returns nothing unless the caller is a member.
using GroupMaker = std::function<std::optional<Group>(const std::vector<int>& members)>;

/// The ranks of a job, arranged in a grid whose axes have names. With four ranks,
///
///     shoal::Mesh mesh(world, {{"data", 2}, {"tensor", 2}});
///
/// puts ranks 0 and 1 in one group along "tensor", and ranks 0 and 2 in one along "data". The last axis has consecutive
/// ranks, so it should be the one with the most traffic.
///
/// Copies share their groups. Bad arguments throw std::invalid_argument.
class Mesh {
 public:
  struct AxisSize {
    std::string name;
    /// One axis may have -1, which stands for what the others leave.
    int size = 1;
  };

  /// All ranks call it. The sizes multiply to the world's.
  Mesh(const Group& world, const std::vector<AxisSize>& axes, GroupMaker make_group = {});
  /// A mesh over groups that exist, such as some axes of another mesh. It has no world, so it cannot be regrouped.
  explicit Mesh(std::vector<MeshAxis> axes = {});

  const std::vector<MeshAxis>& axes() const { return axes_; }
  const MeshAxis& operator[](const std::string& name) const { return axes_[index_of(name)]; }
  std::size_t index_of(const std::string& name) const;
  /// The number of ranks along each axis, this rank's place along each, and the number of all.
  std::vector<int> shape() const;
  std::vector<int> coordinate() const;
  int size() const;
  /// The group that the mesh was made from.
  const Group& world() const;

  /// The same ranks, with the axes `from` read as one, in that order, and divided into the axes `into`. Those come
  /// after the axes that remain. All ranks call it. A group that the mesh has made before is used again.
  ///
  ///     mesh.regroup({"data", "expert"}, {{"batch", -1}})
  Mesh regroup(const std::vector<std::string>& from, const std::vector<AxisSize>& into) const;

  /// Whether the names and the groups are the same.
  bool operator==(const Mesh& other) const { return axes_ == other.axes_; }

 private:
  class Groups;

  std::vector<MeshAxis> axes_;
  /// The world's rank at each coordinate, in row-major order.
  std::vector<int> ranks_;
  std::shared_ptr<Groups> groups_;
};

/// Says how the ranks of a mesh hold a tensor between them, as a DTensor's spec does. It holds no values: each rank
/// keeps its region as a plain *local* tensor.
class TensorSpec {
 public:
  /// `placements` has one for each axis, and `shape` is the whole tensor's.
  TensorSpec(Mesh mesh, std::vector<Placement> placements, std::vector<std::int64_t> shape);

  const Mesh& mesh() const { return mesh_; }
  /// No dimension in them is negative.
  const std::vector<Placement>& placements() const { return placements_; }
  const std::vector<std::int64_t>& shape() const { return shape_; }
  /// This rank's.
  const Region& region() const { return region_; }
  /// The groups along which ranks hold different elements. A sum over them counts each element once.
  std::vector<Group> cutting_groups() const;

  /// A copy of this rank's region of `whole`, outside autograd. It communicates nothing.
  at::Tensor local_part(const at::Tensor& whole) const;
  /// A collective. The whole tensor, on every rank, outside autograd.
  at::Tensor full_tensor(const at::Tensor& local) const;

 private:
  Mesh mesh_;
  std::vector<Placement> placements_;
  std::vector<std::int64_t> shape_;
  Region region_;
};

}  // namespace shoal
