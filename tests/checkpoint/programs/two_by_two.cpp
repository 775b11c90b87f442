// usage: two_by_two SOURCE STEPS TARGET
//
// The C++ side of tests/python/checkpoint/test_two_languages.py, for four ranks. It starts from published weights or a
// checkpoint, trains with tensor parallelism, Shard(1), Muon, Adafactor and clipping, and saves.
#include <torch/torch.h>

#include <filesystem>
#include <iostream>

#include "shoal/checkpoint/checkpoint.hpp"
#include "shoal/fsdp/fully_shard.hpp"
#include "shoal/fsdp/matrix_optimizers.hpp"
#include "shoal/fsdp/parallel_layers.hpp"

int main(int argc, char** argv) try {
  namespace nn = torch::nn;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const shoal::Mesh mesh(shoal::init(), {{"data", 2}, {"tensor", 2}});
  nn::Sequential layers(shoal::VocabParallelEmbedding(nn::Embedding(13, 5), mesh["tensor"]),
                        shoal::ColumnParallelLinear(nn::Linear(5, 9), mesh["tensor"]), nn::Tanh(),
                        shoal::RowParallelLinear(nn::Linear(9, 7), mesh["tensor"]), nn::Linear(7, 1));
  layers->to(torch::kDouble);
  const auto by_columns = [](const std::string& /*name*/, c10::IntArrayRef shape) {
    return shoal::Placement::shard(shape.size() == 2 ? 1 : 0);
  };
  const auto model =
      shoal::fully_shard(layers, mesh, {.by_hand = {{"1", "3"}}, .shard_axes = {"data"}, .placement = by_columns});

  std::vector<torch::Tensor> hidden;
  std::vector<torch::Tensor> rest;
  for (const auto& each : model.named_parameters()) {
    (each.key() == "1.weight" || each.key() == "3.weight" ? hidden : rest).push_back(*each);
  }
  shoal::Muon muon(model, hidden, shoal::MuonOptions(0.05).adjust_lr_fn("match_rms_adamw"));
  shoal::Adafactor adafactor(model, rest, shoal::AdafactorOptions(0.1).weight_decay(0.1));
  std::int64_t step = 0;
  if (arguments.at(0).ends_with(".safetensors")) {
    shoal::load_pretrained(arguments[0], model);
  } else {
    step = shoal::load(arguments[0], model, {muon, adafactor}).at("step").toInt();
  }
  for (; step < std::stoi(arguments.at(1)); ++step) {
    const torch::Tensor tokens = (torch::arange(12).square() + step).remainder(13).chunk(2)[mesh["data"].group.rank()];
    (model(tokens).squeeze(1) - tokens).square().mean().backward();
    model.clip_grad_norm(0.5);
    muon.step();
    adafactor.step();
    model.zero_grad();
  }
  shoal::save(arguments.at(2), model, {muon, adafactor}, {{"step", step}});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
