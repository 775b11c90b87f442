#include "fsdp/trial.hpp"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

namespace shoal::test {
namespace {

/// Hides Shoal's fast paths, and offers only the calls that the engine may expect of any backend.
class PlainBackend final : public c10d::Backend {
 public:
  explicit PlainBackend(const Group& group) : Backend(group.rank(), group.size()), inner_(group.backend()) {}

  using Work = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;
  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return inner_->broadcast(tensors, options);
  }
  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return inner_->allreduce(tensors, options);
  }
  Work _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    return inner_->_allgather_base(output, input, options);
  }
  Work allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                       const c10d::AllgatherOptions& options) override {
    return inner_->allgather_into_tensor_coalesced(outputs, inputs, options);
  }
  Work _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const c10d::ReduceScatterOptions& options) override {
    return inner_->_reduce_scatter_base(output, input, options);
  }

 private:
  c10::intrusive_ptr<c10d::Backend> inner_;
};

Group plain(const Group& group) { return Group(c10::make_intrusive<PlainBackend>(group)); }

std::shared_ptr<Net> build(const NetMaker& make, int seed) {
  torch::manual_seed(seed);
  return make();
}

Sharded<Net> shard(const std::shared_ptr<Net>& net, const Group& world, Mode mode, ShardOptions options) {
  options.settings.shared_weights = mode == Mode::Shared;
  if (mode == Mode::Replicated) return replicate(net, world, options);
  if (mode != Mode::Plain) return fully_shard(net, world, options);
  options.make_group = [&](const std::vector<int>& members) -> std::optional<Group> {
    if (std::ranges::find(members, world.rank()) == members.end()) return std::nullopt;
    return plain(world.split(members));
  };
  return fully_shard(net, plain(world), options);
}

/// Momentum and weight decay tell a missing gradient from a zero one.
std::unique_ptr<torch::optim::Optimizer> sgd(const std::vector<torch::Tensor>& parameters) {
  return std::make_unique<torch::optim::SGD>(parameters,
                                             torch::optim::SGDOptions(0.05).momentum(0.9).weight_decay(0.01));
}

}  // namespace

BlockImpl::BlockImpl(std::int64_t hidden)
    : norm(register_module("norm", torch::nn::LayerNorm(torch::nn::LayerNormOptions({kWidth})))),
      up(register_module("up", torch::nn::Linear(kWidth, hidden))),
      down(register_module("down", torch::nn::Linear(hidden, kWidth))) {}

torch::Tensor BlockImpl::forward(const torch::Tensor& x) { return x + down(torch::tanh(up(norm(x)))); }

std::shared_ptr<Net> make_stack(int blocks) {
  auto net = std::make_shared<Net>();
  auto in = net->linear("in");
  std::vector<Block> stack;
  stack.reserve(blocks);
  for (int index = 0; index < blocks; ++index)
    stack.push_back(net->register_module("block" + std::to_string(index), Block()));
  net->body = [in, stack, out = net->linear("out")](const torch::Tensor& x, int /*rank*/) mutable {
    torch::Tensor hidden = in(x);
    for (Block& block : stack) hidden = block(hidden);
    return out(hidden);
  };
  return net;
}

std::string to_string(Mode mode) {
  return std::array{"shared", "gathered", "replicated", "plain"}.at(static_cast<std::size_t>(mode));
}

void in_each_mode(int ranks, const std::function<void(const Group&, Mode)>& body) {
  run_ranks(ranks, [&](const Group& world) {
    for (const Mode mode : {Mode::Shared, Mode::Gathered, Mode::Replicated, Mode::Plain}) {
      SCOPED_TRACE(to_string(mode) + " on " + std::to_string(ranks) + " ranks");
      body(world, mode);
    }
  });
}

torch::Tensor batch_of(int rank, int step) {
  return torch::randn({5, kWidth}, at::detail::createCPUGenerator(1000 * step + rank + 1));
}

Trial::Trial(const Group& group, Mode mode, const NetMaker& make, ShardOptions options)
    : world(group),
      reference(build(make, 0)),
      model(shard(build(make, group.rank()), group, mode, std::move(options))),
      optimizer(sgd(model.parameters())),
      reference_optimizer(sgd(reference->parameters())) {
  // The module lists a tied parameter twice.
  auto& listed = reference_optimizer->param_groups()[0].params();
  std::set<const void*> seen;
  std::erase_if(listed, [&](const torch::Tensor& tensor) { return !seen.insert(tensor.unsafeGetTensorImpl()).second; });
}

void Trial::one_batch(const Forward& forward, int rank, int step) {
  forward(batch_of(rank, step)).to(torch::kFloat).square().mean().backward();
}

void Trial::compute_gradients(const Work& work) {
  work([&](const torch::Tensor& x) { return model(x, world.rank()); }, world.rank(), steps_);
  for (int rank = 0; rank < world.size(); ++rank) {
    work([&](const torch::Tensor& x) { return reference->forward(x, rank); }, rank, steps_);
  }
  const torch::NoGradGuard no_grad;
  for (const torch::Tensor& parameter : reference_optimizer->param_groups()[0].params()) {
    if (parameter.grad().defined()) parameter.mutable_grad() = parameter.grad().to_dense() / world.size();
  }
  ++steps_;
}

void Trial::step() {
  for (const auto& each : {optimizer.get(), reference_optimizer.get()}) {
    each->step();
    each->zero_grad();
  }
}

void Trial::train(int steps, const Work& work) {
  for (int index = 0; index < steps; ++index) {
    compute_gradients(work);
    expect_same_gradients();
    step();
  }
  expect_same_weights();
}

void Trial::expect_same_gradients() const {
  const auto expected = reference->named_parameters();
  for (const Shard& shard : model.shards()) {
    for (const ShardSlice& slice : shard.slices) {
      const torch::Tensor& whole = expected[slice.names[0]].grad();
      const torch::Tensor& local = shard.parameter.grad();
      ASSERT_EQ(local.defined(), whole.defined()) << slice.names[0];
      if (!whole.defined() || slice.count == 0) continue;
      const torch::Tensor patched = whole.flatten().clone();
      patched.narrow(0, slice.first, slice.count).copy_(local.flatten().narrow(0, slice.offset, slice.count));
      expect_close(patched, whole.flatten(), tolerance, "the gradient of " + slice.names[0]);
    }
  }
}

void Trial::expect_same_weights() const {
  const auto expected = reference->named_parameters();
  model.with_full_parameters(
      [&] {
        for (const auto& actual : model->named_parameters()) {
          expect_close(actual.value(), expected[actual.key()], tolerance, actual.key());
        }
      },
      /*write_back=*/false);
}

void expect_close(const torch::Tensor& actual, const torch::Tensor& expected, double tolerance,
                  const std::string& what) {
  ASSERT_EQ(actual.sizes(), expected.sizes()) << what;
  if (expected.numel() == 0) return;
  const torch::Tensor wide = expected.to(torch::kComplexDouble);
  // The floor is for tensors that are nothing but rounding.
  const double scale = std::max(wide.abs().max().item<double>(), 1e-2);
  EXPECT_LE((actual.to(torch::kComplexDouble) - wide).abs().max().item<double>(), tolerance * scale) << what;
}

void expect_error(const std::function<void()>& action, const std::vector<std::string>& words) {
  try {
    action();
    ADD_FAILURE() << "Nothing was thrown. Expected: " << words.front();
  } catch (const std::exception& error) {
    for (const std::string& word : words) {
      EXPECT_NE(std::string(error.what()).find(word), std::string::npos) << word << " is not in: " << error.what();
    }
  }
}

}  // namespace shoal::test
