#include "fsdp/gradients/reducer.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <utility>

#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {
namespace {

/// Beyond the last two, reductions queue up while they hold at most this many bytes of whole gradients.
constexpr std::int64_t kQueuedBytes = std::int64_t{32} << 20;

bool queues_reductions(const UnitState& unit) { return unit.hosts.apart && !has_custom_reduction(unit); }

const Layout& layout_of(const ReductionBatch::Part& part) { return part.gradients->unit().store.layout(); }

/// Whether the sums are to be narrower than the gradients that they go to.
bool rounds_for_targets(const ReductionBatch& batch) {
  return std::ranges::any_of(batch.parts, [&](const ReductionBatch::Part& part) {
    return c10::promoteTypes(batch.sum_dtype, part.target.local.scalar_type()) != batch.sum_dtype;
  });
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

void deliver_block(const at::Tensor& block, const at::Tensor& local, bool accumulate) {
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

}  // namespace

std::vector<bool> Reducer::find_wanted(const UnitState& unit, const std::vector<at::Tensor>& whole,
                                       std::span<const std::size_t> early) {
  const Layout& layout = unit.store.layout();
  std::vector<bool> wanted(layout.pieces.size(), true);
  if (early.empty()) return wanted;
  const at::Tensor message = at::empty({std::ssize(early)}, at::TensorOptions(c10::kByte));
  auto* has_more = message.mutable_data_ptr<std::uint8_t>();
  const auto has_gradient = [&](std::size_t parameter) { return whole[parameter].defined(); };
  for (std::size_t index = 0; index < early.size(); ++index) {
    has_more[index] = std::ranges::any_of(layout.pieces[early[index]].parameters, has_gradient) ? 1 : 0;
  }
  // Between hosts, asking would wait for the reductions that are under way. Ranks that differ there get an error.
  if (!unit.hosts.apart) {
    context_.collectives.all_reduce(unit.mesh, unit.label("find what is left of"), message, c10d::ReduceOp::MAX);
  }
  for (std::size_t index = 0; index < early.size(); ++index) wanted[early[index]] = has_more[index] != 0;
  return wanted;
}

void Reducer::start(std::span<const Due> units) {
  std::vector<ReductionBatch> batches;
  for (const auto& [gradients, early] : units) {
    const bool deferred = gradients->has_deferred();
    std::vector<at::Tensor> whole = gradients->take_whole();
    if (const auto& rework = gradients->unit().controls.rework_gradients) rework(gradients->unit(), whole);
    add_to_batches(batches, *gradients, whole, find_wanted(gradients->unit(), whole, early), deferred,
                   context_.counters);
    ++context_.counters.reductions;
  }
  launch(std::move(batches));
}

void Reducer::start_early(Gradients& gradients, std::span<const std::size_t> pieces) {
  const Layout& layout = gradients.unit().store.layout();
  std::vector<at::Tensor> whole(layout.locations.size());
  std::vector<bool> wanted(layout.pieces.size());
  for (const std::size_t piece : pieces) {
    wanted[piece] = true;
    for (const std::size_t parameter : layout.pieces[piece].parameters)
      whole[parameter] = gradients.take_whole(parameter);
  }
  std::vector<ReductionBatch> batches;
  add_to_batches(batches, gradients, whole, wanted, gradients.has_deferred(), context_.counters);
  launch(std::move(batches));
}

void Reducer::launch(std::vector<ReductionBatch> batches) {
  for (ReductionBatch& described : batches) {
    Running batch{std::move(described)};
    const UnitState& unit = batch.unit();
    if (unit.controls.all_reduce_hook && unit.controls.force_sum_reduction && batch.dtype != c10::kHalf) {
      batch.late_scale = std::exchange(batch.scale, 1);
    }
    const bool exchanges =
        batch.is_in_order && (unit.hosts.apart || unit.mesh.replicas || !c10::isFloatingType(batch.dtype));
    if (FastPaths* paths = exchanges ? nullptr : unit.fast_reduction()) {
      make_room(unit);
      scatter_in_place(batch, *paths);
    } else {
      // A custom collective may hand out the buffer that the last one is still using.
      if (has_custom_reduction(unit)) finish();
      // Packing first would overlap more, but on a device a second packed unit costs more than that gains.
      if (streams_.exist()) make_room(unit);
      pack(batch);
      make_room(unit);
      streams_.follow(StreamRole::Reduce, StreamRole::Compute);  // order: gradients are packed before they are reduced
      scatter_packed(batch);
    }
    enqueue(std::move(batch));
  }
}

void Reducer::make_room(const UnitState& unit) {
  if (queues_reductions(unit)) return;
  while (std::ssize(running_) >= std::max(unit.controls.max_reductions_in_flight, 1)) finish_oldest();
}

// What waits here depends on sizes and settings, never on timing, so all ranks make their calls in one order.
void Reducer::enqueue(Running batch) {
  const UnitState& unit = batch.unit();
  const bool queues = queues_reductions(unit);
  batch.scattering = unit.mesh.replicas.has_value();
  running_.push_back(std::move(batch));
  // A scatter between hosts runs beside compute until the next one has been queued behind it.
  const std::size_t left_scattering = queues && unit.hosts.shards_apart ? 1 : 0;
  for (std::size_t index = 0; index + left_scattering < running_.size(); ++index) sum_replicas(running_[index]);

  if (!queues) {
    // A call that ran on this thread is over, and what it holds can go back to the allocator now.
    const std::optional<Group>& last = unit.mesh.replicas ? unit.mesh.replicas : unit.mesh.shard;
    if (!last || !context_.collectives.overlaps(*last)) finish();
    return;
  }
  const auto bytes_held = [](const Running& each) {
    return bytes_of(each.numel * each.unit().mesh.shard_size(), each.dtype);
  };
  std::int64_t bytes = 0;
  for (const Running& each : running_) bytes += bytes_held(each);
  while (running_.size() > 2 && bytes > kQueuedBytes) {
    bytes -= bytes_held(running_.front());
    finish_oldest();
  }
}

void Reducer::end_scatters() {
  for (Running& batch : running_) sum_replicas(batch);
}

void Reducer::allocate_output(Running& batch) {
  const UnitState& unit = batch.unit();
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
  const std::int64_t numel = batch.numel * (batch.is_in_order ? unit.mesh.shard_size() : 1);
  batch.output_buffer = context_.reduced.take(bytes_of(numel, batch.sum_dtype), first_user, unit.buffer_allocator());
  batch.output = carve(batch.output_buffer.bytes, 0, {numel}, batch.sum_dtype);
}

void Reducer::scatter_in_place(Running& batch, FastPaths& paths) {
  const UnitState& unit = batch.unit();
  const Group& group = unit.mesh.scatter_group();
  const bool direct =
      batch.is_in_order || (!unit.mesh.replicas && !unit.controls.all_reduce_hook && !rounds_for_targets(batch));
  if (!direct) allocate_output(batch);

  std::vector<ShardReduction> reductions;
  for (ReductionBatch::Part& part : batch.parts) {
    const Layout& layout = layout_of(part);
    const Piece& piece = layout.pieces[part.piece];
    const at::Tensor block = direct ? part.target.local : elements(batch.output, part.offset, piece.block);
    if (!direct && !layout.is_dense(part.piece)) block.zero_();
    auto whole = part.whole.begin();
    for (const std::size_t parameter : piece.parameters) {
      ShardReduction reduction{.input = std::move(*whole++), .accumulate = direct && part.target.accumulate};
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
  const bool async = context_.collectives.overlaps(group);
  batch.pending = context_.collectives.start(group, batch.label("reduce"), [&] {
    if (batch.is_in_order) return paths.add_shards_in_order(std::move(reductions), batch.dtype, async);
    return paths.reduce_shards(std::move(reductions), batch.dtype, scale, async);
  });
}

/// Runs on the compute stream, so that autograd's gradients never cross streams.
void Reducer::pack(Running& batch) {
  const UnitState& unit = batch.unit();
  const std::int64_t numel = batch.numel * unit.mesh.shard_size();
  if (unit.mesh.shard && unit.controls.custom_reduce_scatter()) {
    batch.input = allocate_from(*unit.controls.custom_reduce_scatter(), numel, batch.dtype, context_.device);
  } else if (unit.mesh.shard) {
    batch.input_buffer =
        context_.packed.take(bytes_of(numel, batch.dtype), StreamRole::Compute, unit.buffer_allocator());
    batch.input = carve(batch.input_buffer.bytes, 0, {numel}, batch.dtype);
  }
  allocate_output(batch);
  if (!unit.mesh.shard) batch.input = batch.output;

  const at::Tensor shares = batch.input.view({unit.mesh.shard_size(), batch.numel});
  for (ReductionBatch::Part& part : batch.parts) {
    const Layout& layout = layout_of(part);
    const Piece& piece = layout.pieces[part.piece];
    const at::Tensor rows = shares.narrow(1, part.offset, piece.block);
    const std::vector<at::Tensor> whole = std::move(part.whole);
    if (!layout.is_dense(part.piece) || !std::ranges::all_of(whole, &at::Tensor::defined)) rows.zero_();
    for (std::size_t index = 0; index < whole.size(); ++index) {
      if (!whole[index].defined()) continue;
      if (piece.copied()) {
        rows.copy_(whole[index]);
      } else {
        copy_into_rows(rows, layout.locations[piece.parameters[index]].offset, whole[index]);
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

void Reducer::scatter_packed(Running& batch) {
  const UnitState& unit = batch.unit();
  if (!unit.mesh.shard) return;
  const Group& group = unit.mesh.scatter_group();
  const auto stream = streams_.on(StreamRole::Reduce);
  if (const auto& custom = unit.controls.custom_reduce_scatter()) {
    const auto run = [&] { return custom->run(batch.output, batch.input, group); };
    batch.pending = context_.collectives.start(group, batch.label("reduce"), run);
  } else if (batch.is_in_order) {
    batch.pending = context_.collectives.all_to_all(group, batch.label("reduce"), as_bytes(batch.output),
                                                    as_bytes(batch.input), {}, {});
  } else {
    batch.pending = context_.collectives.reduce_scatter(group, batch.label("reduce"), batch.output, batch.input);
  }
}

void Reducer::settle(Running& batch) {
  context_.collectives.wait(batch.pending);
  if (batch.scale != 1) batch.output.mul_(std::exchange(batch.scale, 1));
}

void Reducer::sum_replicas(Running& batch) {
  if (!std::exchange(batch.scattering, false)) return;
  const UnitState& unit = batch.unit();
  const auto stream = streams_.on(StreamRole::Reduce);
  settle(batch);
  for (const ReductionBatch::Part& part : batch.parts) {
    at::Tensor& partial = part.gradients->partial[part.piece];
    if (!partial.defined() && !batch.deferred) continue;
    const at::Tensor block = elements(batch.output, part.offset, layout_of(part).pieces[part.piece].block);
    if (batch.deferred) {
      partial = partial.defined() ? partial.add_(block) : block.clone();
    } else {
      block.add_(std::exchange(partial, {}));
    }
  }
  if (batch.deferred) return;

  const Group& group = *unit.mesh.replicas;
  Collectives& collectives = context_.collectives;
  const std::string label = batch.label("sum the replicas of");
  if (const auto& custom = unit.controls.custom_all_reduce()) {
    batch.pending = collectives.start(group, label, [&] { return custom->run(batch.output, batch.output, group); });
  } else if (batch.is_in_order) {
    const at::Tensor own =
        std::exchange(batch.output, at::empty({group.size() * batch.output.numel()}, batch.output.options()));
    batch.pending = collectives.all_gather(group, label, {batch.output}, {own}, collectives.overlaps(group));
  } else {
    batch.pending =
        collectives.all_reduce(group, label, batch.output, c10d::ReduceOp::SUM, collectives.overlaps(group));
  }
}

void Reducer::deliver(const Running& batch) const {
  if (const auto& hook = batch.unit().controls.all_reduce_hook) hook(batch.output);
  if (batch.late_scale != 1) batch.output.mul_(batch.late_scale);
  for (const ReductionBatch::Part& part : batch.parts) {
    const auto& [local, accumulate] = part.target;
    for (std::int64_t start = 0; start < (batch.is_in_order ? batch.output.numel() : 1); start += batch.numel) {
      const std::int64_t offset = bytes_of(start + part.offset, batch.sum_dtype);
      deliver_block(carve(batch.output, offset, local.sizes(), batch.sum_dtype), local, accumulate || start > 0);
    }
  }
}

// Each call writes into gradients until it ends, so a failure of one does not spare the wait for the others.
void Reducer::finish() {
  std::exception_ptr error;
  while (!running_.empty()) {
    try {
      finish_oldest();
    } catch (...) {
      if (!error) error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

void Reducer::finish_oldest() {
  Running batch = std::move(running_.front());
  running_.pop_front();
  sum_replicas(batch);
  {
    const auto stream = streams_.on(StreamRole::Reduce);
    settle(batch);
    if (batch.output.defined() && !batch.deferred) deliver(batch);
  }
  context_.packed.give(batch.input_buffer, StreamRole::Reduce);
  context_.reduced.give(batch.output_buffer, StreamRole::Reduce);
  if (!batch.custom) return;
  streams_.follow(StreamRole::Compute, StreamRole::Reduce);  // order: custom buffers are idle when freed
}

}  // namespace shoal::fsdp
