#include "fsdp/gradients/factored.hpp"

#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <span>
#include <utility>

#include "fsdp/gradients/reduction_batch.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/unit_state.hpp"

namespace shoal::fsdp {
namespace {

/// One piece's reduction, in any number of calls.
struct MatrixReduction {
  MatrixReduction(Gradients& gradients, std::size_t piece, bool is_used, Context& shared)
      : unit(gradients.unit()),
        place(unit.store.layout().pieces[piece]),
        batch(empty_batch(gradients, place.segment, /*set_aside=*/false)),
        target(gradients.target(piece, shared.counters)),
        context(shared) {
    if (is_used) gradients.note_use(piece);
  }

  ElementRange rows_of(int rank) const { return owned_rows(place.shape[0], group.size(), rank); }

  void run(const char* action, ShardReduction reduction) const {
    context.collectives.wait(context.collectives.start(group, unit.label(action), [&] {
      return unit.fast_reduction()->reduce_shards({std::move(reduction)}, batch.dtype, batch.scale, /*async=*/false);
    }));
  }

  const UnitState& unit;
  const Group& group = unit.mesh.scatter_group();
  const Piece& place;
  std::int64_t width = place.shape[1];
  ReductionBatch batch;
  Gradients::Target target;
  Context& context;
};

/// A collective. In rising order.
at::Tensor rows_in_use(const MatrixReduction& matrix, const at::Tensor& indices) {
  const at::Tensor flags = at::zeros({matrix.place.shape[0]}, at::TensorOptions(c10::kByte));
  if (indices.defined()) flags.index_fill_(0, indices.flatten(), 1);
  Collectives& collectives = matrix.context.collectives;
  collectives.wait(
      collectives.all_reduce(matrix.group, matrix.unit.label("find the rows used in"), flags, c10d::ReduceOp::MAX));
  return flags.nonzero().flatten().contiguous();
}

}  // namespace

FactoringLimits& factoring_limits() {
  static FactoringLimits limits;
  return limits;
}

bool may_factor(const UnitState& unit, std::size_t piece) {
  const Layout& layout = unit.store.layout();
  const Piece& place = layout.pieces[piece];
  const c10::ScalarType dtype = unit.store.compute_dtype(place.segment);
  if (place.shape.size() != 2 || bytes_of(place.numel, dtype) < factoring_limits().least_bytes) return false;
  return unit.store.has_values() && !layout.is_interleaved(piece) && place.dim == 0 && c10::isFloatingType(dtype) &&
         !unit.hosts.apart && !unit.mesh.replicas && unit.fast_reduction() != nullptr && is_reduced_plainly(unit);
}

void reduce_factored(Gradients& gradients, std::size_t piece, const Product& product, Context& context) {
  const bool is_used = product.left.defined();
  const MatrixReduction matrix(gradients, piece, is_used, context);
  const Group& group = matrix.group;
  const c10::ScalarType dtype = matrix.batch.dtype;
  const FactoringLimits& limits = factoring_limits();
  const std::int64_t most_rows = matrix.rows_of(0).count;
  const std::int64_t row_bytes = bytes_of(group.size() * matrix.width, dtype);
  const std::int64_t chunks = std::max<std::int64_t>(
      std::min((most_rows * row_bytes - 1) / limits.chunk_bytes + 1, most_rows / limits.least_rows), 1);
  const std::int64_t step = (most_rows - 1) / chunks + 1;

  Buffer buffer = context.packed.take(step * row_bytes, StreamRole::Compute, &group);
  const at::Tensor right = is_used ? product.right.contiguous() : at::Tensor();
  for (std::int64_t done = 0; done < most_rows; done += step) {
    ShardReduction reduction{.accumulate = matrix.target.accumulate};
    std::int64_t filled = 0;
    for (int rank = 0; rank < group.size(); ++rank) {
      const ElementRange owned = matrix.rows_of(rank);
      const std::int64_t rows = std::clamp<std::int64_t>(owned.count - done, 0, step);
      reduction.counts.push_back(rows * matrix.width);
      if (is_used && rows > 0) {
        at::Tensor part = carve(buffer.bytes, bytes_of(filled, dtype), {rows, matrix.width}, dtype);
        const at::Tensor left = product.left.narrow(1, owned.first + done, rows).t();
        left.scalar_type() == dtype ? at::mm_out(part, left, right) : part.copy_(left.mm(right));
      }
      filled += reduction.counts.back();
    }
    if (is_used) reduction.input = carve(buffer.bytes, 0, {filled}, dtype);
    const std::int64_t count = reduction.counts[group.rank()];
    reduction.output = elements(matrix.target.local, count > 0 ? done * matrix.width : 0, count);
    matrix.run("reduce a chunk of", std::move(reduction));
  }
  context.packed.give(buffer, StreamRole::Compute);
}

void reduce_factored(Gradients& gradients, std::size_t piece, const Lookup& lookup, Context& context) {
  const bool is_used = lookup.indices.defined();
  const MatrixReduction matrix(gradients, piece, is_used, context);
  const at::Tensor indices = is_used ? lookup.indices.to(c10::kLong).contiguous() : at::Tensor();
  const at::Tensor used = rows_in_use(matrix, indices);
  const std::span<const std::int64_t> rows(used.const_data_ptr<std::int64_t>(), used.numel());
  const auto position = [&](std::int64_t row) { return std::ranges::lower_bound(rows, row) - rows.begin(); };
  const at::Tensor& local = matrix.target.local;
  if (!matrix.target.accumulate) local.zero_();
  if (rows.empty()) return;

  ShardReduction reduction;
  if (is_used) {
    const bool has_padding = std::ranges::binary_search(rows, lookup.padding_index);
    reduction.input =
        at::embedding_dense_backward(lookup.output_gradient, at::searchsorted(used, indices), used.numel(),
                                     has_padding ? position(lookup.padding_index) : -1, lookup.scales_by_frequency)
            .to(matrix.batch.dtype);
  }
  for (int rank = 0; rank < matrix.group.size(); ++rank) {
    const ElementRange owned = matrix.rows_of(rank);
    reduction.counts.push_back((position(owned.first + owned.count) - position(owned.first)) * matrix.width);
  }
  const std::int64_t first = matrix.rows_of(matrix.group.rank()).first;
  const std::int64_t count = reduction.counts[matrix.group.rank()] / matrix.width;
  const at::Tensor sums = reduction.output = at::empty({count, matrix.width}, local.options());
  matrix.run("reduce the rows used in", std::move(reduction));
  if (count > 0) local.index_add_(0, used.narrow(0, position(first), count).sub(first), sums);
}

}  // namespace shoal::fsdp
