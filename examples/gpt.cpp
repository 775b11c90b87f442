// A byte-level GPT, fully sharded. Start it with `shoal run -n 2 gpt --text FILE`, or alone.

#include <torch/torch.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <fstream>
#include <string>

#include "read_text.hpp"
#include "shoal/backend/group.hpp"
#include "shoal/checkpoint/checkpoint.hpp"
#include "shoal/fsdp/adamw.hpp"
#include "shoal/fsdp/fully_shard.hpp"
#include "shoal/survive/survive.hpp"

namespace {

namespace nn = torch::nn;

constexpr std::int64_t kBytes = 256;
constexpr std::int64_t kContext = 64;
constexpr std::int64_t kHeadWidth = 32;
constexpr double kDropout = 0.05;

// The model is plain LibTorch, and knows nothing of Shoal.

struct Block : nn::Module {
  explicit Block(std::int64_t width)
      : attention_norm(register_module("attention_norm", nn::LayerNorm(nn::LayerNormOptions({width})))),
        attention_in(register_module("attention_in", nn::Linear(width, 3 * width))),
        attention_out(register_module("attention_out", nn::Linear(width, width))),
        mlp(register_module("mlp",
                            nn::Sequential(nn::LayerNorm(nn::LayerNormOptions({width})), nn::Linear(width, 4 * width),
                                           nn::GELU(), nn::Linear(4 * width, width)))) {}

  torch::Tensor forward(torch::Tensor x) {
    const auto qkv =
        attention_in(attention_norm(x)).unflatten(2, {3, -1, kHeadWidth}).permute({2, 0, 3, 1, 4}).unbind();
    const auto attended = torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0.0, /*is_causal=*/true);
    x = x + attention_out(attended.transpose(1, 2).flatten(2));
    return x + torch::dropout(mlp->forward(x), kDropout, is_training());
  }

  nn::LayerNorm attention_norm;
  nn::Linear attention_in, attention_out;
  nn::Sequential mlp;
};

struct Gpt : nn::Module {
  Gpt(std::int64_t width, int layers)
      : tokens(register_module("tokens", nn::Embedding(kBytes, width))),
        positions(register_parameter("positions", 0.02 * torch::randn({kContext, width}))),
        blocks(register_module("blocks", nn::ModuleList())),
        norm(register_module("norm", nn::LayerNorm(nn::LayerNormOptions({width})))),
        head(register_module("head", nn::Linear(width, kBytes))) {
    nn::init::normal_(tokens->weight, 0, 0.02);
    for (int layer = 0; layer < layers; ++layer) blocks->push_back(std::make_shared<Block>(width));
  }

  /// From [batch, time] bytes to [batch, time, 256] scores for the byte after each.
  torch::Tensor forward(const torch::Tensor& bytes) {
    auto x = tokens(bytes) + positions.slice(0, 0, bytes.size(1));
    for (const auto& block : *blocks) x = block->as<Block>()->forward(x);
    return head(norm(x));
  }

  nn::Embedding tokens;
  torch::Tensor positions;
  nn::ModuleList blocks;
  nn::LayerNorm norm;
  nn::Linear head;
};

struct Settings {
  std::string text = DEFAULT_TEXT;
  std::string checkpoint;
  int steps = 200;
  int save_every = 50;
  int batch = 16;
  int width = 128;
  int layers = 3;
};

/// Memory that processes share is divided among them here, so the ranks' figures add up to the job's.
double memory_mib() {
  std::ifstream summary("/proc/self/smaps_rollup");
  double kib = 0;
  for (std::string word; summary >> word && word != "Pss:";) continue;
  summary >> kib;
  return kib / 1024;
}

