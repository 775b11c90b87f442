// Llama, with the parameter names of transformers, so that published weights load as they are.
//
// The ranks along one axis of a mesh divide the attention heads, the MLP's hidden features and the vocabulary. With
// one rank on that axis it is the ordinary model.
#pragma once

#include <torch/torch.h>
#include <nlohmann/json.hpp>

#include <cstdint>
#include <numbers>
#include <stdexcept>

#include "shoal/fsdp/parallel_layers.hpp"
#include "shoal/fsdp/recompute.hpp"
#include "shoal/fsdp/sharded_model.hpp"

namespace llama {

namespace nn = torch::nn;
using shoal::MeshAxis;
using torch::Tensor;

/// From config.json.
struct Config {
  explicit Config(const nlohmann::json& file) {
    const auto setting = [&](const char* key, auto otherwise) {
      return file.contains(key) && !file[key].is_null() ? file[key].get<decltype(otherwise)>() : otherwise;
    };
    rope = setting("rope_parameters", setting("rope_scaling", nlohmann::json::object()));
    rope.emplace("rope_theta", setting("rope_theta", 10000.0));
    rope.emplace("rope_type", rope.value("type", "default"));
    if (file.value("model_type", "") != "llama" || file.value("hidden_act", "silu") != "silu" ||
        setting("attention_dropout", 0.0) != 0 || (rope["rope_type"] != "default" && rope["rope_type"] != "llama3")) {
      throw std::runtime_error("the model must be a Llama with SiLU, no dropout, and plain or llama3 rotary positions");
    }
    vocabulary = file.at("vocab_size");
    width = file.at("hidden_size");
    hidden = file.at("intermediate_size");
    layers = file.at("num_hidden_layers");
    heads = file.at("num_attention_heads");
    key_heads = setting("num_key_value_heads", heads);
    head_width = setting("head_dim", width / heads);
    epsilon = setting("rms_norm_eps", 1e-6);
    attention_bias = setting("attention_bias", false);
    mlp_bias = setting("mlp_bias", false);
    tied = setting("tie_word_embeddings", false);
  }

  std::int64_t vocabulary, width, hidden, layers, heads, key_heads, head_width;
  double epsilon;
  bool attention_bias, mlp_bias, tied;
  nlohmann::json rope;
};

/// [time, head_width]: the angle by which each pair of a head's features turns at each position.
inline Tensor rotary_angles(const Config& config, std::int64_t time) {
  const auto number = [&](const char* key) { return config.rope.at(key).get<double>(); };
  Tensor speeds = 1 / torch::pow(number("rope_theta"), torch::arange(0, config.head_width, 2) / config.head_width);
  if (config.rope["rope_type"] == "llama3") {
    // The pairs that turn only a few times within the original context are slowed down.
    const Tensor turns = speeds * number("original_max_position_embeddings") / (2 * std::numbers::pi);
    const Tensor kept = (turns - number("low_freq_factor")) / (number("high_freq_factor") - number("low_freq_factor"));
    speeds = torch::lerp(speeds / number("factor"), speeds, kept.clamp(0, 1));
  }
  return torch::outer(torch::arange(time, torch::kFloat), speeds).repeat({1, 2});
}

/// Registers one of Shoal's parallel linear layers, which keeps this rank's part of an ordinary one.
template <typename Layer>
Layer add_linear(nn::Module& parent, const char* name, const nn::LinearOptions& sizes, const MeshAxis& axis,
                 std::int64_t block = 1) {
  return parent.register_module(name, Layer(nn::Linear(sizes), axis, shoal::ParallelOptions{.block = block}));
}

using Columns = shoal::ColumnParallelLinear;
using Rows = shoal::RowParallelLinear;

struct Norm : nn::Module {
  explicit Norm(const Config& config)
      : weight(register_parameter("weight", torch::ones(config.width))), epsilon(config.epsilon) {}

  Tensor forward(const Tensor& x) const { return torch::rms_norm(x, weight.sizes(), weight, epsilon); }

  Tensor weight;
  double epsilon;
};

struct Attention : nn::Module {
  Attention(const Config& config, const MeshAxis& axis) : head_width(config.head_width) {
    const auto sizes = [&](std::int64_t in, std::int64_t out) {
      return nn::LinearOptions(in, out).bias(config.attention_bias);
    };
    // A head of keys stays on one rank with the queries that use it, so three of them go to two ranks as 2 and 1.
    const std::int64_t group = config.heads / config.key_heads * head_width;
    q = add_linear<Columns>(*this, "q_proj", sizes(config.width, config.heads * head_width), axis, group);
    k = add_linear<Columns>(*this, "k_proj", sizes(config.width, config.key_heads * head_width), axis, head_width);
    v = add_linear<Columns>(*this, "v_proj", sizes(config.width, config.key_heads * head_width), axis, head_width);
    out = add_linear<Rows>(*this, "o_proj", sizes(config.heads * head_width, config.width), axis, group);
  }

