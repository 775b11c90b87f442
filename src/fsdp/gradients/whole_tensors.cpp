#include "fsdp/gradients/whole_tensors.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "fsdp/geometry/region_copies.hpp"
#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/tensors.hpp"

// A tensor travels to its owner along one dimension of the mesh at a time, last first, and back the other way, so no
// group has to span the mesh. On its way it is a bundle: a row of regions, each padded to the size of the largest.
namespace shoal::fsdp {
namespace {

struct Traveller {
  std::size_t index = 0;
  const SpreadTensor* tensor = nullptr;
  /// The owner's rank in each of the mesh's groups.
  std::vector<int> owner;
  std::int64_t padded = 0;
  /// Meaningful only on the ranks that it has reached.
  at::Tensor bundle;

  bool is_cut(std::size_t level) const { return tensor->spec.placements()[level].is_shard(); }

  /// The regions in the bundle, once it has crossed the dimensions from `level` on.
  std::int64_t regions_from(std::size_t level) const {
    std::int64_t count = 1;
    for (; level < owner.size(); ++level) count *= is_cut(level) ? tensor->spec.mesh().axes()[level].group.size() : 1;
    return count;
  }

  /// The region at this position in the owner's bundle.
  Region region(std::int64_t position) const {
    const std::vector<int> sizes = tensor->spec.mesh().shape();
    std::vector<int> coordinate(sizes.size());
    for (std::size_t level = 0; level < sizes.size(); ++level) {
      if (is_cut(level)) coordinate[level] = static_cast<int>(position / regions_from(level + 1) % sizes[level]);
    }
    return region_of(tensor->spec.shape(), tensor->spec.placements(), sizes, coordinate);
  }

  at::Tensor slot(std::int64_t position, c10::IntArrayRef shape) const {
    return carve(bundle, bytes_of(position * padded, bundle.scalar_type()), shape, bundle.scalar_type());
  }
};

class Round {
 public:
  Round(std::span<const Group> mesh, const at::TensorOptions& options) : mesh_(mesh), options_(options) {}

  void add(std::size_t index, const SpreadTensor& tensor) {
    Traveller traveller{.index = index, .tensor = &tensor};
    auto number = static_cast<int>(travellers_.size());
    for (const Group& group : mesh_)
      traveller.owner.push_back(std::exchange(number, number / group.size()) % group.size());
    // With stripes, the first region need not be the largest.
    for (std::int64_t position = 0; position < traveller.regions_from(0); ++position) {
      traveller.padded = std::max(traveller.padded, c10::multiply_integers(shape_of(traveller.region(position))));
    }
    traveller.bundle = at::zeros({traveller.padded}, options_);
    traveller.slot(0, tensor.local.sizes()).copy_(tensor.local);
    travellers_.push_back(std::move(traveller));
  }

  void run(const std::function<at::Tensor(std::size_t, const at::Tensor&)>& transform) {
    for (std::size_t level = mesh_.size(); level-- > 0;) collect(level);
    for (const Traveller* mine : here(0)) {
      const at::Tensor whole = at::empty(mine->tensor->spec.shape(), options_);
      for (std::int64_t position = 0; position < mine->regions_from(0); ++position) {
        const Region region = mine->region(position);
        copy_into_region(whole, region, mine->slot(position, shape_of(region)));
      }
      const at::Tensor result = transform(mine->index, whole);
      for (std::int64_t position = 0; position < mine->regions_from(0); ++position) {
        const Region region = mine->region(position);
        copy_from_region(mine->slot(position, shape_of(region)), result, region);
      }
    }
    for (std::size_t level = 0; level < mesh_.size(); ++level) spread(level);
    for (const Traveller& each : travellers_) each.tensor->local.copy_(each.slot(0, each.tensor->local.sizes()));
  }

 private:
  /// Those whose owners stand where this rank does in the dimensions from `level` on.
  std::vector<Traveller*> here(std::size_t level) {
    std::vector<Traveller*> found;
    for (Traveller& each : travellers_) {
      const auto is_mine = [](const Group& group, int owner) { return group.rank() == owner; };
      if (std::ranges::equal(mesh_.subspan(level), std::span(each.owner).subspan(level), is_mine))
        found.push_back(&each);
    }
    return found;
  }

