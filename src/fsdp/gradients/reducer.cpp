#include "fsdp/gradients/reducer.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {
namespace {

double divide_factor(const UnitState& unit) {
  const double factor =
      unit.controls.gradient_divide_factor.value_or(unit.mesh.shard_size() * unit.mesh.replica_count());
  if (std::isfinite(factor) && factor != 0) return factor;
  throw std::invalid_argument(c10::str("The gradient divide factor of ", unit.title(), " is ", factor, "."));
}

/// Copies `source` into `rows` from row-major position `first` on. The rows are not adjacent in memory.
void copy_into_rows(const at::Tensor& rows, std::int64_t first, const at::Tensor& source) {
  const std::int64_t width = rows.size(1);
  for (std::int64_t done = 0; done < source.numel();) {
    const std::int64_t column = (first + done) % width;
    const std::int64_t count = std::min(width - column, source.numel() - done);
    const std::int64_t height = count == width ? (source.numel() - done) / width : 1;
    rows.narrow(0, (first + done) / width, height)
        .narrow(1, column, count)
        .copy_(carve(source, bytes_of(done, source.scalar_type()), {height, count}, source.scalar_type()));
    done += height * count;
  }
}

}  // namespace

Reducer::Batch Reducer::describe(Gradients& gradients, std::size_t segment, bool set_aside) {
  const UnitState& unit = gradients.unit();
  const Layout& layout = unit.store.layout();
  const c10::ScalarType dtype = gradients.reduce_dtype(segment);
  Batch batch{.unit = &unit, .gradients = &gradients, .dtype = dtype, .sum_dtype = dtype};
  batch.scale = 1 / divide_factor(unit);
  const bool deferred = unit.mesh.replicas && !unit.controls.requires_all_reduce;
  for (const std::size_t piece : layout.segments[segment].pieces) {
    if (!gradients.is_owed(piece)) continue;
    batch.pieces.push_back(piece);
    batch.offsets.push_back(batch.numel);
    batch.numel += layout.pieces[piece].block;
    if (!deferred) batch.targets.push_back(gradients.target(piece, context_.counters));
  }
  // Shoal's backend sums narrow types in fp32 anyway, so widening them first would only double the traffic.
  const c10::ScalarType compute = unit.store.compute_dtype(segment);
  if (unit.fast_reduction() != nullptr && !set_aside && dtype == c10::kFloat && c10::isReducedFloatingType(compute)) {
    batch.dtype = compute;
  }
  return batch;
}

void Reducer::start(Gradients& gradients) {
  const UnitState& unit = gradients.unit();
  const bool set_aside = gradients.has_set_aside();
  const std::vector<at::Tensor> whole = gradients.take_whole();
  ++context_.counters.reductions;
  for (std::size_t segment = 0; segment < unit.store.layout().segments.size(); ++segment) {
    Batch batch = describe(gradients, segment, set_aside);
    if (batch.numel == 0) continue;
    if (FastPaths* paths = unit.fast_reduction()) {
      finish();
      scatter_in_place(batch, whole, *paths);
    } else {
      // A custom collective may hand out the buffer that the last one is still using.
      if (unit.controls.custom_reduce_scatter() || unit.controls.custom_all_reduce()) finish();
      pack(batch, whole);
      finish();
      streams_.follow(StreamRole::Reduce, StreamRole::Compute);  // order: gradients are packed before they are reduced
      scatter_packed(batch);
    }
    if (unit.mesh.replicas) sum_replicas(batch);
    running_ = std::move(batch);
    // A call that ran on this thread is over, and what it holds can go back to the allocator now.
    const std::optional<Group>& last = unit.mesh.replicas ? unit.mesh.replicas : unit.mesh.shard;
    if (!last || !context_.collectives.overlaps(*last)) finish();
  }
}

