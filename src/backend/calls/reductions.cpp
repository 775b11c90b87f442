#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "backend/backend.hpp"
#include "backend/calls/arguments.hpp"
#include "backend/runtime/convert.hpp"
#include "backend/runtime/refusal.hpp"

namespace shoal::backend {
namespace {

using c10d::OpType;

constexpr Operation kAllReduce{OpType::ALLREDUCE, "shoal:all_reduce", "all_reduce"};
constexpr Operation kAllReduceCoalesced{OpType::ALLREDUCE_COALESCED, "shoal:all_reduce", "allreduce_coalesced"};
constexpr Operation kReduce{OpType::REDUCE, "shoal:reduce", "reduce"};
constexpr Operation kReduceScatter{OpType::REDUCE_SCATTER, "shoal:reduce_scatter", "reduce_scatter", true};
constexpr Operation kReduceScatterSingle{OpType::_REDUCE_SCATTER_BASE, "shoal:reduce_scatter", "_reduce_scatter_base",
                                         true};
constexpr Operation kReduceScatterCoalesced{OpType::COALESCED, "shoal:reduce_scatter",
                                            "reduce_scatter_tensor_coalesced", true};
constexpr Operation kReduceShards{OpType::COALESCED, "shoal:reduce_scatter", "reduce_scatter_v", true, false};

/// A reduction has one dtype, so a coalesced call becomes one for each. These are the tensors' indices for each.
std::map<at::ScalarType, std::vector<std::size_t>> by_dtype(at::TensorList tensors, const c10d::ReduceOp& op) {
  std::map<at::ScalarType, std::vector<std::size_t>> indices;
  for (std::size_t index = 0; index < tensors.size(); ++index) indices[tensors[index].scalar_type()].push_back(index);
  for (const auto& entry : indices) to_reduction(op, entry.first);  // Refuses the call before any of it is sent.
  return indices;
}

std::vector<at::Tensor> pick(at::TensorList tensors, const std::vector<std::size_t>& indices) {
  std::vector<at::Tensor> picked;
  picked.reserve(indices.size());
  for (const std::size_t index : indices) picked.push_back(tensors[index]);
  return picked;
}

}  // namespace

Backend::WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (only("all_reduce", tensors).is_sparse()) return allreduce_sparse(tensors, options);
  return allreduce_packed(kAllReduce, tensors, options);
}

Backend::WorkPtr Backend::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  std::vector<WorkPtr> parts;
  for (const auto& entry : by_dtype(tensors, options.reduceOp)) {
    parts.push_back(allreduce_packed(kAllReduceCoalesced, pick(tensors, entry.second), options));
  }
  return as_one(std::move(parts), tensors);
}

Backend::WorkPtr Backend::allreduce_packed(const Operation& operation, at::TensorList tensors,
                                           const c10d::AllreduceOptions& options) {
  const at::ScalarType dtype = tensors[0].scalar_type();
  const comm::Reduction reduction = to_reduction(options.reduceOp, dtype);
  CallPtr work = begin(operation, options, tensors, tensors.vec());
  const comm::Block block = work->buffers().update_packed(tensors);
  return submit(std::move(work), comm::AllReduce{block.data, block.data, block.count, to_data_type(dtype), reduction});
}

Backend::WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const at::Tensor& tensor = only("reduce", tensors);
  check_root_tensor("reduce", options.rootTensor);
  comm::Reduce call{.type = to_data_type(tensor.scalar_type()),
                    .reduction = to_reduction(options.reduceOp, tensor.scalar_type()),
                    .root = check_rank("reduce", options.rootRank, size_)};
  CallPtr work = begin(kReduce, options, tensors, tensors);
  call.count = tensor.numel();
  if (call.root == rank_) call.output = work->buffers().update(tensor).data;
  call.input = call.root == rank_ ? call.output : work->buffers().read(tensor).data;
  return submit(std::move(work), call);
}

Backend::WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                               const c10d::ReduceScatterOptions& options) {
  check_multiple("reduce_scatter", input, output, size_);
  const comm::DataType type = to_data_type(input.scalar_type());
  const comm::Reduction reduction = to_reduction(options.reduceOp, input.scalar_type());
  CallPtr work = begin(kReduceScatterSingle, options, input, {output});
  const comm::Block to = work->buffers().write(output);
  const comm::ConstBlock from = work->buffers().read(input, advance(to.data, -rank_ * output.numel(), type));
  return submit(std::move(work), comm::ReduceScatter{from.data, to.data, to.count, type, reduction});
}

