#pragma once

#include <gtest/gtest.h>
#include <torch/torch.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shoal/fsdp/fully_shard.hpp"
#include "support/ranks.hpp"

namespace shoal::test {

/// Every model takes and returns this many features. No number of ranks above one divides it.
inline constexpr std::int64_t kWidth = 7;

/// A module whose forward is a closure over its members, so that a test can write a model in a few lines.
struct Net : torch::nn::Module {
  /// `rank` says whose batch it is, also in the reference.
  torch::Tensor forward(const torch::Tensor& x, int rank = 0) const { return body(x, rank); }
  torch::nn::Linear linear(const std::string& name, std::int64_t in = kWidth, std::int64_t out = kWidth) {
    return register_module(name, torch::nn::Linear(in, out));
  }

  std::function<torch::Tensor(const torch::Tensor&, int)> body;
};
using NetMaker = std::function<std::shared_ptr<Net>()>;

struct BlockImpl : torch::nn::Module {
  explicit BlockImpl(std::int64_t hidden = 11);
  torch::Tensor forward(const torch::Tensor& x);

  torch::nn::LayerNorm norm;
  torch::nn::Linear up;
  torch::nn::Linear down;
};
TORCH_MODULE(Block);

/// "in", then `blocks` blocks named "block0" and so on, then "out".
std::shared_ptr<Net> make_stack(int blocks = 3);

enum class Mode : std::uint8_t {
  Shared,
  Gathered,
  Replicated,
  /// Gathered, on a backend with nothing but c10d's interface.
  Plain,
};
std::string to_string(Mode mode);

/// Runs `body` in each mode, in one set of `ranks` processes.
void in_each_mode(int ranks, const std::function<void(const Group&, Mode)>& body);

torch::Tensor batch_of(int rank, int step);

/// A sharded model beside the same model in one process, which sees all ranks' batches.
class Trial {
 public:
  /// Calls either model.
  using Forward = std::function<torch::Tensor(const torch::Tensor&)>;
  /// Runs forward and backward for one rank's share of a step.
  using Work = std::function<void(const Forward&, int rank, int step)>;

  /// Ranks build their models from different seeds. The reference has rank 0's.
  Trial(const Group& world, Mode mode, const NetMaker& make, ShardOptions options = {.units = of_type<Block>()});

  static void one_batch(const Forward& forward, int rank, int step);
  /// Leaves the gradients of one step in both models.
  void compute_gradients(const Work& work = one_batch);
  /// Steps both optimizers and zeroes the gradients.
  void step();
  /// Trains, comparing the gradients of each step and the weights at the end.
  void train(int steps, const Work& work = one_batch);
  void expect_same_gradients() const;
  void expect_same_weights() const;

  Group world;
  std::shared_ptr<Net> reference;
  Sharded<Net> model;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  std::unique_ptr<torch::optim::Optimizer> reference_optimizer;
  /// Relative to the largest element of a tensor.
  double tolerance = 2e-5;

 private:
  int steps_ = 0;
};

void expect_close(const torch::Tensor& actual, const torch::Tensor& expected, double tolerance,
                  const std::string& what);
/// Expects `action` to throw, with all of `words` in the message.
void expect_error(const std::function<void()>& action, const std::vector<std::string>& words);

}  // namespace shoal::test
