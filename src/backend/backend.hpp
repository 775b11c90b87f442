#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "backend/device/staging.hpp"
#include "backend/runtime/flight_log.hpp"
#include "backend/runtime/torch_versions.hpp"
#include "backend/work/tracker.hpp"
#include "backend/work/work.hpp"
#include "shoal/backend/fast_paths.hpp"
#include "shoal/comm/communicator.hpp"

namespace shoal::backend {

/// c10d's `timeout` takes the place of `comm.group.timeout`.
struct Options : c10d::Backend::Options {
  explicit Options(comm::Options settings = {})
      : c10d::Backend::Options("shoal", settings.group.timeout), comm(std::move(settings)) {}
  c10::intrusive_ptr<c10d::Backend::Options> clone() const SHOAL_OVERRIDE_IF_NEW {
    return c10::make_intrusive<Options>(*this);
  }

  /// A group that stands in for Gloo is the only kind that is permissive.
  bool stands_in_for_gloo() const { return comm.group.permissive; }

  comm::Options comm;
  std::optional<bool> avoid_record_streams;
  /// The group has no members until it is reconfigured.
  bool await_reconfigure = false;
};

/// torch.distributed's view of a communicator.
///
/// Each collective checks its arguments, declares its tensors to a Work, and hands a description to submit().
class Backend final : public c10d::Backend, public FastPaths {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using StorePtr = c10::intrusive_ptr<c10d::Store>;
  using OptionsPtr = c10::intrusive_ptr<c10d::Backend::Options>;

  /// Meets the other ranks in `store`.
  Backend(const StorePtr& store, int rank, int size, const backend::Options& options);
  /// Takes over a communicator. The store serves its subgroups.
  Backend(std::shared_ptr<comm::Communicator> communicator, StorePtr store, int rank, int size,
          backend::Options options);
  ~Backend() override;
  /// Runs in the destructor's place while a weak reference remains, such as a background save's.
  void release_resources() override;

  // backend.cpp: the life of a group and of its calls.
  const std::string getBackendName() const override { return "shoal"; }
  OptionsPtr getBackendOptions() override;
  backend::Options options() const;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return sequence_; }
  void eagerConnectSingleDevice(at::Device device) override;
  void startCoalescing() override;
  WorkPtr endCoalescing() override;
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;
  void waitForPendingWorks() override;
  /// Calls are always timed.
  void enableCollectivesTiming() override {}
  void registerOnCompletionHook(Tracker::CompletionHook&& hook) override;
  bool supportsAbortHooks() const SHOAL_OVERRIDE_IF_NEW { return true; }
  void registerAbortHook(std::int64_t id, std::function<void()> hook) SHOAL_OVERRIDE_IF_NEW;
  void unregisterAbortHook(std::int64_t id) SHOAL_OVERRIDE_IF_NEW;
  /// Lets calls in flight end while the interpreter can still run their callbacks. A process that is `failing`
  /// aborts them instead.
  void prepare_for_exit(bool failing);
  /// Throws if the group has been shut down.
  std::shared_ptr<comm::Communicator> communicator() const;

  // reductions.cpp
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_shards(std::vector<ShardReduction> shards, at::ScalarType dtype, double scale, bool async) override;
  WorkPtr add_shards_in_order(std::vector<ShardReduction> shards, at::ScalarType dtype, bool async) override;

  // sparse.cpp
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;