void Reducer::allocate_output(Batch& batch) {
  const UnitState& unit = *batch.unit;
  const auto& scatter = unit.controls.custom_reduce_scatter();
  const auto& sum = unit.controls.custom_all_reduce();
  CustomCollective* custom = unit.mesh.shard ? scatter.get() : nullptr;
  if (unit.mesh.replicas && sum) custom = sum.get();
  if (custom != nullptr) {
    batch.custom = true;
    batch.output = allocate_from(*custom, batch.numel, batch.sum_dtype, context_.device);
    return;
  }
  // With no shards to scatter to, gradients are packed straight into the output.
  const StreamRole first_user = unit.mesh.shard ? StreamRole::Reduce : StreamRole::Compute;
  batch.output_buffer =
      context_.reduced.take(bytes_of(batch.numel, batch.sum_dtype), first_user, unit.buffer_allocator());
  batch.output = carve(batch.output_buffer.bytes, 0, {batch.numel}, batch.sum_dtype);
}

void Reducer::scatter_in_place(Batch& batch, const std::vector<at::Tensor>& whole, FastPaths& paths) {
  const UnitState& unit = *batch.unit;
  const Layout& layout = unit.store.layout();
  const Group& group = *unit.mesh.shard;
  const bool direct = !unit.mesh.replicas && !unit.controls.all_reduce_hook;
  if (!direct) allocate_output(batch);

  std::vector<ShardReduction> reductions;
  for (std::size_t index = 0; index < batch.pieces.size(); ++index) {
    const Piece& piece = layout.pieces[batch.pieces[index]];
    const at::Tensor block =
        direct ? batch.targets[index].local : elements(batch.output, batch.offsets[index], piece.block);
    if (!direct && !layout.is_dense(batch.pieces[index])) block.zero_();
    for (const std::size_t parameter : piece.parameters) {
      ShardReduction reduction{.input = whole[parameter], .accumulate = direct && batch.targets[index].accumulate};
      if (reduction.input.defined()) {
        if (reduction.input.scalar_type() != batch.dtype) reduction.input = reduction.input.to(batch.dtype);
        if (piece.copied()) reduction.input = reduction.input.repeat({group.size()});
      }
      for (int rank = 0; rank < group.size(); ++rank) reduction.counts.push_back(layout.owned(parameter, rank).count);
      reduction.output =
          elements(block, layout.offset_in_block(parameter, group.rank()), reduction.counts[group.rank()]);
      reductions.push_back(std::move(reduction));
    }
  }
  const double scale = std::exchange(batch.scale, 1);
  const bool async = !unit.mesh.replicas && context_.collectives.overlaps(group);
  batch.pending = context_.collectives.start(group, unit.label("reduce"), [&] {
    return paths.reduce_shards(std::move(reductions), batch.dtype, scale, async);
  });
}

/// Runs on the compute stream, so that autograd's gradients never cross streams.
void Reducer::pack(Batch& batch, const std::vector<at::Tensor>& whole) {
  const UnitState& unit = *batch.unit;
  const Layout& layout = unit.store.layout();
  const std::int64_t numel = batch.numel * layout.ranks;
  if (unit.mesh.shard && unit.controls.custom_reduce_scatter()) {
    batch.input = allocate_from(*unit.controls.custom_reduce_scatter(), numel, batch.dtype, context_.device);
  } else if (unit.mesh.shard) {
    batch.input_buffer =
        context_.packed.take(bytes_of(numel, batch.dtype), StreamRole::Compute, unit.buffer_allocator());
    batch.input = carve(batch.input_buffer.bytes, 0, {numel}, batch.dtype);
  }
  allocate_output(batch);
  if (!unit.mesh.shard) batch.input = batch.output;

  const at::Tensor shares = batch.input.view({layout.ranks, batch.numel});
  for (std::size_t index = 0; index < batch.pieces.size(); ++index) {
    const Piece& piece = layout.pieces[batch.pieces[index]];
    const at::Tensor rows = shares.narrow(1, batch.offsets[index], piece.block);
    const auto has_gradient = [&](std::size_t parameter) { return whole[parameter].defined(); };
    if (!layout.is_dense(batch.pieces[index]) || !std::ranges::all_of(piece.parameters, has_gradient)) rows.zero_();
    for (const std::size_t parameter : piece.parameters) {
      if (!has_gradient(parameter)) continue;
      if (piece.copied()) {
        rows.copy_(whole[parameter]);
      } else {
        copy_into_rows(rows, layout.locations[parameter].offset, whole[parameter]);
      }
    }
  }
  if (batch.dtype == c10::kHalf && batch.scale > 0 && batch.scale < 1) {
    // Dividing last could overflow fp16, and dividing first could underflow it. A power of two rounds nothing.
    const double early = std::exp2(std::floor(std::log2(batch.scale) / 2));
    batch.input.mul_(early);
    batch.scale /= early;
  }
}

