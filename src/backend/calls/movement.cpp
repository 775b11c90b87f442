#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "backend/backend.hpp"
#include "backend/calls/arguments.hpp"
#include "backend/runtime/convert.hpp"
#include "backend/runtime/refusal.hpp"
#include "shoal/backend/error.hpp"

// The calls that move data without arithmetic.
namespace shoal::backend {
namespace {

using c10d::OpType;

constexpr Operation kBarrier{OpType::BARRIER, "shoal:barrier", "barrier"};
constexpr Operation kBroadcast{OpType::BROADCAST, "shoal:broadcast", "broadcast"};
constexpr Operation kAllGather{OpType::ALLGATHER, "shoal:all_gather", "all_gather", true};
constexpr Operation kAllGatherSingle{OpType::_ALLGATHER_BASE, "shoal:all_gather", "_all_gather_base", true};
constexpr Operation kAllGatherCoalesced{OpType::ALLGATHER_COALESCED, "shoal:all_gather", "allgather_coalesced", true};
constexpr Operation kAllGatherSingleCoalesced{OpType::ALLGATHER_COALESCED, "shoal:all_gather",
                                              "all_gather_into_tensor_coalesced", true};
constexpr Operation kGatherShared{OpType::ALLGATHER_COALESCED, "shoal:all_gather", "all_gather_v", true, false};
constexpr Operation kGather{OpType::GATHER, "shoal:gather", "gather"};
constexpr Operation kScatter{OpType::SCATTER, "shoal:scatter", "scatter"};
constexpr Operation kAllToAll{OpType::ALLTOALL, "shoal:all_to_all", "all_to_all"};
constexpr Operation kAllToAllSingle{OpType::ALLTOALL_BASE, "shoal:all_to_all", "all_to_all_single"};
constexpr Operation kSend{OpType::SEND, "shoal:send", "send"};
constexpr Operation kReceive{OpType::RECV, "shoal:recv", "recv"};
constexpr Operation kReceiveFromAny{OpType::RECVANYSOURCE, "shoal:recvAnySource", "recv"};

comm::DataType type_of(const at::Tensor& tensor) { return to_data_type(tensor.scalar_type()); }

std::vector<comm::Block> write_all(Buffers& buffers, at::TensorList tensors) {
  std::vector<comm::Block> blocks;
  blocks.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) blocks.push_back(buffers.write(tensor));
  return blocks;
}

std::vector<comm::ConstBlock> read_all(Buffers& buffers, at::TensorList tensors) {
  std::vector<comm::ConstBlock> blocks;
  blocks.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) blocks.push_back(buffers.read(tensor));
  return blocks;
}

void read_parts(comm::AllGatherList& call, Buffers& buffers, at::TensorList inputs, int rank) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    call.parts[i].input = buffers.read(inputs[i], call.parts[i].outputs[rank].data).data;
  }
}

/// Cuts the block of one side of all_to_all_single along the tensor's first dimension.
template <typename AnyBlock>
std::vector<AnyBlock> cut_rows(AnyBlock whole, const at::Tensor& tensor, at::IntArrayRef splits, int ranks) {
  const std::int64_t rows = tensor.dim() > 0 ? tensor.size(0) : 1;
  if (splits.empty()) {
    SHOAL_CHECK_ARGUMENT(rows % ranks == 0, "all_to_all cannot divide ", rows, " rows evenly among ", ranks,
                         " ranks. Pass split sizes.");
    return cut_evenly(whole, ranks, type_of(tensor));
  }
  const auto fits = [rows](std::int64_t split) { return split >= 0 && split <= rows; };
  SHOAL_CHECK_ARGUMENT(std::ssize(splits) == ranks && std::ranges::all_of(splits, fits) &&
                           std::reduce(splits.begin(), splits.end()) == rows,
                       "all_to_all needs a split size for each of ", ranks, " ranks, adding up to the tensor's ", rows,
                       " rows, but got ", splits, ".");
  return cut(whole, splits, rows > 0 ? whole.count / rows : 0, type_of(tensor));
}

/// A last line for the report, with the phrases by which programs and log searches know a failed monitored barrier.
std::string monitored_summary(const comm::Error& error, int own_name) {
  const std::vector<int>& missing = error.culprits();
  std::string line = c10::str("\n", missing.size() == 1 ? "Rank " : "Ranks ", c10::Join(", ", missing),
                              " failed to pass monitoredBarrier.");
  if (error.kind() == comm::ErrorKind::Timeout && std::ranges::count(missing, own_name) == 0) {
    line += c10::str(" Rank ", own_name, " timed out in monitoredBarrier.");
  }
  return line;
}

}  // namespace

