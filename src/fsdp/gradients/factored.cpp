#include "fsdp/gradients/factored.hpp"

#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numeric>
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
        batch(empty_batch(unit, place.segment, /*is_wide=*/false)),
        target(gradients.target(piece, shared.counters)),
        context(shared) {
    if (is_used) gradients.note_use(piece);
  }

  Range rows_of(int rank) const { return owned_rows(place.shape[0], group.size(), rank); }
  /// At most `count` of them, after the first `done`.
  Range rows_of(int rank, std::int64_t done, std::int64_t count) const {
    const Range owned = rows_of(rank);
    return {owned.first + done, std::clamp<std::int64_t>(owned.count - done, 0, count)};
  }

  void run(const char* action, ShardReduction reduction) const {
    context.collectives.wait(context.collectives.start(group, unit.label(action), [&] {
      return unit.fast_reduction()->reduce_shards({std::move(reduction)}, batch.dtype, batch.scale, /*async=*/false);
    }));
  }

  const UnitState& unit;
  const Group& group = unit.mesh.scatter_group();
  const Piece& place;
  std::int64_t width = place.shape[1];
  std::int64_t most_rows = rows_of(0).count;
  ReductionBatch batch;
  Gradients::Target target;
  Context& context;
};

/// How many of each rank's rows go into a chunk, if one row of each takes `row_bytes`.
std::int64_t rows_in_chunk(const MatrixReduction& matrix, std::int64_t row_bytes) {
  const FactoringLimits& limits = factoring_limits();
  const std::int64_t chunks =
      std::min((matrix.most_rows * row_bytes - 1) / limits.chunk_bytes + 1, matrix.most_rows / limits.least_rows);
  return (matrix.most_rows - 1) / std::max<std::int64_t>(chunks, 1) + 1;
}

/// Each rank multiplies its own factors, and the owners of the rows add up the products.
void reduce_products(const MatrixReduction& matrix, const Product& product) {
  const bool is_used = product.left.defined();
  const Group& group = matrix.group;
  const c10::ScalarType dtype = matrix.batch.dtype;
  const std::int64_t row_bytes = bytes_of(group.size() * matrix.width, dtype);
  const std::int64_t step = rows_in_chunk(matrix, row_bytes);

  Buffer buffer = matrix.context.packed.take(step * row_bytes, StreamRole::Compute, &group);
  const at::Tensor right = is_used ? product.right.contiguous() : at::Tensor();
  for (std::int64_t done = 0; done < matrix.most_rows; done += step) {
    ShardReduction reduction{.accumulate = matrix.target.accumulate};
    std::int64_t filled = 0;
    for (int rank = 0; rank < group.size(); ++rank) {
      const auto [first, rows] = matrix.rows_of(rank, done, step);
      reduction.counts.push_back(rows * matrix.width);
      if (is_used && rows > 0) {
        at::Tensor part = carve(buffer.bytes, bytes_of(filled, dtype), {rows, matrix.width}, dtype);
        const at::Tensor left = product.left.narrow(1, first, rows).t();
        left.scalar_type() == dtype ? at::mm_out(part, left, right) : part.copy_(left.mm(right));
      }
      filled += reduction.counts.back();
    }
    if (is_used) reduction.input = carve(buffer.bytes, 0, {filled}, dtype);
    const std::int64_t count = reduction.counts[group.rank()];
    reduction.output = elements(matrix.target.local, count > 0 ? done * matrix.width : 0, count);
    matrix.run("reduce a chunk of", std::move(reduction));
  }
  matrix.context.packed.give(buffer, StreamRole::Compute);
}

/// All ranks' factors, one below the other. For a linear layer, a row is a token.
struct Stack {
  std::int64_t height = 0;
  /// This rank's rows.
  Range own;
};

/// A collective. Once it returns, no rank still reads the last stack.
Stack measure_stack(const MatrixReduction& matrix, const Product& product) {
  const int me = matrix.group.rank();
  const at::Tensor all = at::empty({matrix.group.size()}, at::TensorOptions(c10::kLong));
  const std::span<std::int64_t> heights(all.mutable_data_ptr<std::int64_t>(), all.numel());
  heights[me] = product.left.defined() ? product.left.size(0) : 0;
  Collectives& collectives = matrix.context.collectives;
  collectives.wait(
      collectives.all_gather(matrix.group, matrix.unit.label("measure the factors of"), {all}, {elements(all, me, 1)}));
  return {std::reduce(heights.begin(), heights.end()),
          {std::reduce(heights.begin(), heights.begin() + me), heights[me]}};
}

/// The right factor is read for every chunk and stays whole, so it counts twice. That keeps it smaller than the matrix.
bool is_worth_stacking(const UnitState& unit, const Piece& place, std::int64_t height) {
  const std::int64_t read = height * (owned_rows(place.shape[0], unit.mesh.shard_size(), 0).count + 2 * place.shape[1]);
  return static_cast<double>(read) < factoring_limits().stacked_share * static_cast<double>(place.numel);
}

/// A product in a narrow type would round the sum over ranks, which a reduction keeps wide.
bool may_stack(const UnitState& unit, const Piece& place) {
  const c10::ScalarType dtype = unit.store.compute_dtype(place.segment);
  return !c10::isReducedFloatingType(dtype) && unit.options.mixed_precision.reduce_dtype.value_or(dtype) == dtype;
}

