#include "shoal/nccl/init.hpp"

#include <c10/cuda/CUDAFunctions.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <iterator>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "nccl/torch_nccl.hpp"

namespace shoal {
namespace {

/// What a NCCL group and its subgroups are made from.
struct NcclPlan {
  c10::intrusive_ptr<c10d::Store> job_store;
  c10::Device device;
  std::chrono::milliseconds timeout;
  /// Unique in the job.
  std::string name;
  /// Each member's rank in the job.
  std::vector<std::uint64_t> members;

  c10::intrusive_ptr<c10d::Store> store() const { return c10::make_intrusive<c10d::PrefixStore>(name, job_store); }

  c10::intrusive_ptr<nccl::TorchBackend::Options> options() const {
    auto result = nccl::TorchBackend::Options::create(/*is_high_priority_stream=*/true);
    result->timeout = timeout;
    result->group_name = name;
    result->global_ranks_in_group = members;
    nccl::connect_only_when_asked(*result);
    return result;
  }
};

enum class NcclStart : std::uint8_t { Lazy, Eager, Split };

class NcclOrigin final : public detail::GroupOrigin {
 public:
  static Group from_store(NcclPlan plan, int rank, NcclStart start) {
    const auto backend = c10::make_intrusive<nccl::TorchBackend>(plan.store(), rank,
                                                                 static_cast<int>(plan.members.size()), plan.options());
    backend->setBoundDeviceId(plan.device);
    if (start == NcclStart::Eager) backend->eagerConnectSingleDevice(plan.device);
    return Group(backend, std::make_shared<NcclOrigin>(backend, std::move(plan), start));
  }

  NcclOrigin(c10::intrusive_ptr<c10d::Backend> backend, NcclPlan plan, NcclStart start)
      : backend_(std::move(backend)), plan_(std::move(plan)), start_(start) {}

  // Left to itself the backend would abort, and so cut off calls that other ranks are still in.
  ~NcclOrigin() override {
    const bool last_user = backend_.use_count() <= 2;  // This object and its Group.
    if (!last_user || backend_->getError() != c10d::ErrorType::SUCCESS) return;
    try {
      backend_->shutdown();
    } catch (const std::exception& error) {
      TORCH_WARN("NCCL did not shut down cleanly on rank ", backend_->getRank(), ": ", error.what());
    }
  }

  Group split(const std::vector<int>& members, const std::optional<comm::GroupOptions>& options) override {
    NcclPlan child = plan_;
    if (options) child.timeout = options->timeout;
    child.name = c10::str(plan_.name, "/", splits_++, ".", members.front());
    child.members.clear();
    for (const int member : members) child.members.push_back(plan_.members.at(member));
    if (!connected()) {
      const auto rank = std::distance(members.begin(), std::ranges::find(members, backend_->getRank()));
      const bool eager = options && options->eager;
      return from_store(std::move(child), static_cast<int>(rank), eager ? NcclStart::Eager : NcclStart::Lazy);
    }
    const auto backend = backend_->split(child.store(), members, child.options());
    backend->setBoundDeviceId(child.device);
    return Group(backend, std::make_shared<NcclOrigin>(backend, std::move(child), NcclStart::Split));
  }

  comm::Description describe() const override {
    comm::Description description{.connected = connected(), .made_by_split = start_ == NcclStart::Split};
    description.transports = {"nccl"};
    for (const std::uint64_t member : plan_.members) description.members.push_back({.name = static_cast<int>(member)});
    return description;
  }

 private:
  // Not isInitialized(), which a send or a receive makes true on only two of the ranks.
  bool connected() const { return start_ != NcclStart::Lazy || backend_->getSequenceNumberForGroup() > 0; }

  c10::intrusive_ptr<c10d::Backend> backend_;
  NcclPlan plan_;
  NcclStart start_;
  int splits_ = 0;
};

c10::Device choose_gpu(c10::Device asked, const Launch& launch) {
  TORCH_CHECK_VALUE(asked.is_cuda(), "NCCL needs a CUDA device, not ", asked,
                    ". For any other, call shoal::init() without a device.");
  const int count = c10::cuda::device_count();
  TORCH_CHECK_WITH(DistBackendError, count > 0, "rank ", launch.rank, " sees no CUDA device.");
  // A launcher that binds GPUs to tasks shows each rank only its own.
  const int index = asked.has_index() ? asked.index() : count == 1 ? 0 : launch.local_rank;
  TORCH_CHECK_VALUE(index < count, "rank ", launch.rank, " needs cuda:", index, " but sees only ", count,
                    " GPUs. NCCL needs a GPU for each rank; to share one, call shoal::init() without a device.");
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

}  // namespace

Group init(c10::Device device, const NcclOptions& options) {
  const Launch launch = options.launch ? *options.launch : read_launch();
  const c10::Device gpu = choose_gpu(device, launch);
  c10::cuda::set_device(gpu.index());

  static std::atomic<int> worlds = 0;
  NcclPlan plan{open_store(launch, options.timeout), gpu, options.timeout, c10::str("shoal.", worlds++),
                std::vector<std::uint64_t>(launch.size)};
  std::iota(plan.members.begin(), plan.members.end(), 0);
  return NcclOrigin::from_store(std::move(plan), launch.rank, device.has_index() ? NcclStart::Eager : NcclStart::Lazy);
}

}  // namespace shoal
