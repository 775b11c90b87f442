#include "shoal/fsdp/collectives.hpp"

#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/tensors.hpp"

namespace shoal {
namespace {

using TensorMap = std::function<at::Tensor(const at::Tensor&)>;

/// A linear map between the ranks' tensors. Its backward is its transpose, which is differentiable in its turn.
struct Collective : torch::autograd::Function<Collective> {
  struct Transpose : torch::CustomClassHolder {
    explicit Transpose(TensorMap function) : map(std::move(function)) {}
    TensorMap map;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input, const TensorMap& map,
                            const TensorMap& transpose) {
    context->saved_data["transpose"] = c10::IValue::make_capsule(c10::make_intrusive<Transpose>(transpose));
    const at::Tensor output = map(input);
    // Autograd lets nobody write to a view that a custom function has made, even of a temporary.
    return output.is_same(input) ? output : output.contiguous().detach();
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& gradients) {
    const auto saved = c10::static_intrusive_pointer_cast<Transpose>(context->saved_data["transpose"].toCapsule());
    return {saved->map(gradients.front()), {}, {}};
  }
};

at::Tensor plain_and_dense(const at::Tensor& tensor) { return tensor.resolve_conj().resolve_neg().contiguous(); }

at::Tensor with_padding(const at::Tensor& tensor, std::int64_t dim, std::int64_t length) {
  if (tensor.size(dim) == length) return tensor;
  std::vector<std::int64_t> shape = tensor.sizes().vec();
  shape[dim] = length;
  at::Tensor padded = tensor.new_zeros(shape);
  padded.narrow(dim, 0, tensor.size(dim)).copy_(tensor);
  return padded;
}

/// One change of placement. Collectives move equal blocks, so shards travel padded to the size of rank 0's.
struct Redistribution {
  Range rows(const Placement& cut, int rank) const {
    return owned_rows(shape[cut.dim()], group.size(), rank, cut.block());
  }

  at::Tensor pad_shard(const at::Tensor& local) const { return with_padding(local, from.dim(), rows(from, 0).count); }

  at::Tensor trim_shard(const at::Tensor& padded) const {
    return padded.narrow(to.dim(), 0, rows(to, group.rank()).count);
  }

  /// The shards that `to` makes, along a new first dimension.
  at::Tensor stack_shards(const at::Tensor& whole) const {
    const std::int64_t each = rows(to, 0).count;
    const at::Tensor padded = with_padding(whole, to.dim(), each * group.size());
    return plain_and_dense(padded.unflatten(to.dim(), {group.size(), each}).movedim(to.dim(), 0));
  }

  at::Tensor join_shards(const at::Tensor& stacked) const {
    const std::int64_t dim = from.dim();
    return stacked.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, shape[dim]);
  }

  at::Tensor operator()(const at::Tensor& local) const {
    if (from == to) return local;
    if (from.is_replicate())
      return local.narrow(to.dim(), rows(to, group.rank()).first, rows(to, group.rank()).count).clone();

    const std::string label =
        c10::str("redistribute a tensor of shape ", c10::IntArrayRef(shape), " from ", from, " to ", to);
    fsdp::Collectives collectives(local.device());
    if (from.is_partial() && to.is_replicate()) {
      at::Tensor sum = local.clone(c10::MemoryFormat::Contiguous);
      collectives.wait(collectives.all_reduce(group, label, sum));
      return sum;
    }
    if (from.is_partial()) {
      const at::Tensor terms = stack_shards(local);
      const at::Tensor sum = terms.new_empty(terms.sizes().slice(1));
      collectives.wait(collectives.reduce_scatter(group, label, sum.view({-1}), terms.view({-1})));
      return trim_shard(sum);
    }
    if (to.is_replicate()) {
      const at::Tensor own = plain_and_dense(pad_shard(local));
      std::vector<std::int64_t> stacked = own.sizes().vec();
      stacked.insert(stacked.begin(), group.size());
      const at::Tensor all = own.new_empty(stacked);
      collectives.wait(collectives.all_gather(group, label, {all}, {own}));
      return join_shards(all);
    }
    const at::Tensor sent = stack_shards(pad_shard(local));
    const at::Tensor received = sent.new_empty(sent.sizes());
    collectives.wait(collectives.all_to_all(group, label, fsdp::as_bytes(received), fsdp::as_bytes(sent), {}, {}));
    return trim_shard(join_shards(received));
  }