Backend::WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  return submit(begin(kBarrier, options, {}, {}), comm::Barrier{});
}

// Every call here is monitored: its report always names all the ranks that are missing.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) {
  const auto timeout = options.timeout.count() == 0 ? std::chrono::milliseconds(1) : options.timeout;
  try {
    submit(begin(kBarrier, {}, {.async = false, .timeout = timeout}), comm::Barrier{});
  } catch (const std::exception&) {
    const auto error = communicator()->error();
    if (!error || (error->kind() != comm::ErrorKind::Timeout && error->kind() != comm::ErrorKind::PeerLost)) throw;
    const int own_name = communicator()->describe().members[rank_].name;
    throw_group_error({error->kind(), error->what() + monitored_summary(*error, own_name), error->culprits()});
  }
}

Backend::WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const at::Tensor& tensor = only("broadcast", tensors);
  const int root = check_rank("broadcast", options.rootRank, size_);
  check_root_tensor("broadcast", options.rootTensor);
  CallPtr work = begin(kBroadcast, options, tensors, tensors);
  comm::Block block;
  if (root == rank_) {
    const comm::ConstBlock source = work->buffers().read(tensor);
    block = {const_cast<void*>(source.data), source.count};
  } else {
    block = work->buffers().write(tensor);
  }
  return submit(std::move(work), comm::Broadcast{block.data, block.count, type_of(tensor), root});
}

Backend::WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::AllgatherOptions& options) {
  check_multiple("all_gather", output, input, size_);
  const comm::DataType type = type_of(input);
  // Gloo's result is each rank's part.
  const int parts = stands_in_for_gloo_ ? size_ : 1;
  CallPtr work =
      begin(kAllGatherSingle, input,
            {.async = options.asyncOp, .timeout = options.timeout, .results = {output}, .result_parts = parts});
  const comm::Block to = work->buffers().write(output);
  const comm::ConstBlock from = work->buffers().read(input, advance(to.data, to.count / size_ * rank_, type));
  return submit(std::move(work), comm::AllGather{from.data, to.data, from.count, type});
}

Backend::WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  const at::Tensor& input = only("all_gather", inputs);
  const Tensors& list = only("all_gather", outputs);
  check_list("all_gather", list, input, rank_, size_);
  CallPtr work = begin(kAllGather, options, inputs, list);
  comm::AllGatherList call;
  call.parts.push_back({.outputs = write_all(work->buffers(), list), .type = type_of(input)});
  read_parts(call, work->buffers(), inputs, rank_);
  return submit(std::move(work), std::move(call));
}

// `outputs` has a list for each rank, and that list a tensor for each input.
Backend::WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) {
  Tensors results;
  TensorLists columns(inputs.size());
  for (const Tensors& row : outputs) {
    check_pairs("all_gather", row.size(), inputs.size());
    results.insert(results.end(), row.begin(), row.end());
    for (std::size_t i = 0; i < row.size(); ++i) columns[i].push_back(row[i]);
  }
  CallPtr work = begin(kAllGatherCoalesced, options, inputs, std::move(results));
  comm::AllGatherList call;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    check_list("all_gather", columns[i], inputs[i], rank_, size_);
    call.parts.push_back({.outputs = write_all(work->buffers(), columns[i]), .type = type_of(inputs[i])});
  }
  read_parts(call, work->buffers(), inputs, rank_);
  return submit(std::move(work), std::move(call));
}

Backend::WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                          const c10d::AllgatherOptions& options) {
  check_pairs("all_gather", outputs.size(), inputs.size());
  CallPtr work = begin(kAllGatherSingleCoalesced, options, inputs, outputs);
  comm::AllGatherList call;
  call.parts.reserve(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    check_multiple("all_gather", outputs[i], inputs[i], size_);
    const comm::DataType type = type_of(inputs[i]);
    call.parts.push_back({.outputs = cut_evenly(work->buffers().write(outputs[i]), size_, type), .type = type});
  }
  read_parts(call, work->buffers(), inputs, rank_);
  return submit(std::move(work), std::move(call));
}

Backend::WorkPtr Backend::gather_shared(Tensors parts) {
  CallPtr work = begin(kGatherShared, {}, {.results = parts});
  comm::AllGatherShared call;
  for (const at::Tensor& part : parts) call.parts.push_back({work->buffers().update(part).data, part.nbytes()});
  return submit(std::move(work), std::move(call));
}

