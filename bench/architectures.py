"""What the benchmarks train: three shapes of a plain GPT, and three published architectures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 2048
HEAD_WIDTH = 64


class Built(NamedTuple):
    """A model with its batch. A workload's `build` takes the number of ranks whose data the batch holds."""

    model: nn.Module
    units: list[nn.Module]
    loss: Callable[[nn.Module], Tensor]


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    sequences: int  # For each rank.
    tokens: int
    timed_steps: int
    clips: bool = False

    def build(self, shares: int) -> Built:
        torch.manual_seed(0)
        model = Gpt(self)
        torch.manual_seed(dist.get_rank())
        text = torch.randint(VOCABULARY, (shares * self.sequences, self.tokens + 1))
        inputs, targets = text[:, :-1], text[:, 1:].flatten()
        return Built(model, [*model.layers], lambda net: functional.cross_entropy(net(inputs).flatten(0, 1), targets))

    def parameters(self) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in Gpt(self).parameters())


SHAPES = {
    "wide": Shape(layers=6, width=768, sequences=1, tokens=64, timed_steps=5),  # Bound by communication.
    "deep": Shape(layers=48, width=128, sequences=1, tokens=32, timed_steps=8),  # Bound by the cost of each unit.
    "batch": Shape(layers=4, width=384, sequences=8, tokens=128, timed_steps=4),  # Bound by compute.
}


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor) -> Any:
        heads = self.attention_in(self.attention_norm(hidden)).unflatten(2, (3, -1, HEAD_WIDTH))
        query, key, value = heads.transpose(1, 3).unbind(2)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return hidden + self.mlp_out(functional.gelu(self.mlp_in(self.mlp_norm(hidden))))


class Gpt(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, shape.width)
        self.layers = nn.Sequential(*(Layer(shape.width) for _ in range(shape.layers)))
        self.final_norm = nn.LayerNorm(shape.width)
        self.logits = nn.Linear(shape.width, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Any:
        return self.logits(self.final_norm(self.layers(self.embedding(tokens))))


@dataclass(frozen=True)
class Published:
    """The shapes of distilgpt2, SmolLM2-135M and ResNet-50, with random weights."""

    name: str
    timed_steps: int = 4
    clips: bool = True

    def build(self, shares: int) -> Built:
        torch.manual_seed(0)
        model, units = self.make_model()
        torch.manual_seed(dist.get_rank())
        if self.name == "ResNet":
            images = 4 * shares
            batch = {"pixel_values": torch.randn(images, 3, 128, 128), "labels": torch.randint(1000, (images,))}
        else:
            batch = dict.fromkeys(("input_ids", "labels"), torch.randint(49152, (shares, 128)))
        return Built(model, units, lambda net: net(**batch).loss)

    def make_model(self) -> tuple[nn.Module, list[nn.Module]]:
        import transformers

        library: Any = transformers
        if self.name == "ResNet":
            model = library.ResNetForImageClassification(library.ResNetConfig(num_labels=1000))
            return model, [layer for stage in model.resnet.encoder.stages for layer in stage.layers]
        if self.name == "GPT-2":
            no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
            model = library.GPT2LMHeadModel(library.GPT2Config(n_layer=6, use_cache=False, **no_dropout))
            return model, [*model.transformer.h]
        sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
        config = library.LlamaConfig(tie_word_embeddings=True, use_cache=False, **sizes, **heads)
        model = library.LlamaForCausalLM(config)
        return model, [*model.model.layers]


Workload = Shape | Published
MODELS = {name: Published(name) for name in ("GPT-2", "Llama", "ResNet")}
