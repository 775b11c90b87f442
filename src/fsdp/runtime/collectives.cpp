#include "fsdp/runtime/collectives.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <torch/version.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <algorithm>
#include <cstring>
#include <iomanip>
#include <map>
#include <numeric>
#include <ostream>
#include <sstream>
#include <utility>

#include "fsdp/runtime/tensors.hpp"
#include "shoal/backend/error.hpp"
#include "shoal/backend/label.hpp"

namespace shoal {

std::ostream& operator<<(std::ostream& stream, const TimeSummary& summary) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(3) << summary.passes << " passes: " << summary.compute << " s computing, "
       << summary.communication << " s communicating, " << summary.waiting << " s waiting for the slowest rank";
  return stream << text.str();
}

// Newer versions of torch deprecate the only names that these calls have in older ones.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace fsdp {
namespace {

constexpr std::size_t kLabelBytes = 256;
constexpr std::size_t kMaxSamples = std::size_t{1} << 14;

template <typename Options>
Options call_options(bool async) {
  Options options;
  options.asyncOp = async;
  return options;
}

/// Calls `call` with the group's backend, or with the ProcessGroup around it. torch's flight recorder sees only the
/// calls that pass through that, unless the backend records its own, as Shoal's does.
template <typename Call>
Work issue(const Group& group, [[maybe_unused]] c10::Device device, const Call& call) {
  c10d::Backend& backend = *group.backend();
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 15  // Before that, all backends record their own.
  if (fast_paths(group) == nullptr && c10d::is_process_group_registered(backend.getGroupUid())) {
    const auto owner = c10d::resolve_process_group(backend.getGroupUid());
    if (owner->hasBackendForDeviceType(device.type()) && owner->getBackend(device.type()).get() == &backend) {
      return call(*owner);
    }
  }
#endif
  return call(backend);
}

/// Not every backend reduces complex numbers, and their sums are those of their parts.
at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor).view(-1) : tensor;
}

std::string describe_disagreement(const std::map<std::string, std::vector<int>>& ranks_by_label) {
  std::ostringstream text;
  text << "Ranks disagree on what the sharded model does next:";
  for (const auto& [label, ranks] : ranks_by_label) {
    for (const int rank : ranks) text << (rank == ranks.front() ? " rank " : ", rank ") << rank;
    text << " would " << label << ";";
  }
  text << " all ranks must build the same model and run the same units in the same order.";
  return text.str();
}

}  // namespace

FastPaths* fast_paths(const Group& group) { return dynamic_cast<FastPaths*>(group.backend().get()); }

bool Collectives::overlaps(const Group& group) {
  if (const auto known = overlaps_.find(group.backend().get()); known != overlaps_.end()) return known->second;
  // Inside a host a collective is copying and adding, which a second thread would do on the cores that compute needs.
  const FastPaths* paths = fast_paths(group);
  return overlaps_[group.backend().get()] = !device_.is_cpu() || paths == nullptr || !paths->on_one_host();
}

void Collectives::compare_labels(const Group& group, const std::string& label) const {
  if (!device_.is_cpu() || group.size() == 1 || fast_paths(group) != nullptr) return;
  at::Tensor mine = at::zeros({kLabelBytes}, c10::kByte);
  // The end of a label is what tells units apart.
  const std::size_t length = std::min(label.size(), kLabelBytes - 1);
  std::memcpy(mine.data_ptr(), label.data() + label.size() - length, length);
  at::Tensor all = at::empty({mine.numel() * group.size()}, c10::kByte);
  if (const Work work = issue(group, device_, [&](auto& to) { return to._allgather_base(all, mine); })) work->wait();

  std::map<std::string, std::vector<int>> ranks_by_label;
  const char* next = static_cast<const char*>(all.const_data_ptr());
  for (int rank = 0; rank < group.size(); ++rank, next += kLabelBytes) {
    ranks_by_label[std::string(next, strnlen(next, kLabelBytes))].push_back(rank);
  }
  if (ranks_by_label.size() > 1) throw_group_error({comm::ErrorKind::Mismatch, describe_disagreement(ranks_by_label)});
}

PendingCall Collectives::start(const Group& group, std::string label, c10::function_ref<Work()> call) {
  RECORD_USER_SCOPE("shoal:" + label);
  const Clock::time_point since = Clock::now();
  compare_labels(group, label);
  const Label scope(label);
  Work work = call();
  note_blocked(since);
  return {std::move(work), std::move(label)};
}

void Collectives::wait(PendingCall& pending) {
  const PendingCall taken = std::exchange(pending, {});
  if (!taken.work) return;
  RECORD_USER_SCOPE("shoal:wait to " + taken.label);
  const Clock::time_point since = Clock::now();
  taken.work->wait();
  note_blocked(since);
}