Backend::WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const at::Tensor& input = only("gather", inputs);
  const int root = check_rank("gather", options.rootRank, size_);
  const Tensors list = root == rank_ ? only("gather", outputs) : Tensors();
  if (root == rank_) check_list("gather", list, input, rank_, size_);
  CallPtr work = begin(kGather, options, inputs, list);
  comm::Gather call{.outputs = write_all(work->buffers(), list), .type = type_of(input), .root = root};
  call.input = work->buffers().read(input);
  return submit(std::move(work), std::move(call));
}

Backend::WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) {
  comm::Gather call{.type = type_of(input), .root = check_rank("gather", options.rootRank, size_)};
  CallPtr work = begin(kGather, options, input, {output});
  if (call.root == rank_) {
    check_multiple("gather", output, input, size_);
    call.outputs = cut_evenly(work->buffers().write(output), size_, call.type);
  }
  call.input = work->buffers().read(input);
  return submit(std::move(work), std::move(call));
}

Backend::WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) {
  const at::Tensor& output = only("scatter", outputs);
  const int root = check_rank("scatter", options.rootRank, size_);
  const Tensors list = root == rank_ ? only("scatter", inputs) : Tensors();
  if (root == rank_) check_list("scatter", list, output, rank_, size_);
  CallPtr work = begin(kScatter, options, list, outputs);
  comm::Scatter call{.output = work->buffers().write(output), .type = type_of(output), .root = root};
  call.inputs = read_all(work->buffers(), list);
  return submit(std::move(work), std::move(call));
}

Backend::WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  check_pairs("all_to_all", outputs.size(), inputs.size());
  SHOAL_CHECK_ARGUMENT(std::ssize(inputs) == size_, "all_to_all needs a tensor for each of ", size_, " ranks, but got ",
                       inputs.size(), ".");
  check_list("all_to_all", outputs, inputs[rank_], rank_, size_);
  check_list("all_to_all", inputs, outputs[rank_], rank_, size_);
  CallPtr work = begin(kAllToAll, options, inputs, outputs);
  comm::AllToAll call{.outputs = write_all(work->buffers(), outputs), .type = type_of(inputs[0])};
  call.inputs = read_all(work->buffers(), inputs);
  return submit(std::move(work), std::move(call));
}

Backend::WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& output_splits,
                                        std::vector<std::int64_t>& input_splits, const c10d::AllToAllOptions& options) {
  check_same_dtype("all_to_all", output, input);
  CallPtr work = begin(kAllToAllSingle, options, input, {output});
  comm::AllToAll call{.outputs = cut_rows(work->buffers().write(output), output, output_splits, size_),
                      .type = type_of(input)};
  call.inputs = cut_rows(work->buffers().read(input), input, input_splits, size_);
  return submit(std::move(work), std::move(call));
}

// A message gets no timeout of its own, which would count from its start. The group's counts while someone waits.
Backend::WorkPtr Backend::send(Tensors& tensors, int destination, int tag) {
  const at::Tensor& tensor = only("send", tensors);
  check_rank("send", destination, size_);
  CallPtr work =
      begin(kSend, tensors, {.results = tensors, .peer = name_of(destination), .fails_alone = stands_in_for_gloo_});
  const comm::ConstBlock block = work->buffers().read(tensor);
  return submit_message(std::move(work), destination,
                        [=, type = type_of(tensor)](auto& communicator, const auto& options, auto done) {
                          return communicator.send(block, type, destination, tag, {options.label}, std::move(done));
                        });
}

Backend::WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  return receive(kReceive, tensors, check_rank("recv", source, size_), tag);
}

Backend::WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return receive(kReceiveFromAny, tensors, comm::kAnySource, tag);
}

Backend::WorkPtr Backend::receive(const Operation& operation, Tensors& tensors, int source, int tag) {
  const at::Tensor& tensor = only("recv", tensors);
  const auto peer = source == comm::kAnySource ? std::nullopt : std::optional(name_of(source));
  CallPtr work = begin(operation, tensors, {.results = tensors, .peer = peer, .fails_alone = stands_in_for_gloo_});
  // What a shorter message does not fill keeps its values.
  const comm::Block block = stands_in_for_gloo_ ? work->buffers().update(tensor) : work->buffers().write(tensor);
  if (const auto& copies = work->buffers().device_copies()) copies->let_later_calls_pass();
  return submit_message(std::move(work), source,
                        [=, type = type_of(tensor)](auto& communicator, const auto& options, auto done) {
                          return communicator.receive(block, type, source, tag, {options.label}, std::move(done));
                        });
}

}  // namespace shoal::backend