Backend::WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                         const c10d::ReduceScatterOptions& options) {
  const at::Tensor& output = only("reduce_scatter", outputs);
  const Tensors& list = only("reduce_scatter", inputs);
  check_list("reduce_scatter", list, output, rank_, size_);
  comm::ReduceScatterList call{.type = to_data_type(output.scalar_type()),
                               .reduction = to_reduction(options.reduceOp, output.scalar_type())};
  CallPtr work = begin(kReduceScatter, options, list, outputs);
  auto& part = call.parts.emplace_back();
  part.output = work->buffers().write(output).data;
  for (int rank = 0; rank < size_; ++rank) {
    part.inputs.push_back(work->buffers().read(list[rank], rank == rank_ ? part.output : nullptr));
  }
  return submit(std::move(work), std::move(call));
}

Backend::WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                          const c10d::ReduceScatterOptions& options) {
  check_pairs("reduce_scatter", outputs.size(), inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) check_multiple("reduce_scatter", inputs[i], outputs[i], size_);
  std::vector<WorkPtr> parts;
  for (const auto& [dtype, indices] : by_dtype(inputs, options.reduceOp)) {
    comm::ReduceScatterList call{.type = to_data_type(dtype), .reduction = to_reduction(options.reduceOp, dtype)};
    const Tensors picked = pick(inputs, indices);
    CallPtr work = begin(kReduceScatterCoalesced, options, picked, pick(outputs, indices));
    for (const std::size_t index : indices)
      call.parts.push_back({.output = work->buffers().write(outputs[index]).data});
    for (std::size_t i = 0; i < indices.size(); ++i) {
      const void* in_place = advance(call.parts[i].output, -rank_ * outputs[indices[i]].numel(), call.type);
      call.parts[i].inputs = cut_evenly(work->buffers().read(inputs[indices[i]], in_place), size_, call.type);
    }
    parts.push_back(submit(std::move(work), std::move(call)));
  }
  return as_one(std::move(parts), outputs);
}

Backend::WorkPtr Backend::reduce_shards(std::vector<ShardReduction> shards, at::ScalarType dtype, double scale,
                                        bool async) {
  return scatter_shards(std::move(shards), dtype, {.type = to_data_type(dtype), .scale = scale}, async);
}

Backend::WorkPtr Backend::add_shards_in_order(std::vector<ShardReduction> shards, at::ScalarType dtype, bool async) {
  return scatter_shards(std::move(shards), dtype, {.type = to_data_type(dtype), .one_by_one = true}, async);
}

Backend::WorkPtr Backend::scatter_shards(std::vector<ShardReduction> shards, at::ScalarType dtype,
                                         comm::ReduceScatterList call, bool async) {
  Tensors outputs;
  outputs.reserve(shards.size());
  for (const ShardReduction& shard : shards) {
    const auto& counts = shard.counts;
    SHOAL_CHECK_ARGUMENT(
        std::ssize(counts) == size_ && std::ranges::min(counts) >= 0 && counts[rank_] == shard.output.numel(),
        "reduce_shards needs a count for each rank, and this rank's must be that of the output.");
    SHOAL_CHECK_ARGUMENT(!shard.input.defined() || (shard.input.scalar_type() == dtype &&
                                                    shard.input.numel() == std::reduce(counts.begin(), counts.end())),
                         "An input of reduce_shards must have the call's dtype, and as many elements as its counts.");
    check_same_dtype("reduce_shards", shard.output, shards[0].output);
    outputs.push_back(shard.output);
  }
  if (!outputs.empty()) call.output_type = to_data_type(outputs[0].scalar_type());

  CallPtr work = begin(kReduceShards, {}, {.async = async, .results = std::move(outputs)});
  Buffers& buffers = work->buffers();
  call.parts.reserve(shards.size());
  for (const ShardReduction& shard : shards) {
    const comm::Block output = shard.accumulate ? buffers.update(shard.output) : buffers.write(shard.output);
    call.parts.push_back({.output = output.data, .accumulate = shard.accumulate});
  }
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const ShardReduction& shard = shards[i];
    const std::int64_t before = std::reduce(shard.counts.begin(), shard.counts.begin() + rank_);
    const void* in_place = call.output_type == call.type ? advance(call.parts[i].output, -before, call.type) : nullptr;
    const comm::ConstBlock input = shard.input.defined() ? buffers.read(shard.input, in_place) : comm::ConstBlock{};
    call.parts[i].inputs = cut(input, shard.counts, 1, call.type);
  }
  return submit(std::move(work), std::move(call));
}

}  // namespace shoal::backend
