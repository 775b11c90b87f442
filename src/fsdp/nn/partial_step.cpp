#include "fsdp/nn/partial_step.hpp"

#include <c10/util/ScopeExit.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <typeinfo>
#include <unordered_set>

#include "shoal/fsdp/adamw.hpp"

namespace shoal::fsdp {

void check_steps_in_parts(const torch::optim::Optimizer& optimizer) {
  namespace optim = torch::optim;
  for (const std::type_info* known : {&typeid(AdamW), &typeid(optim::AdamW), &typeid(optim::Adam), &typeid(optim::SGD),
                                      &typeid(optim::RMSprop), &typeid(optim::Adagrad)}) {
    if (typeid(optimizer) == *known) return;
  }
  throw std::invalid_argument(
      "backward_and_step takes AdamW, Adam, SGD, RMSprop or Adagrad. Another optimizer may need all gradients at once, "
      "so give it an ordinary backward and step.");
}

void step_part(torch::optim::Optimizer& optimizer, const std::vector<at::Tensor>& parameters) {
  std::unordered_set<const c10::TensorImpl*> wanted;
  for (const at::Tensor& parameter : parameters) wanted.insert(parameter.unsafeGetTensorImpl());
  auto& groups = optimizer.param_groups();
  std::vector<std::vector<at::Tensor>> lists(groups.size());
  for (std::size_t group = 0; group < groups.size(); ++group) {
    std::ranges::copy_if(groups[group].params(), std::back_inserter(lists[group]),
                         [&](const at::Tensor& each) { return wanted.contains(each.unsafeGetTensorImpl()); });
  }
  const auto trade_lists = [&] {
    for (std::size_t group = 0; group < groups.size(); ++group) groups[group].params().swap(lists[group]);
  };
  trade_lists();
  const auto restore = c10::make_scope_exit(trade_lists);
  optimizer.step();
  optimizer.zero_grad();
}

}  // namespace shoal::fsdp
