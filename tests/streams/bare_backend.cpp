#include "streams/bare_backend.hpp"

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "streams/device.hpp"

namespace shoal::sim {
namespace {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<at::Tensor>;

class BareWork final : public c10d::Work {
 public:
  BareWork() { done_.record(current_stream()); }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    done_.block(current_stream());
    return true;
  }

 private:
  c10::Event done_{device().type()};
};

class BareBackend final : public c10d::Backend {
 public:
  explicit BareBackend(Group carrier) : Backend(carrier.rank(), carrier.size()), carrier_(std::move(carrier)) {}

  const std::string getBackendName() const override { return "bare"; }

  bool supportsTensorAlloc(c10::DeviceIndex /*device*/) override { return true; }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override { return at::empty({size}, options); }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return run("broadcast", tensors, tensors, options.asyncOp,
               [&](const at::Tensor& input) { return carrier_.broadcast(input, static_cast<int>(options.rootRank)); });
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return run("all-reduce", tensors, tensors, options.asyncOp,
               [&](const at::Tensor& input) { return carrier_.all_reduce(input, options.reduceOp); });
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return run("all-gather", outputs, inputs, options.asyncOp,
               [&](const at::Tensor& input) { return carrier_.all_gather(input); });
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return run("reduce-scatter", {output}, {input}, options.asyncOp, [&](const at::Tensor& whole) {
      return carrier_.all_reduce(whole, options.reduceOp).view({getSize(), output.numel()})[getRank()];
    });
  }

 private:
  /// `compute` turns a flat CPU copy of each input into its output.
  WorkPtr run(const std::string& name, const Tensors& outputs, const Tensors& inputs, bool async,
              const std::function<at::Tensor(const at::Tensor&)>& compute) const {
    const c10::Stream stream = async ? stream_ : current_stream();
    wait_stream(stream, current_stream());
    const c10::StreamGuard guard(stream);
    // A call that fails returns nothing to wait for, so it may leave nothing running.
    auto end_on_failure = c10::make_scope_exit([&] { stream.synchronize(); });
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      TORCH_CHECK(inputs[i].is_contiguous() && outputs[i].is_contiguous(), name, " needs contiguous tensors.");
      TORCH_CHECK(inputs[i].dtype() == outputs[i].dtype(), name, " needs one dtype.");
      const Kernel kernel(name);
      const at::Tensor result = compute(kernel.read(inputs[i]).flatten().clone());
      kernel.write(outputs[i]).copy_(result.view(outputs[i].sizes()));
    }
    end_on_failure.release();
    if (!async) return nullptr;
    return c10::make_intrusive<BareWork>();
  }

  Group carrier_;
  c10::Stream stream_ = new_stream();
};

class BareOrigin final : public detail::GroupOrigin {
 public:
  explicit BareOrigin(Group carrier) : carrier_(std::move(carrier)) {}
  Group split(const std::vector<int>& members, const std::optional<comm::GroupOptions>& options) override {
    return bare_group(carrier_.split(members, options));
  }
  comm::Description describe() const override { return carrier_.describe(); }

 private:
  Group carrier_;
};

}  // namespace

Group bare_group(const Group& carrier) {
  return Group(c10::make_intrusive<BareBackend>(carrier), std::make_shared<BareOrigin>(carrier));
}

}  // namespace shoal::sim