  Tensor forward(const Tensor& x, const Tensor& cos, const Tensor& sin) {
    const Tensor input = q->prepare_input(x);
    const auto heads = [&](const Columns& layer) {
      return layer->project(input).unflatten(2, {-1, head_width}).transpose(1, 2);
    };
    const auto turned = [&](const Tensor& y) {
      const auto halves = y.chunk(2, -1);
      return y * cos + torch::cat({-halves[1], halves[0]}, -1) * sin;
    };
    const Tensor attended = torch::scaled_dot_product_attention(turned(heads(q)), turned(heads(k)), heads(v), {}, 0.0,
                                                                /*is_causal=*/true, {}, /*enable_gqa=*/true);
    return out(attended.transpose(1, 2).flatten(2));
  }

  std::int64_t head_width;
  Columns q = nullptr, k = nullptr, v = nullptr;
  Rows out = nullptr;
};

struct Mlp : nn::Module {
  Mlp(const Config& config, const MeshAxis& axis) {
    const auto sizes = [&](std::int64_t in, std::int64_t out) {
      return nn::LinearOptions(in, out).bias(config.mlp_bias);
    };
    gate = add_linear<Columns>(*this, "gate_proj", sizes(config.width, config.hidden), axis);
    up = add_linear<Columns>(*this, "up_proj", sizes(config.width, config.hidden), axis);
    down = add_linear<Rows>(*this, "down_proj", sizes(config.hidden, config.width), axis);
  }

  Tensor forward(const Tensor& x) {
    const Tensor input = gate->prepare_input(x);
    return down(torch::silu(gate->project(input)) * up->project(input));
  }

  Columns gate = nullptr, up = nullptr;
  Rows down = nullptr;
};

struct Block : nn::Module {
  Block(const Config& config, const MeshAxis& axis)
      : attention(register_module("self_attn", std::make_shared<Attention>(config, axis))),
        mlp(register_module("mlp", std::make_shared<Mlp>(config, axis))),
        attention_norm(register_module("input_layernorm", std::make_shared<Norm>(config))),
        mlp_norm(register_module("post_attention_layernorm", std::make_shared<Norm>(config))) {}

  Tensor forward(const Tensor& x, const Tensor& cos, const Tensor& sin) const {
    const Tensor y = x + attention->forward(attention_norm->forward(x), cos, sin);
    return y + mlp->forward(mlp_norm->forward(y));
  }

  std::shared_ptr<Attention> attention;
  std::shared_ptr<Mlp> mlp;
  std::shared_ptr<Norm> attention_norm, mlp_norm;
};

struct Model : nn::Module {
  /// The blocks are left on the meta device, so that no rank ever holds them all.
  Model(Config settings, const MeshAxis& axis) : config(std::move(settings)) {
    const auto body = register_module("model", std::make_shared<nn::Module>());
    tokens = body->register_module("embed_tokens",
                                   shoal::VocabParallelEmbedding(nn::Embedding(config.vocabulary, config.width), axis));
    const nn::ModuleList list = body->register_module("layers", nn::ModuleList());
    for (std::int64_t layer = 0; layer < config.layers; ++layer) {
      list.ptr()->push_back(blocks.emplace_back(std::make_shared<Block>(config, axis)));
      shoal::defer(*blocks.back());
    }
    norm = body->register_module("norm", std::make_shared<Norm>(config));
    if (!config.tied)
      head =
          add_linear<Columns>(*this, "lm_head", nn::LinearOptions(config.width, config.vocabulary).bias(false), axis);
  }

  /// From [batch, time] tokens to the scores, for the token after each, of this rank's part of the vocabulary.
  Tensor forward(const Tensor& ids) {
    const Tensor angles = rotary_angles(config, ids.size(1));
    const Tensor cos = angles.cos();
    const Tensor sin = angles.sin();
    Tensor x = tokens(ids);
    for (const auto& block : blocks)
      x = recomputes ? shoal::recompute(block, x, cos, sin) : block->forward(x, cos, sin);
    x = norm->forward(x);
    return config.tied ? tokens->logits(x) : head(x);
  }

  Config config;
  /// Keep only each block's input for backward.
  bool recomputes = false;
  shoal::VocabParallelEmbedding tokens = nullptr;
  std::vector<std::shared_ptr<Block>> blocks;
  std::shared_ptr<Norm> norm;
  Columns head = nullptr;
};

}  // namespace llama
