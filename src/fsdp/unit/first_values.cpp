#include "fsdp/unit/first_values.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <utility>

#include "fsdp/runtime/agreement.hpp"
#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/storages.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/interleaving.hpp"
#include "fsdp/unit/shard_store.hpp"

namespace shoal::fsdp {
namespace {

int own_place(const UnitGroups& mesh) { return mesh.replica_rank() * mesh.shard_size() + mesh.shard_rank(); }

/// Groups of replicas may number their ranks in different orders. Gives each source the number that its shard group has
/// among this rank's replicas.
void renumber(std::span<Source> sources, const UnitGroups& mesh, c10::Device device) {
  if (mesh.shard_size() == 1 || mesh.replica_count() == 1) return;
  std::vector<Bounds> found(sources.size());
  std::ranges::transform(sources, found.begin(),
                         [&](const Source& source) { return source == own_place(mesh) ? Bounds::of(0) : Bounds(); });
  combine(found, {&*mesh.shard, 1}, device, "find the shard group that has values");
  for (Bounds& each : found) each = each.is_empty() ? Bounds() : Bounds::of(mesh.replica_rank());
  combine(found, {&*mesh.replicas, 1}, device, "find the replica that has values");
  for (std::size_t index = 0; index < sources.size(); ++index) {
    if (Source& source = sources[index])
      source = static_cast<int>(found[index].greatest) * mesh.shard_size() + *source % mesh.shard_size();
  }
}

at::Tensor copy_from(int source, const at::Tensor& tensor, const UnitGroups& mesh, c10::Device device) {
  const at::Tensor copy = at::empty(tensor.sizes(), tensor.options().device(device));
  if (own_place(mesh) == source) copy.copy_(tensor);
  Collectives(device).broadcast(mesh, "broadcast the first values", copy, source);
  return copy;
}

void scatter(const ShardStore& store, std::size_t parameter, const at::Tensor& whole, int source, const Group& group) {
  const Layout& layout = store.layout();
  const std::size_t piece = layout.locations[parameter].piece;
  at::Tensor output = as_bytes(store.owned(parameter));
  at::Tensor input = at::empty({0}, output.options());
  std::vector<std::int64_t> sent(group.size());
  std::vector<std::int64_t> received(group.size());
  received[source] = output.numel();
  if (group.rank() == source) {
    const at::Tensor dense = dense_on(c10::kCPU, whole);
    input = as_bytes(layout.is_interleaved(piece) ? line_up_shards(layout, piece, dense) : dense);
    for (int rank = 0; rank < group.size(); ++rank) {
      sent[rank] = bytes_of(layout.owned(parameter, rank).count, whole.scalar_type());
    }
  }
  Collectives collectives(c10::kCPU);
  collectives.wait(collectives.start(group, "scatter a parameter",
                                     [&] { return group.backend()->alltoall_base(output, input, received, sent); }));
}

std::uint64_t digest_of_shape(const at::Tensor& tensor) {
  const std::string shape = c10::str(tensor.sizes(), tensor.scalar_type());
  return digest_of(shape.data(), shape.size());
}

}  // namespace

std::vector<Source> find_sources(std::span<const at::Tensor> tensors, const UnitGroups& mesh, c10::Device device) {
  std::vector<Bounds> places(tensors.size());
  std::ranges::transform(tensors, places.begin(), [&](const at::Tensor& tensor) {
    return tensor.is_meta() ? Bounds() : Bounds::of(own_place(mesh));
  });
  combine(places, mesh.axes(), device, "find the ranks that have values");
  std::vector<Source> sources(tensors.size());
  std::ranges::transform(places, sources.begin(), [](const Bounds& each) {
    return each.is_empty() ? Source() : Source(static_cast<int>(-each.negated_least));
  });
  renumber(sources, mesh, device);
  return sources;
}

void distribute(const ShardStore& store, std::size_t parameter, const at::Tensor& whole, int source,
                const UnitGroups& mesh, c10::Device device) {
  if (whole.numel() == 0) return;
  // Not every backend has a scatter, and for one NCCL would connect all pairs of ranks and keep their buffers.
  const bool scatters = device.is_cpu() && whole.dim() > 0 && (!mesh.shard || fast_paths(*mesh.shard) != nullptr);
  if (!scatters) return store.write(parameter, copy_from(source, whole, mesh, device));

  const int replica = source / mesh.shard_size();
  if (mesh.replica_rank() == replica && mesh.shard_size() > 1) {
    scatter(store, parameter, whole, source % mesh.shard_size(), *mesh.shard);
  } else if (mesh.replica_rank() == replica) {
    store.write(parameter, dense_on(device, whole));
  }
  Collectives(device).broadcast({.replicas = mesh.replicas}, "broadcast a shard", store.owned(parameter), replica);
}

std::vector<at::Tensor> agree_on_copies(std::vector<at::Tensor> tensors, const std::vector<std::string>& names,
                                        const UnitGroups& mesh, c10::Device device, bool replace,
                                        std::optional<std::vector<bool>> chosen) {
  if (mesh.shard_size() * mesh.replica_count() == 1) return tensors;
  const PlainOps plain;
  const char* to_keep = "Set sync_buffers to false to leave each rank its own";
  Bounds count = Bounds::of(tensors.size());
  combine({&count, 1}, mesh.axes(), device, "count the buffers");
  if (count.differ()) {
    throw std::invalid_argument(c10::str("The ranks have from ", -count.negated_least, " to ", count.greatest,
                                         " buffers in one unit. ", to_keep, "."));
  }

  enum Field : std::uint8_t { Shape, Values, IsMeta, Fields };
  if (chosen) chosen = on_any_rank(*chosen, mesh.axes(), device, "look for buffers that were filled");
  std::vector<Bounds> found(tensors.size() * Fields);
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (chosen && !chosen->at(index)) continue;
    const at::Tensor& tensor = tensors[index];
    found[index * Fields + Shape] = Bounds::of(digest_of_shape(tensor));
    if (!tensor.is_meta()) found[index * Fields + Values] = Bounds::of(digest_of_values(tensor));
    found[index * Fields + IsMeta] = Bounds::of(tensor.is_meta() ? 1 : 0);
  }
  combine(found, mesh.axes(), device, "compare the buffers");
  const std::vector<Source> sources = replace ? find_sources(tensors, mesh, device) : std::vector<Source>();
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const auto differs = [&](Field field) { return found[index * Fields + field].differ(); };
    if (differs(Shape)) {
      throw std::invalid_argument(
          c10::str("'", names[index], "' differs between the ranks in shape or dtype. ", to_keep, "."));
    }
    if (differs(Values) && !replace) {
      throw std::invalid_argument(c10::str("Buffer '", names[index], "' differs between the ranks. ", to_keep,
                                           ", or to true to give all of them the first rank's."));
    }
    if (!replace || !(differs(Values) || differs(IsMeta))) continue;
    at::Tensor& tensor = tensors[index];
    const at::Tensor values = copy_from(sources[index].value(), tensor, mesh, device);
    if (own_place(mesh) != sources[index]) tensor = at::empty_like(tensor, values.options()).copy_(values);
  }
  return tensors;
}

}  // namespace shoal::fsdp