  // movement.cpp
  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather_shared(Tensors parts) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& options) SHOAL_OVERRIDE_IF_NEW;
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& output_splits,
                        std::vector<std::int64_t>& input_splits, const c10d::AllToAllOptions& options) override;
  WorkPtr send(Tensors& tensors, int destination, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  // memory.cpp
  bool supportsTensorAlloc(c10::DeviceIndex index) override { return index < 0; }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override;
  bool on_one_host() const override;
  std::int64_t memory_share() const override;
  at::Tensor allocate_shared(std::int64_t bytes) override;

  // subgroups.cpp
  /// Only members call. It splits this group if that is connected, and otherwise meets in `store`, which by default
  /// is a part of this group's. Settings that `options` leaves empty are this group's.
  c10::intrusive_ptr<Backend> subgroup(const std::vector<int>& members, const backend::Options& options,
                                       StorePtr store = nullptr);
  /// Names this rank's next subgroup of `members`, alike on all of them.
  std::string name_subgroup(const std::vector<int>& members);
  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const StorePtr& store, const std::vector<int>& ranks,
                                          const OptionsPtr& options) override;
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<std::int64_t>& excluded, int flags,
                                           const OptionsPtr& options) override;
  c10::intrusive_ptr<c10d::Backend> merge(const StorePtr& store, const OptionsPtr& options, const int& rank,
                                          const int& size) override;
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return true; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override;
  WorkPtr reconfigure(const c10d::ReconfigureOptions& options) override;
#endif

 private:
  WorkPtr scatter_shards(std::vector<ShardReduction> shards, at::ScalarType dtype, comm::ReduceScatterList call,
                         bool async);
  using CallPtr = c10::intrusive_ptr<Work>;
  /// Hands a call to comm, which ends it through the completion.
  using Start = std::function<comm::Request(comm::Communicator&, const comm::CallOptions&, comm::Completion)>;

  /// A timeout that is not positive stands for the group's.
  CallPtr begin(const Operation& operation, at::TensorList inputs, Work::Settings settings);
  template <typename CallOptions>
  CallPtr begin(const Operation& operation, const CallOptions& options, at::TensorList inputs, Tensors results) {
    return begin(operation, inputs, {options.asyncOp, options.timeout, std::move(results)});
  }
  WorkPtr submit(CallPtr work, comm::Collective&& collective);
  /// `peer` is a rank of this group, or comm::kAnySource.
  WorkPtr submit_message(CallPtr work, int peer, const Start& start);
  FlightLog& flight_log();
  void launch(const CallPtr& work, std::shared_ptr<comm::Communicator> communicator, std::string label, Start start);
  /// Fills the call's stand-ins, after the collective before it has written its outputs.
  void copy_in_turn(const CallPtr& work, bool becomes_last);
  WorkPtr hand_out(CallPtr work);
  void disconnect();
  /// Installs another communicator, or none, and ends the old one.
  void replace_communicator(std::shared_ptr<comm::Communicator> next);

  /// The rank in the job of a member.
  int name_of(int member) const;
  WorkPtr receive(const Operation& operation, Tensors& tensors, int source, int tag);
  WorkPtr allreduce_packed(const Operation& operation, at::TensorList tensors, const c10d::AllreduceOptions& options);
  c10::intrusive_ptr<Backend> split_communicator(const std::vector<int>& members, backend::Options options,
                                                 StorePtr store, const std::string& name);

  const bool stands_in_for_gloo_;
  StorePtr store_;
  std::shared_ptr<Tracker> tracker_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<std::uint64_t> sequence_ = 0;
  std::atomic<std::uint64_t> messages_ = 0;
  std::atomic<bool> anyone_coalesces_ = false;

  mutable std::mutex mutex_;
  backend::Options options_;
  std::shared_ptr<comm::Communicator> communicator_;
  std::optional<comm::Error> final_error_;
  /// Held from when a call becomes `last_async_` until it is queued, or another thread's call could wait for its
  /// inputs behind it and yet run ahead of it.
  std::mutex issuing_;
  /// Held from when `order_` admits a call of a callback until it is queued. It is taken before `issuing_`.
  std::mutex ordering_;
  CallOrder order_;
  c10::weak_intrusive_ptr<Work> last_async_{CallPtr()};
  std::map<std::thread::id, std::vector<WorkPtr>> coalesced_;
  std::map<std::vector<int>, int> subgroups_made_;
  mutable std::string handle_;

  FlightLog flight_log_;
  Staging staging_;
};

}  // namespace shoal::backend
