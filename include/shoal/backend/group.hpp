#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "shoal/backend/launch.hpp"
#include "shoal/comm/communicator.hpp"
#include "shoal/comm/options.hpp"

namespace shoal {

class Group;

namespace detail {

/// How Shoal splits and describes a group that it made on another backend.
struct GroupOrigin {
  virtual ~GroupOrigin() = default;
  virtual Group split(const std::vector<int>& members, const std::optional<comm::GroupOptions>& options) = 0;
  virtual comm::Description describe() const = 0;
};

}  // namespace detail

/// One rank's handle on a group of processes. Copies refer to the same group, which ends with the last of them.
///
/// The collectives here block, and all ranks must call them in the same order. backend() has the rest, and the
/// asynchronous forms. A failure of the group throws c10::DistBackendError.
class Group {
 public:
  /// Wraps any c10d backend, such as ProcessGroupNCCL.
  explicit Group(c10::intrusive_ptr<c10d::Backend> backend, std::shared_ptr<detail::GroupOrigin> origin = nullptr);

  int rank() const { return backend_->getRank(); }
  int size() const { return backend_->getSize(); }
  const c10::intrusive_ptr<c10d::Backend>& backend() const { return backend_; }

  void barrier() const;
  /// In place. Returns `tensor`.
  at::Tensor all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op = c10d::ReduceOp::SUM) const;
  /// In place. Returns `tensor`.
  at::Tensor broadcast(const at::Tensor& tensor, int root = 0) const;
  /// Returns all ranks' tensors, stacked along a new first dimension.
  at::Tensor all_gather(const at::Tensor& tensor) const;

  /// The group of `members`, ranks of this group that are numbered in the order given. Only members call. It reuses
  /// this group's connections if this group is connected, and by default is lazy and has this group's timeout.
  /// On a NCCL group that Shoal made, all ranks call, each with its own subgroup. A wrapped backend cannot be split.
  Group split(const std::vector<int>& members, const std::optional<comm::GroupOptions>& options = {}) const;
  /// The group without `excluded`, also after a failure. All the others call.
  Group shrink(const std::vector<int>& excluded) const;
  /// The ranks that are known to have died, left or been cut off. On Shoal's backend only.
  std::vector<int> lost() const;
  /// Hosts, transports and how the group was made. Not for a wrapped backend.
  comm::Description describe() const;

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::shared_ptr<detail::GroupOrigin> origin_;
};

struct InitOptions {
  /// Timeout, eagerness, transport and the like.
  comm::Options comm;
  /// By default, read_launch().
  std::optional<Launch> launch;
  /// SHOAL_AVOID_RECORD_STREAMS: hold device tensors until their call is waited for, instead of recording them on
  /// the call's stream with the caching allocator.
  std::optional<bool> avoid_record_streams;
};

/// Joins the job that a launcher started, or makes a world of one if there is none. All ranks must call it.
Group init(const InitOptions& options = {});

/// Makes a group whose ranks meet in a store of the caller's. `options.launch` must be empty.
Group init(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, const InitOptions& options = {});

/// A fresh part of the job's TCPStore, for making another backend. All ranks must call it, in the same order. Rank 0
/// serves the store until its process ends, unless the launcher does.
c10::intrusive_ptr<c10d::Store> open_store(const Launch& launch, std::chrono::milliseconds timeout);

}  // namespace shoal