  void collect(std::size_t level) {
    const Group& group = mesh_[level];
    std::vector<std::vector<at::Tensor>> sends(group.size());
    std::vector<Traveller*> arriving;
    std::int64_t from_each = 0;
    for (Traveller* each : here(level + 1)) {
      if (!each->is_cut(level)) continue;
      sends[each->owner[level]].push_back(each->bundle);
      if (each->owner[level] != group.rank()) continue;
      arriving.push_back(each);
      from_each += each->bundle.numel();
    }
    const at::Tensor rows =
        exchange(group, sends, std::vector<std::int64_t>(group.size(), from_each)).view({group.size(), from_each});
    std::int64_t column = 0;
    for (Traveller* each : arriving) {
      const std::int64_t width = each->bundle.numel();
      each->bundle = rows.narrow(1, std::exchange(column, column + width), width).contiguous().view({-1});
    }
  }

  void spread(std::size_t level) {
    const Group& group = mesh_[level];
    std::vector<Traveller*> arriving = here(level + 1);
    std::ranges::stable_sort(arriving, {}, [&](const Traveller* each) { return each->owner[level]; });
    std::vector<std::vector<at::Tensor>> sends(group.size());
    std::vector<std::int64_t> counts(group.size());
    for (const Traveller* each : arriving) {
      const std::int64_t count = each->regions_from(level + 1) * each->padded;
      counts[each->owner[level]] += count;
      for (int rank = 0; each->owner[level] == group.rank() && rank < group.size(); ++rank) {
        sends[rank].push_back(elements(each->bundle, each->is_cut(level) ? rank * count : 0, count));
      }
    }
    const at::Tensor received = exchange(group, sends, counts);
    std::int64_t first = 0;
    for (Traveller* each : arriving) {
      each->bundle = elements(received, first, each->regions_from(level + 1) * each->padded);
      first += each->bundle.numel();
    }
  }

  /// Sends each rank its tensors, and returns the `counts` elements that come from each, in the order of the ranks.
  at::Tensor exchange(const Group& group, const std::vector<std::vector<at::Tensor>>& sends,
                      std::vector<std::int64_t> counts) const {
    std::vector<at::Tensor> parts{at::empty({0}, options_)};
    std::vector<std::int64_t> sent;
    for (const std::vector<at::Tensor>& to_one : sends) {
      parts.insert(parts.end(), to_one.begin(), to_one.end());
      sent.push_back(0);
      for (const at::Tensor& part : to_one) sent.back() += static_cast<std::int64_t>(part.nbytes());
    }
    at::Tensor received = at::empty({std::reduce(counts.begin(), counts.end())}, options_);
    for (std::int64_t& count : counts) count = bytes_of(count, received.scalar_type());
    Collectives collectives(options_.device());
    collectives.wait(collectives.all_to_all(group, "bring whole matrices to their owners, and back", as_bytes(received),
                                            as_bytes(at::cat(parts)), counts, sent));
    return received;
  }

  std::span<const Group> mesh_;
  at::TensorOptions options_;
  std::vector<Traveller> travellers_;
};

}  // namespace

void transform_whole_tensors(std::span<const SpreadTensor> tensors, c10::Device device,
                             const std::function<at::Tensor(std::size_t, const at::Tensor&)>& transform) {
  if (tensors.empty()) return;
  const PlainOps plain;
  std::vector<Group> mesh;
  for (const MeshAxis& axis : tensors.front().spec.mesh().axes()) mesh.push_back(axis.group);
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(),
                           [&](std::size_t index) { return c10::multiply_integers(tensors[index].spec.shape()); });
  const std::size_t ranks = tensors.front().spec.mesh().size();
  for (std::size_t first = 0; first < order.size(); first += ranks) {
    Round round(mesh, tensors.front().local.options().device(device));
    for (std::size_t next = first; next < std::min(first + ranks, order.size()); ++next) {
      round.add(order[next], tensors[order[next]]);
    }
    round.run(transform);
  }
}

}  // namespace shoal::fsdp
