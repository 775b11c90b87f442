#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <optional>

#include "shoal/backend/group.hpp"
#include "shoal/backend/launch.hpp"

namespace shoal {

struct NcclOptions {
  /// How long start-up, and each call, may wait for other ranks.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  /// By default, read_launch().
  std::optional<Launch> launch;
};

/// Joins the job over LibTorch's NCCL backend, with one GPU for each rank, and makes that GPU this thread's current
/// one. All ranks must call it. Needs the library shoal::nccl.
///
/// A device with an index ("cuda:1") is bound, and the group connects here. Without one ("cuda") the rank takes the
/// GPU of its local rank, and the group connects in its first collective.
///
/// All ranks of the group call its split(), each with the subgroup that it belongs to. A subgroup is split from the
/// group's communicator exactly when the group is connected; otherwise it meets through the store, on first use.
Group init(c10::Device device, const NcclOptions& options = {});

}  // namespace shoal
