#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <chrono>
#include <string>
#include <unordered_map>
#include <vector>

#include "fsdp/runtime/unit_groups.hpp"
#include "shoal/backend/fast_paths.hpp"
#include "shoal/backend/group.hpp"
#include "shoal/fsdp/statistics.hpp"

namespace shoal::fsdp {

using Work = c10::intrusive_ptr<c10d::Work>;

/// A collective that has started. It holds its tensors, since a backend need not.
struct PendingCall {
  Work work;
  std::string label;
  std::vector<at::Tensor> tensors;
};

/// Null unless the group runs on Shoal's backend.
FastPaths* fast_paths(const Group& group);

/// Issues the engine's collectives, on the current stream: labelled, timed, and shown in the profiler.
///
/// Ranks whose labels differ get an error. Shoal's backend compares labels itself. On other CPU backends the ranks
/// exchange them first. On other device backends that would stall the host, so UsageExchange checks once a step.
class Collectives {
 public:
  explicit Collectives(c10::Device device) : device_(device) {}

  /// Whether a call on `group` gains from running beside this thread.
  bool overlaps(const Group& group);

  /// `call` issues one collective on `group`, and may return null.
  PendingCall start(const Group& group, std::string label, c10::function_ref<Work()> call);
  /// Leaves `pending` empty, and ignores an empty one.
  void wait(PendingCall& pending);
  void wait(PendingCall&& pending) { wait(pending); }

  /// Tensors are contiguous. Gathers and broadcasts move any dtype.
  PendingCall all_gather(const Group& group, std::string label, std::vector<at::Tensor> outputs,
                         std::vector<at::Tensor> inputs, bool async = false);
  PendingCall reduce_scatter(const Group& group, std::string label, const at::Tensor& output, const at::Tensor& input);
  PendingCall all_reduce(const Group& group, std::string label, const at::Tensor& tensor,
                         c10d::ReduceOp::RedOpType op = c10d::ReduceOp::SUM, bool async = false);
  /// The sizes count elements, for each rank.
  PendingCall all_to_all(const Group& group, std::string label, at::Tensor output, at::Tensor input,
                         std::vector<std::int64_t> output_sizes, std::vector<std::int64_t> input_sizes);
  void all_reduce(const UnitGroups& mesh, const std::string& label, const at::Tensor& tensor,
                  c10d::ReduceOp::RedOpType op);
  /// The ranks of a mesh count shards first.
  void broadcast(const UnitGroups& mesh, const std::string& label, const at::Tensor& tensor, int source = 0);
  void barrier(const Group& group, std::string label);

  void begin_pass();
  void end_pass();
  /// A collective. Covers the time since the previous call.
  TimeSummary summarize(const UnitGroups& mesh);

 private:
  using Clock = std::chrono::steady_clock;

  void compare_labels(const Group& group, const std::string& label) const;
  void note_blocked(Clock::time_point since);

  c10::Device device_;
  std::unordered_map<const c10d::Backend*, bool> overlaps_;
  bool in_pass_ = false;
  Clock::time_point pass_start_;
  std::int64_t passes_ = 0;
  double pass_seconds_ = 0;
  double blocked_seconds_ = 0;
  /// The length of each of the first calls, from which the share of waiting in all of them is estimated.
  std::vector<float> samples_;
};

}  // namespace shoal::fsdp
