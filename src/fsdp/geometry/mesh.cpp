#include "shoal/fsdp/mesh.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <span>
#include <stdexcept>
#include <utility>

namespace shoal {
namespace {

int product_of(std::span<const int> sizes) { return std::reduce(sizes.begin(), sizes.end(), 1, std::multiplies<>()); }

/// A row-major table of `shape`, with its axes in another order.
std::vector<int> transpose_table(std::span<const int> table, std::span<const int> shape,
                                 std::span<const std::size_t> order) {
  std::vector<int> places{0};
  for (const std::size_t axis : order) {
    const int stride = product_of(shape.subspan(axis + 1));
    std::vector<int> finer;
    for (const int place : places) {
      for (int step = 0; step < shape[axis]; ++step) finer.push_back(place + step * stride);
    }
    places = std::move(finer);
  }
  for (int& place : places) place = table[place];
  return places;
}

/// The members of every group along one axis of the table.
std::vector<std::vector<int>> lines_along(std::span<const int> table, std::span<const int> shape, std::size_t axis) {
  const int stride = product_of(shape.subspan(axis + 1));
  std::vector<std::vector<int>> lines;
  for (int first = 0; first < std::ssize(table); ++first) {
    if (first / stride % shape[axis] != 0) continue;
    std::vector<int>& line = lines.emplace_back();
    for (int step = 0; step < shape[axis]; ++step) line.push_back(table[first + step * stride]);
  }
  std::ranges::sort(lines);
  return lines;
}

std::vector<int> resolve_sizes(const std::vector<Mesh::AxisSize>& axes, int ranks) {
  std::vector<int> sizes;
  std::string listed;
  std::int64_t known = 1;
  for (const auto& [name, size] : axes) {
    sizes.push_back(size);
    listed += c10::str(listed.empty() ? "" : ", ", name, "=", size);
    if (size != -1) known = std::clamp<std::int64_t>(known * size, 0, ranks + 1);
  }
  const auto open = std::ranges::count(sizes, -1);
  if (known == 0 || open > 1 || ranks % known != 0 || (open == 0 && known != ranks)) {
    throw std::invalid_argument(c10::str("The axes (", listed, ") do not arrange ", ranks, " ranks. Their sizes must ",
                                         "be positive and multiply to that, and at most one may be -1."));
  }
  std::ranges::replace(sizes, -1, static_cast<int>(ranks / known));
  return sizes;
}

void check_names_differ(std::vector<std::string> names) {
  std::erase(names, "");
  std::ranges::sort(names);
  if (const auto twice = std::ranges::adjacent_find(names); twice != names.end()) {
    throw std::invalid_argument("The axis '" + *twice + "' is named twice.");
  }
}

}  // namespace

/// Makes each division of the world once.
class Mesh::Groups {
 public:
  Groups(Group world, GroupMaker make_group) : world_(std::move(world)), make_group_(std::move(make_group)) {}

  const Group& world() const { return world_; }

  /// The one of `lines` that has this rank.
  Group own_among(const std::vector<std::vector<int>>& lines) {
    if (lines.size() == 1 && std::ranges::is_sorted(lines.front())) return world_;
    if (const auto made = made_.find(lines); made != made_.end()) return made->second;
    std::optional<Group> own;
    for (const std::vector<int>& members : lines) {
      const auto place = std::ranges::find(members, world_.rank());
      std::optional<Group> group;
      if (make_group_) group = make_group_(members);
      if (place == members.end()) continue;
      own = make_group_ ? group : world_.split(members);
      if (own && (own->size() != std::ssize(members) || own->rank() != place - members.begin())) own.reset();
    }
    if (!own) throw std::invalid_argument("make_group must return the group to its members, numbered in their order.");
    return made_.emplace(lines, *own).first->second;
  }

 private:
  Group world_;
  GroupMaker make_group_;
  std::map<std::vector<std::vector<int>>, Group> made_;
};

Mesh::Mesh(const Group& world, const std::vector<AxisSize>& axes, GroupMaker make_group)
    : axes_{{"", world}}, ranks_(world.size()), groups_(std::make_shared<Groups>(world, std::move(make_group))) {
  std::iota(ranks_.begin(), ranks_.end(), 0);
  *this = regroup({""}, axes);
}

Mesh::Mesh(std::vector<MeshAxis> axes) : axes_(std::move(axes)) {
  std::vector<std::string> names(axes_.size());
  std::ranges::transform(axes_, names.begin(), &MeshAxis::name);
  check_names_differ(names);
}

std::size_t Mesh::index_of(const std::string& name) const {
  const auto found = std::ranges::find(axes_, name, &MeshAxis::name);
  if (found != axes_.end()) return found - axes_.begin();
  std::string known;
  for (const MeshAxis& axis : axes_) known += c10::str(known.empty() ? "" : ", ", "'", axis.name, "'");
  throw std::invalid_argument(c10::str("The mesh has no axis '", name, "'. Its axes are (", known, ")."));
}

std::vector<int> Mesh::shape() const {
  std::vector<int> sizes(axes_.size());
  std::ranges::transform(axes_, sizes.begin(), [](const MeshAxis& axis) { return axis.group.size(); });
  return sizes;
}

std::vector<int> Mesh::coordinate() const {
  std::vector<int> places(axes_.size());
  std::ranges::transform(axes_, places.begin(), [](const MeshAxis& axis) { return axis.group.rank(); });
  return places;
}

int Mesh::size() const { return product_of(shape()); }

const Group& Mesh::world() const {
  if (!groups_)
    throw std::invalid_argument("This mesh was made from groups. Make it from a world and the axes' sizes.");
  return groups_->world();
}

Mesh Mesh::regroup(const std::vector<std::string>& from, const std::vector<AxisSize>& into) const {
  world();
  check_names_differ(from);
  Mesh result;
  std::vector<std::size_t> order;
  std::vector<std::string> names;
  for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
    if (std::ranges::count(from, axes_[axis].name) > 0) continue;
    order.push_back(axis);
    names.push_back(axes_[axis].name);
    result.axes_.push_back(axes_[axis]);
  }
  for (const std::string& name : from) order.push_back(index_of(name));
  for (const AxisSize& axis : into) {
    if (axis.name.empty()) throw std::invalid_argument("Every axis of a mesh needs a name.");
    names.push_back(axis.name);
  }
  check_names_differ(names);

  std::vector<int> sizes = result.shape();
  for (const int added : resolve_sizes(into, size() / result.size())) sizes.push_back(added);
  result.ranks_ = transpose_table(ranks_, shape(), order);
  result.groups_ = groups_;
  for (std::size_t axis = result.axes_.size(); axis < sizes.size(); ++axis) {
    result.axes_.push_back({names[axis], groups_->own_among(lines_along(result.ranks_, sizes, axis))});
  }
  return result;
}

}  // namespace shoal
