#include <torch/torch.h>

#include <iostream>
#include <shoal/shoal.hpp>

int main() {
  namespace nn = torch::nn;
  const auto world = shoal::init();
  const auto model = shoal::fully_shard(nn::Sequential(nn::Linear(8, 33), nn::Tanh(), nn::Linear(33, 1)), world,
                                        {.units = shoal::of_type<nn::Linear>()});
  torch::optim::AdamW optimizer(model.parameters(), 0.03);
  const auto inputs = torch::randn({64, 8});
  double first = 0;
  double last = 0;
  for (int step = 0; step < 60; ++step) {
    const auto loss = torch::mse_loss(model.forward(inputs), inputs.sum(1, /*keepdim=*/true));
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();
    last = loss.item<double>();
    if (step == 0) first = last;
  }
  std::cout << "C++: the loss went from " << first << " to " << last << '\n';
  return last < first / 5 ? 0 : 1;
}
