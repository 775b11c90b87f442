#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>

#include "shoal/comm/communicator.hpp"

/// The groups of this process, for a recovery that has to end them all.
namespace shoal::backend {

/// While it lives, abort_all_groups() interrupts the group that is being made with `options`. That would otherwise wait
/// until its timeout for a rank that died before it came.
class Forming {
 public:
  explicit Forming(comm::Options& options);
  ~Forming();
  Forming(const Forming&) = delete;
  Forming& operator=(const Forming&) = delete;

 private:
  std::shared_ptr<std::atomic<std::uint64_t>> aborts_ignored_;
};

void register_group(const std::shared_ptr<comm::Communicator>& group, std::chrono::milliseconds timeout);

}  // namespace shoal::backend