void train(const shoal::Sharded<Gpt>& model, const torch::Tensor& text, const Settings& settings) {
  using Clock = std::chrono::steady_clock;
  const shoal::Group& world = model.world();
  shoal::AdamW optimizer(model.parameters());
  // Restores the last whole step: from memory after a fault, or else from the newest checkpoint.
  shoal::Run run = shoal::protect(model, optimizer, nullptr, {.folder = settings.checkpoint});
  const std::int64_t resumed = run.steps_done();
  if (resumed > 0 && world.rank() == 0) std::printf("resumed after step %ld\n", resumed);

  const auto windows = text.unfold(0, kContext + 1, 1);
  auto reported_at = Clock::now();
  std::int64_t reported = resumed;
  for (const std::int64_t done : run.steps(settings.steps)) {
    const std::int64_t step = done + 1;
    const auto batch =
        windows.index({torch::randint(windows.size(0), {settings.batch}, torch::kLong)}).to(torch::kLong);
    const auto scores = model.forward(batch.slice(1, 0, kContext));
    const auto loss = nn::functional::cross_entropy(scores.flatten(0, 1), batch.slice(1, 1).flatten());
    loss.backward();
    model.clip_grad_norm(1.0);
    optimizer.param_groups()[0].options().set_lr(3e-3 * std::min(static_cast<double>(step) / 20, 1.0));
    run.step({{"step", step}});

    if (reported == resumed || step % 20 == 0 || step == settings.steps) {
      const auto sums = world.all_reduce(torch::tensor({loss.item<double>(), memory_mib()}));
      const std::chrono::duration<double> seconds = Clock::now() - reported_at;
      const auto tokens = static_cast<double>((step - reported) * world.size() * settings.batch * kContext);
      if (world.rank() == 0) {
        std::printf("step %4ld/%d  loss %.4f  %6.0f tokens/s  %4.0f MiB\n", step, settings.steps,
                    sums[0].item<double>() / world.size(), tokens / seconds.count(), sums[1].item<double>());
      }
      reported = step;
      reported_at = Clock::now();
    }
    if (!settings.checkpoint.empty() && step % settings.save_every == 0 && step < settings.steps) run.async_save();
  }
  if (!settings.checkpoint.empty()) run.save();
}

/// Continues the start of the text. Every rank takes part, because a forward pass is a collective.
std::string sample(const shoal::Sharded<Gpt>& model, const torch::Tensor& text, int length) {
  const torch::NoGradGuard no_grad;
  model->eval();
  auto bytes = text.slice(0, 0, kContext).to(torch::kLong);
  std::string generated;
  for (int i = 0; i < length; ++i) {
    const auto scores = model.forward(bytes.unsqueeze(0))[0][-1];
    const auto next = torch::multinomial(torch::softmax(scores / 0.7, 0), 1);
    bytes = torch::cat({bytes.slice(0, 1), next});
    // Control characters could upset the terminal.
    const auto byte = next.item<int>();
    generated += static_cast<char>(byte >= ' ' || byte == '\n' || byte == '\t' ? byte : '?');
  }
  return generated;
}

void train_and_sample(const Settings& settings) {
  std::string contents = read_text(settings.text, kContext + 1);
  const auto text = torch::from_blob(contents.data(), {std::ssize(contents)}, torch::kByte);

  const shoal::Group world = shoal::init();
  // Each rank draws its own batches. All start from rank 0's weights.
  torch::manual_seed(world.rank());
  const auto model = shoal::fully_shard(std::make_shared<Gpt>(settings.width, settings.layers), world,
                                        {.units = shoal::of_type<Block>()});
  if (world.rank() == 0) {
    std::printf("training on %s (%zu bytes): %d rank(s), %s weights\n", settings.text.c_str(), contents.size(),
                world.size(),
                model.shares_weights() ? "shared"
                : world.size() > 1     ? "gathered"
                                       : "whole");
  }
  train(model, text, settings);
  const std::string generated = sample(model, text, 300);
  if (world.rank() == 0) std::printf("\nsample:\n%s\n", generated.c_str());
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  const CLI::Range positive(1, 1 << 30);
  CLI::App app("Trains a byte-level GPT on a text file, fully sharded over all ranks.");
  app.option_defaults()->always_capture_default();
  app.add_option("--text", settings.text, "Any text file");
  app.add_option("--steps", settings.steps, "The step to stop after")->check(positive);
  app.add_option("--checkpoint", settings.checkpoint, "A folder to save to and resume from");
  app.add_option("--save-every", settings.save_every, "Steps between checkpoints")
      ->check(positive)
      ->needs("--checkpoint");
  app.add_option("--batch", settings.batch, "Sequences per rank and step")->check(positive);
  app.add_option("--width", settings.width, "The model's width, a multiple of 32")->check(positive);
  app.add_option("--layers", settings.layers, "The model's depth")->check(positive);
  CLI11_PARSE(app, argc, argv);
  if (settings.width % kHeadWidth != 0) throw std::runtime_error("--width must be a multiple of 32");
  // Progress shows at once, also through a pipe.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  // If a rank dies, a spare takes its place or the others go on without it.
  shoal::survive([&] { train_and_sample(settings); });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "gpt: %s\n", error.what());
  return 1;
}
