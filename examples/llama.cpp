// Fine-tunes a published Llama on a file of tokens, sharded and tensor-parallel. llama.py fetches the model, makes
// that file and starts this program.

#include <torch/torch.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <filesystem>
#include <fstream>
#include <string>

#include "llama.hpp"
#include "shoal/checkpoint/checkpoint.hpp"
#include "shoal/fsdp/adamw.hpp"
#include "shoal/fsdp/collectives.hpp"
#include "shoal/fsdp/fully_shard.hpp"

namespace {

using torch::Tensor;
using Llama = shoal::Sharded<llama::Model>;

constexpr std::int64_t kMostHeldOut = 8;
constexpr double kWarmUpSteps = 5;

struct Settings {
  std::filesystem::path model;
  std::filesystem::path tokens;
  std::filesystem::path output;
  std::filesystem::path logits;
  int steps = 20;
  int batch = 4;
  int context = 64;
  int tensor_parallel = 1;
  int sample = 40;
  double lr = 1e-4;
  bool recompute = false;
};

Llama load_llama(const shoal::Mesh& mesh, const Settings& settings) {
  const llama::Config config(nlohmann::json::parse(std::ifstream(settings.model / "config.json")));
  if (shoal::owned_rows(config.key_heads, settings.tensor_parallel, settings.tensor_parallel - 1).count == 0) {
    throw std::runtime_error(c10::str("--tensor-parallel ", settings.tensor_parallel,
                                      " leaves a rank none of the model's ", config.key_heads, " heads of keys"));
  }
  const auto clear = [](torch::nn::Module& module) {
    for (const Tensor& parameter : module.parameters(/*recurse=*/false)) parameter.zero_();
  };
  Llama model =
      shoal::fully_shard(std::make_shared<llama::Model>(config, mesh["tensor"]), mesh,
                         {.units = shoal::of_type<llama::Block>(), .initialize = clear, .shard_axes = {"data"}});
  model->recomputes = settings.recompute;
  // Each rank reads only its own rows and columns.
  shoal::load_pretrained(settings.model, model);
  return model;
}

/// The loss of predicting each token of `sequences` from those before it.
Tensor next_token_loss(const Llama& model, const Tensor& sequences) {
  return shoal::parallel_cross_entropy(model(sequences.slice(1, 0, -1)), sequences.slice(1, 1),
                                       model.mesh()["tensor"].group, model->config.vocabulary);
}

/// Scores over the whole vocabulary.
Tensor whole_logits(const Llama& model, const Tensor& sequence) {
  const torch::NoGradGuard no_grad;
  return shoal::redistribute(model(sequence.unsqueeze(0))[0], model.mesh()["tensor"].group, shoal::Placement::shard(-1),
                             shoal::Placement::replicate(), {.length = model->config.vocabulary});
}

void report_held_out_loss(const Llama& model, const Tensor& sequences, const char* when) {
  const torch::NoGradGuard no_grad;
  const shoal::Group& data = model.mesh()["data"].group;
  const std::int64_t count = sequences.size(0);
  Tensor total = torch::zeros({});
  // A forward pass is a collective, so a rank that has run out of sequences repeats one and does not count it.
  for (std::int64_t index = data.rank(); index < count + data.rank(); index += data.size()) {
    total += next_token_loss(model, sequences[index % count].unsqueeze(0)) * (index < count ? 1 : 0);
  }
  const auto mean = (data.all_reduce(total) / count).item<double>();
  if (model.world().rank() == 0) std::printf("held-out loss %s: %.4f\n", when, mean);
}

void train(const Llama& model, const Tensor& windows, const Settings& settings) {
  const shoal::Group& data = model.mesh()["data"].group;
  shoal::AdamW optimizer(model.parameters());
  // All ranks draw the whole batch. Those along "data" take a share each, and those along "tensor" the same one.
  torch::manual_seed(0);
  for (int step = 1; step <= settings.steps; ++step) {
    const auto started = std::chrono::steady_clock::now();
    const Tensor starts = torch::randint(windows.size(0), {settings.batch}, torch::kLong);
    const Tensor loss = next_token_loss(model, windows.index({starts.chunk(data.size())[data.rank()]}));
    loss.backward();
    model.clip_grad_norm(1.0);
    optimizer.param_groups()[0].options().set_lr(settings.lr * std::min(step / kWarmUpSteps, 1.0));
    optimizer.step();
    optimizer.zero_grad();

    const double mean = data.all_reduce(loss.detach()).item<double>() / data.size();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - started;
    if (model.world().rank() == 0)
      std::printf("step %4d/%d  loss %.4f  %.3f s\n", step, settings.steps, mean, seconds.count());
  }
}

/// All ranks draw the same tokens.
Tensor continuation(const Llama& model, Tensor tokens, int length) {
  torch::manual_seed(0);
  for (int made = 0; made < length; ++made) {
    const auto [scores, candidates] =
        whole_logits(model, tokens)[-1].topk(std::min<std::int64_t>(20, model->config.vocabulary));
    tokens = torch::cat({tokens, candidates.index({torch::multinomial(torch::softmax(scores / 0.7, 0), 1)})});
  }
  return tokens;
}

void write_raw(const std::filesystem::path& path, const Tensor& tensor) {
  std::ofstream file(path, std::ios::binary);
  file.write(static_cast<const char*>(tensor.const_data_ptr()), static_cast<std::streamsize>(tensor.nbytes()));
  if (!file.flush()) throw std::runtime_error("cannot write " + path.string());
}

void fine_tune(const Settings& settings) {
  const auto count = static_cast<std::int64_t>(std::filesystem::file_size(settings.tokens) / sizeof(std::int64_t));
  const std::int64_t length = settings.context + 1;
  if (count < 2 * length) {
    throw std::runtime_error(
        c10::str("the text is too short: it has ", count, " tokens, and --context needs ", 2 * length));
  }
  const Tensor tokens = torch::from_file(settings.tokens.string(), /*shared=*/false, count, torch::kLong);
  const std::int64_t split = count - std::clamp<std::int64_t>(count / length / 10, 1, kMostHeldOut) * length;
  const Tensor held_out = tokens.slice(0, split).view({-1, length});

  const shoal::Group world = shoal::init();
  const shoal::Mesh mesh(world, {{"data", -1}, {"tensor", settings.tensor_parallel}});
  const int data_ranks = mesh["data"].group.size();
  if (settings.batch % data_ranks != 0)
    throw std::runtime_error(c10::str("--batch must be a multiple of ", data_ranks));
  if (world.rank() == 0) {
    std::printf("training on %ld tokens: sharded over %d rank(s), tensor-parallel over %d\n", split, data_ranks,
                settings.tensor_parallel);
  }
  const Llama model = load_llama(mesh, settings);
  report_held_out_loss(model, held_out, "before");
  train(model, tokens.slice(0, 0, split).unfold(0, length, 1), settings);
  report_held_out_loss(model, held_out, "after");

  shoal::save(settings.output / "checkpoints", model);
  const Tensor sample = continuation(model, held_out[0].slice(0, 0, 16), settings.sample);
  const Tensor logits = settings.logits.empty() ? Tensor() : whole_logits(model, held_out[-1]);
  if (world.rank() != 0) return;
  shoal::export_checkpoint(settings.output / "checkpoints", settings.output / "model", {.overwrite = true});
  write_raw(settings.output / "sample.bin", sample);
  if (logits.defined()) write_raw(settings.logits, logits);
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  const CLI::Range positive(1, 1 << 30);
  const CLI::Range natural(0, 1 << 30);
  CLI::App app("Fine-tunes a Llama on a file of tokens, and exports its weights.");
  app.option_defaults()->always_capture_default();
  app.add_option("--model", settings.model, "A folder with config.json and safetensors weights")
      ->required()
      ->check(CLI::ExistingDirectory);
  app.add_option("--tokens", settings.tokens, "The text, as 64-bit integers")->required()->check(CLI::ExistingFile);
  app.add_option("--output", settings.output, "The folder for checkpoints/, model/ and the tokens of sample.bin")
      ->required();
  app.add_option("--steps", settings.steps, "The step to stop after")->check(natural);
  app.add_option("--batch", settings.batch, "Sequences per step, over all ranks")->check(positive);
  app.add_option("--context", settings.context, "Tokens per sequence")->check(positive);
  app.add_option("--lr", settings.lr, "The learning rate")->check(CLI::PositiveNumber);
  app.add_option("--tensor-parallel", settings.tensor_parallel, "The ranks that divide each layer")->check(positive);
  app.add_flag("--recompute", settings.recompute, "Compute each block's activations again in backward");
  app.add_option("--sample", settings.sample, "Tokens to generate")->check(natural);
  app.add_option("--logits", settings.logits, "A file for the float32 scores of the text's last --context + 1 tokens");
  CLI11_PARSE(app, argc, argv);
  // Progress shows at once, also through a pipe.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  fine_tune(settings);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "llama: %s\n", error.what());
  return 1;
}
