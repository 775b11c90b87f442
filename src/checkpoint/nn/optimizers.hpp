#pragma once

#include <torch/optim/optimizer.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/state.hpp"
#include "shoal/fsdp/sharded_model.hpp"

/// LibTorch's optimizers, under the names that torch.optim gives their settings and state.
namespace shoal::checkpoint {

/// For messages, by name.
std::map<std::string, std::string> settings_as_text(torch::optim::Optimizer& optimizer, std::size_t group);

OptimizerState describe_optimizer(torch::optim::Optimizer& optimizer, const std::vector<LocalTensor>& model);

/// Checks and converts what was loaded. The optimizer changes only when the result is called.
std::function<void()> prepare_optimizer(torch::optim::Optimizer& optimizer, const OptimizerState& loaded,
                                        const std::vector<LocalTensor>& model, const ShardedModel& sharded);

}  // namespace shoal::checkpoint