void Reducer::scatter_packed(Batch& batch) {
  const UnitState& unit = *batch.unit;
  if (!unit.mesh.shard) return;
  const Group& group = *unit.mesh.shard;
  const auto stream = streams_.on(StreamRole::Reduce);
  if (const auto& custom = unit.controls.custom_reduce_scatter()) {
    const auto run = [&] { return custom->run(batch.output, batch.input, group); };
    batch.pending = context_.collectives.start(group, unit.label("reduce"), run);
  } else {
    batch.pending = context_.collectives.reduce_scatter(group, unit.label("reduce"), batch.output, batch.input);
  }
}

void Reducer::settle(Batch& batch) {
  context_.collectives.wait(batch.pending);
  if (batch.scale != 1) batch.output.mul_(std::exchange(batch.scale, 1));
}

void Reducer::sum_replicas(Batch& batch) {
  const UnitState& unit = *batch.unit;
  const auto stream = streams_.on(StreamRole::Reduce);
  settle(batch);
  for (std::size_t index = 0; index < batch.pieces.size(); ++index) {
    at::Tensor& partial = batch.gradients->partial[batch.pieces[index]];
    if (!partial.defined() && !batch.targets.empty()) continue;
    const std::int64_t count = unit.store.layout().pieces[batch.pieces[index]].block;
    const at::Tensor block = elements(batch.output, batch.offsets[index], count);
    if (batch.targets.empty()) {
      partial = partial.defined() ? partial.add_(block) : block.clone();
    } else {
      block.add_(std::exchange(partial, {}));
    }
  }
  if (batch.targets.empty()) return;

  const Group& group = *unit.mesh.replicas;
  Collectives& collectives = context_.collectives;
  const std::string label = unit.label("sum the replicas of");
  if (const auto& custom = unit.controls.custom_all_reduce()) {
    batch.pending = collectives.start(group, label, [&] { return custom->run(batch.output, batch.output, group); });
  } else {
    batch.pending =
        collectives.all_reduce(group, label, batch.output, c10d::ReduceOp::SUM, collectives.overlaps(group));
  }
}

void Reducer::deliver(const Batch& batch) const {
  if (const auto& hook = batch.unit->controls.all_reduce_hook) hook(batch.output);
  for (std::size_t index = 0; index < batch.pieces.size(); ++index) {
    const auto& [local, accumulate] = batch.targets[index];
    const at::Tensor block =
        carve(batch.output, bytes_of(batch.offsets[index], batch.sum_dtype), local.sizes(), batch.sum_dtype);
    if (local.device() != block.device()) {
      // Adding on the device spares the host a wait for every unit.
      at::Tensor sum = block.to(local.scalar_type());
      if (accumulate) sum.add_(local.to(block.device(), /*non_blocking=*/true));
      local.copy_(sum, /*non_blocking=*/true);
    } else if (accumulate) {
      local.add_(block);
    } else {
      local.copy_(block);
    }
  }
}

void Reducer::finish() {
  if (!running_) return;
  Batch batch = *std::exchange(running_, std::nullopt);
  {
    const auto stream = streams_.on(StreamRole::Reduce);
    settle(batch);
    if (batch.output.defined() && !batch.targets.empty()) deliver(batch);
  }
  context_.packed.give(batch.input_buffer, StreamRole::Reduce);
  context_.reduced.give(batch.output_buffer, StreamRole::Reduce);
  if (!batch.custom) return;
  streams_.follow(StreamRole::Compute, StreamRole::Reduce);  // order: custom buffers are idle when freed
}

}  // namespace shoal::fsdp