PendingCall Collectives::all_gather(const Group& group, std::string label, std::vector<at::Tensor> outputs,
                                    std::vector<at::Tensor> inputs, bool async) {
  for (at::Tensor& tensor : outputs) tensor = as_bytes(tensor);
  for (at::Tensor& tensor : inputs) tensor = as_bytes(tensor);
  const auto options = call_options<c10d::AllgatherOptions>(async);
  PendingCall pending = start(group, std::move(label), [&] {
    return issue(group, device_, [&](auto& to) {
      if (inputs.size() == 1) return to._allgather_base(outputs[0], inputs[0], options);
      return to.allgather_into_tensor_coalesced(outputs, inputs, options);
    });
  });
  pending.tensors = std::move(outputs);
  pending.tensors.insert(pending.tensors.end(), inputs.begin(), inputs.end());
  return pending;
}

PendingCall Collectives::reduce_scatter(const Group& group, std::string label, const at::Tensor& output,
                                        const at::Tensor& input) {
  std::vector<at::Tensor> tensors{as_real(output), as_real(input)};
  const auto options = call_options<c10d::ReduceScatterOptions>(overlaps(group));
  PendingCall pending = start(group, std::move(label), [&] {
    return issue(group, device_, [&](auto& to) { return to._reduce_scatter_base(tensors[0], tensors[1], options); });
  });
  pending.tensors = std::move(tensors);
  return pending;
}

PendingCall Collectives::all_reduce(const Group& group, std::string label, const at::Tensor& tensor,
                                    c10d::ReduceOp::RedOpType op, bool async) {
  std::vector<at::Tensor> tensors{as_real(tensor)};
  auto options = call_options<c10d::AllreduceOptions>(async);
  options.reduceOp = op;
  PendingCall pending = start(group, std::move(label), [&] {
    return issue(group, device_, [&](auto& to) { return to.allreduce(tensors, options); });
  });
  pending.tensors = std::move(tensors);
  return pending;
}

PendingCall Collectives::all_to_all(const Group& group, std::string label, at::Tensor output, at::Tensor input,
                                    std::vector<std::int64_t> output_sizes, std::vector<std::int64_t> input_sizes) {
  PendingCall pending = start(group, std::move(label), [&] {
    return issue(group, device_, [&](auto& to) { return to.alltoall_base(output, input, output_sizes, input_sizes); });
  });
  pending.tensors = {std::move(output), std::move(input)};
  return pending;
}

void Collectives::all_reduce(const UnitGroups& mesh, const std::string& label, const at::Tensor& tensor,
                             c10d::ReduceOp::RedOpType op) {
  if (mesh.shard) wait(all_reduce(*mesh.shard, label, tensor, op));
  if (mesh.replicas) wait(all_reduce(*mesh.replicas, label, tensor, op));
}

void Collectives::broadcast(const UnitGroups& mesh, const std::string& label, const at::Tensor& tensor, int source) {
  if (tensor.numel() == 0) return;
  std::vector<at::Tensor> tensors{as_bytes(tensor)};
  auto options = call_options<c10d::BroadcastOptions>(false);
  const auto over = [&](const Group& group, int root) {
    options.rootRank = root;
    wait(start(group, label,
               [&] { return issue(group, device_, [&](auto& to) { return to.broadcast(tensors, options); }); }));
  };
  const int shard = source % mesh.shard_size();
  if (mesh.replica_count() > 1 && mesh.shard_rank() == shard) over(*mesh.replicas, source / mesh.shard_size());
  if (mesh.shard_size() > 1) over(*mesh.shard, shard);
}

void Collectives::barrier(const Group& group, std::string label) {
  const auto options = call_options<c10d::BarrierOptions>(false);
  wait(start(group, std::move(label), [&] { return group.backend()->barrier(options); }));
}

void Collectives::begin_pass() {
  in_pass_ = true;
  pass_start_ = Clock::now();
}

void Collectives::end_pass() {
  in_pass_ = false;
  ++passes_;
  pass_seconds_ += std::chrono::duration<double>(Clock::now() - pass_start_).count();
}

void Collectives::note_blocked(Clock::time_point since) {
  if (!in_pass_) return;
  const double seconds = std::chrono::duration<double>(Clock::now() - since).count();
  blocked_seconds_ += seconds;
  if (samples_.size() < kMaxSamples) samples_.push_back(static_cast<float>(seconds));
}

TimeSummary Collectives::summarize(const UnitGroups& mesh) {
  TORCH_CHECK(!in_pass_, "A time summary cannot be taken inside a forward or backward pass.");
  // The last rank to reach a call waits for nobody, so the shortest time for each call is its communication.
  at::Tensor shortest = at::zeros({kMaxSamples}, c10::kFloat);
  std::ranges::copy(samples_, shortest.data_ptr<float>());
  shortest = shortest.to(device_);
  all_reduce(mesh, "summarize the time", shortest, c10d::ReduceOp::MIN);
  const double sampled = std::accumulate(samples_.begin(), samples_.end(), 0.0);
  const double share = sampled > 0 ? std::min(shortest.cpu().sum(c10::kDouble).item<double>() / sampled, 1.0) : 1.0;

  const TimeSummary summary{passes_, pass_seconds_ - blocked_seconds_, blocked_seconds_ * share,
                            blocked_seconds_ * (1 - share)};
  *this = Collectives(device_);
  return summary;
}

}  // namespace fsdp

#pragma GCC diagnostic pop

}  // namespace shoal