void multiply_into(at::Tensor output, const at::Tensor& left, const at::Tensor& right, double scale, bool accumulate) {
  if (output.scalar_type() == left.scalar_type()) {
    output.addmm_(left.t(), right, /*beta=*/accumulate ? 1 : 0, scale);
    return;
  }
  const at::Tensor sum = left.t().mm(right).mul_(scale);
  accumulate ? output.add_(sum) : output.copy_(sum);
}

/// The sum of all ranks' products is the product of their stacked factors. So each rank computes its own rows of the
/// sum, with as much arithmetic as its own whole product would take, and nothing is left to reduce.
void multiply_stacked(const MatrixReduction& matrix, const Product& product, const Stack& stack) {
  const Group& group = matrix.group;
  const c10::ScalarType dtype = matrix.batch.dtype;
  Collectives& collectives = matrix.context.collectives;
  // The memory holds the right factor, and up to two chunks of the left one's columns, with a block for each rank.
  // Chunks take turns, so one is overwritten only after the barrier that follows its last reading.
  const std::int64_t step = rows_in_chunk(matrix, bytes_of(stack.height * group.size(), dtype));
  const std::int64_t right_bytes = bytes_of(stack.height * matrix.width, dtype);
  const std::int64_t block_bytes = bytes_of(stack.height * step, dtype);
  const std::int64_t blocks = std::int64_t{group.size()} * (step < matrix.most_rows ? 2 : 1);
  const at::Tensor memory = matrix.context.stacked.take(group, right_bytes + blocks * block_bytes,
                                                        matrix.unit.label("make room for the factors of"), collectives);
  const auto put = [&](std::int64_t offset, const at::Tensor& factor) {
    carve(memory, offset + bytes_of(stack.own.first * factor.size(1), dtype), factor.sizes(), dtype).copy_(factor);
  };

  if (stack.own.count > 0) put(0, product.right);
  const at::Tensor right = carve(memory, 0, {stack.height, matrix.width}, dtype);
  for (std::int64_t done = 0; done < matrix.most_rows; done += step) {
    const auto block_of = [&](int rank) { return right_bytes + (done / step % 2 * group.size() + rank) * block_bytes; };
    for (int rank = 0; rank < group.size() && stack.own.count > 0; ++rank) {
      const auto [first, rows] = matrix.rows_of(rank, done, step);
      if (rows > 0) put(block_of(rank), product.left.narrow(1, first, rows));
    }
    collectives.barrier(group, matrix.unit.label("stack the factors of"));
    const std::int64_t rows = matrix.rows_of(group.rank(), done, step).count;
    if (rows == 0) continue;
    const at::Tensor& local = matrix.target.local;
    multiply_into(
        carve(local, bytes_of(done * matrix.width, local.scalar_type()), {rows, matrix.width}, local.scalar_type()),
        carve(memory, block_of(group.rank()), {stack.height, rows}, dtype), right, matrix.batch.scale,
        matrix.target.accumulate);
  }
}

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
  if (unit.controls.sums_in_order) return false;
  const Layout& layout = unit.store.layout();
  const Piece& place = layout.pieces[piece];
  const c10::ScalarType dtype = unit.store.compute_dtype(place.segment);
  if (place.shape.size() != 2 || bytes_of(place.numel, dtype) < factoring_limits().least_bytes) return false;
  return unit.store.has_values() && !layout.is_interleaved(piece) && place.dim == 0 && c10::isFloatingType(dtype) &&
         !unit.hosts.apart && !unit.mesh.replicas && unit.fast_reduction() != nullptr && is_reduced_plainly(unit);
}

bool is_worth_factoring(const UnitState& unit, std::size_t piece, std::int64_t height) {
  const Piece& place = unit.store.layout().pieces[piece];
  return bytes_of(place.numel, unit.store.compute_dtype(place.segment)) >= factoring_limits().least_chunked_bytes ||
         (may_stack(unit, place) && is_worth_stacking(unit, place, height));
}

void reduce_factored(Gradients& gradients, std::size_t piece, const Product& product, Context& context) {
  const MatrixReduction matrix(gradients, piece, product.left.defined(), context);
  if (may_stack(matrix.unit, matrix.place)) {
    const Stack stack = measure_stack(matrix, product);
    if (is_worth_stacking(matrix.unit, matrix.place, stack.height)) return multiply_stacked(matrix, product, stack);
  }
  reduce_products(matrix, product);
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
    const Range owned = matrix.rows_of(rank);
    reduction.counts.push_back((position(owned.first + owned.count) - position(owned.first)) * matrix.width);
  }
  const std::int64_t first = matrix.rows_of(matrix.group.rank()).first;
  const std::int64_t count = reduction.counts[matrix.group.rank()] / matrix.width;
  const at::Tensor sums = reduction.output = at::empty({count, matrix.width}, local.options());
  matrix.run("reduce the rows used in", std::move(reduction));
  if (count > 0) local.index_add_(0, used.narrow(0, position(first), count).sub(first), sums);
}

}  // namespace shoal::fsdp