  Group group;
  Placement from;
  Placement to;
  /// The whole tensor's.
  std::vector<std::int64_t> shape;
};

void check_redistribution(const Redistribution& change, const at::Tensor& local, const RedistributeOptions& options) {
  const auto refuse = [&](const auto&... reason) {
    throw std::invalid_argument(c10::str("Cannot redistribute from ", change.from, " to ", change.to, ": ", reason...));
  };
  const Placement& from = change.from;
  const Placement& to = change.to;
  if (to.is_partial()) refuse("the result must be replicated or sharded.");
  if (from.split_factor() > 1 || to.split_factor() > 1) refuse("unflatten the stripes into a dimension of their own.");
  if (from.is_shard() && to.is_shard() && from.dim() == to.dim() && from != to) refuse("replicate it in between.");
  if (options.partial_gradient && !to.is_replicate()) refuse("only a replicated result has a partial gradient.");
  if (options.length && (!from.is_shard() || *options.length < 0)) refuse("`length` is the size of a cut dimension.");
  if (from.is_shard() && local.size(from.dim()) != change.rows(from, change.group.rank()).count) {
    refuse("rank ", change.group.rank(), " has the shape ", local.sizes(), ", which is not its part of ",
           c10::IntArrayRef(change.shape), ". If the ranks have unequal parts, pass the whole `length`.");
  }
}

void check_counts(const std::vector<std::int64_t>& counts, const Group& group) {
  if (std::ssize(counts) == group.size() && std::ranges::min(counts) >= 0) return;
  throw std::invalid_argument(c10::str("all_to_all takes a count for each of ", group.size(),
                                       " ranks, and no negative ", "one, but was given ", c10::IntArrayRef(counts),
                                       "."));
}

}  // namespace

at::Tensor redistribute(const at::Tensor& local, const Group& group, const Placement& from, const Placement& to,
                        const RedistributeOptions& options) {
  Redistribution change{group, from.normalized(local.dim()), to.normalized(local.dim()), local.sizes().vec()};
  std::optional<std::int64_t> length;
  if (from.is_shard()) {
    std::int64_t& size = change.shape[change.from.dim()];
    size = options.length.value_or(size * group.size());
  }
  if (to.is_shard()) length = change.shape[change.to.dim()];
  check_redistribution(change, local, options);
  if (group.size() == 1 || (change.from == change.to && !options.partial_gradient)) return local;

  // Each term of a sum has the sum's gradient.
  const Placement source = options.partial_gradient ? Placement::partial() : change.to;
  const Placement target = from.is_partial() ? Placement::replicate() : change.from;
  const RedistributeOptions back{.partial_gradient = from.is_partial(), .length = length};
  const TensorMap transpose = [=](const at::Tensor& gradient) {
    return redistribute(gradient, group, source, target, back);
  };
  return Collective::apply(local, TensorMap(std::move(change)), transpose);
}

at::Tensor all_to_all(const at::Tensor& rows, const Group& group, std::vector<std::int64_t> send_counts,
                      std::vector<std::int64_t> receive_counts) {
  if (rows.dim() == 0) throw std::invalid_argument("all_to_all sends rows, and a scalar has none.");
  if (send_counts.empty() && receive_counts.empty()) {
    send_counts = receive_counts = std::vector<std::int64_t>(group.size(), rows.size(0) / group.size());
  }
  check_counts(send_counts, group);
  check_counts(receive_counts, group);
  if (std::reduce(send_counts.begin(), send_counts.end()) != rows.size(0)) {
    throw std::invalid_argument(c10::str("all_to_all has ", rows.size(0), " rows to send, but the counts are ",
                                         c10::IntArrayRef(send_counts), "."));
  }
  const TensorMap exchange = [&](const at::Tensor& input) {
    std::vector<std::int64_t> shape = input.sizes().vec();
    shape[0] = std::reduce(receive_counts.begin(), receive_counts.end());
    at::Tensor output = input.new_empty(shape);
    const std::int64_t row_bytes = c10::multiply_integers(input.sizes().slice(1)) * input.element_size();
    const auto in_bytes = [&](std::vector<std::int64_t> counts) {
      for (std::int64_t& count : counts) count *= row_bytes;
      return counts;
    };
    fsdp::Collectives collectives(input.device());
    collectives.wait(collectives.all_to_all(group, c10::str("exchange rows of shape ", input.sizes().slice(1)),
                                            fsdp::as_bytes(output), fsdp::as_bytes(plain_and_dense(input)),
                                            in_bytes(receive_counts), in_bytes(send_counts)));
    return output;
  };
  const TensorMap transpose = [group, arrived = receive_counts, left = send_counts](const at::Tensor& gradient) {
    return all_to_all(gradient, group, arrived, left);
  };
  return Collective::apply(rows, exchange, transpose);
}

}  // namespace shoal
