#pragma once

// Newer versions of LibTorch ship only the second of its two NCCL backends.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
namespace shoal::nccl {
using TorchBackend = c10d::ProcessGroupNCCL;
inline void connect_only_when_asked(TorchBackend::Options& /*options*/) {}
}  // namespace shoal::nccl
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
namespace shoal::nccl {
using TorchBackend = c10d::nccl2::ProcessGroupNCCL;
/// This backend would otherwise connect as soon as it is told its device.
inline void connect_only_when_asked(TorchBackend::Options& options) { options.lazy_init = true; }
}  // namespace shoal::nccl
#endif
