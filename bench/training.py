"""Times a GPT's training step, and takes the job's peak memory, under each way of spreading it over ranks."""

import contextlib
import os
import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ranks import FORK, run_ranks

# isort: split
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

import shoal
from namespaces import Network, bytes_sent

VOCABULARY = 2048
HEAD_WIDTH = 64
WARM_UP_STEPS = 2
ALONE = "No communication"
# Each engine's backend. ALONE is the bound: each rank computes all gradients, and updates its share of the weights.
ENGINES = {
    ALONE: "gloo",
    "DDP on Gloo": "gloo",
    "FSDP2 on Gloo": "gloo",
    "FSDP2 on Shoal": "shoal",
    "Shoal, gathered": "shoal",
    "Shoal": "shoal",
}


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    sequences: int  # For each rank.
    tokens: int
    timed_steps: int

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


def _spread(engine: str, model: Gpt) -> nn.Module:
    if engine == "DDP on Gloo":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if engine != ALONE:
        os.environ["SHOAL_SHARED_WEIGHTS"] = "0" if engine == "Shoal, gathered" else ""
        fully_shard: Any = shoal.fully_shard if engine.startswith("Shoal") else fsdp.fully_shard
        if engine == "Shoal, replicated":
            fully_shard = shoal.replicate
        ranks = dist.get_world_size()
        mesh = init_device_mesh("cpu", (2, ranks // 2) if engine == "Shoal, hybrid" else (ranks,))
        for unit in (*model.layers, model):
            fully_shard(unit, mesh=mesh)
    return model


def _make_step(engine: str, shape: Shape) -> Callable[[], Tensor]:
    torch.manual_seed(0)
    model = _spread(engine, Gpt(shape))
    whole = list(model.parameters())
    shares = [p.detach().flatten()[: p.numel() // dist.get_world_size()] for p in whole] if engine == ALONE else []
    optimizer = torch.optim.AdamW(shares or whole, lr=1e-3, fused=True)
    torch.manual_seed(dist.get_rank())
    text = torch.randint(VOCABULARY, (shape.sequences, shape.tokens + 1))

    def step() -> Tensor:
        loss = functional.cross_entropy(model(text[:, :-1]).flatten(end_dim=1), text[:, 1:].flatten())
        loss.backward()
        for share, parameter in zip(shares, whole, strict=False):
            assert parameter.grad is not None
            share.grad = parameter.grad.flatten()[: len(share)]
            parameter.grad = None
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _import_what_optimizers_import() -> None:
    """Before the fork, so that it counts as no engine's memory."""
    torch.optim.AdamW([torch.zeros(1)])
    shoal.fully_shard  # noqa: B018


def step_time(
    engine: str, shape: Shape, ranks: int, network: Network | None = None, places: list[int] | None = None
) -> dict[str, float]:
    """Rank 0's median step, its last loss, and on a network the bytes that its host sends in a step."""

    def measure() -> dict[str, float]:
        step = _make_step(engine, shape)
        seconds = []
        for _ in range(WARM_UP_STEPS + shape.timed_steps):
            dist.barrier()
            sent = bytes_sent() if network else 0
            begin = time.perf_counter()
            loss = step()
            seconds.append(time.perf_counter() - begin)
        dist.barrier()
        result = {"ms": 1e3 * statistics.median(seconds[WARM_UP_STEPS:]), "loss": loss.item()}
        return {**result, "bytes": bytes_sent() - sent} if network else result

    _import_what_optimizers_import()
    return run_ranks(measure, ranks, ENGINES[engine.partition(",")[0]], network=network, places=places)


def proportional_bytes(process: int) -> int:
    """Resident memory, with each shared page divided among the processes that map it."""
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{process}/smaps_rollup").read_text().split("\nPss:")[1].split()[0])
    return 0


def peak_memory(engine: str, shape: Shape, ranks: int, pause: float = 0) -> dict[str, float]:
    """The most that all ranks hold at once, in bytes: in all, and above what they held before the model was built.

    It also gives the median step, which sampling slows unless there is a `pause` of some seconds between samples.
    """
    started, sampled = FORK.Event(), FORK.Event()
    samples: list[int] = []

    def train() -> float:
        dist.barrier()
        started.set()
        sampled.wait(60)
        step = _make_step(engine, shape)
        seconds = [timeit.timeit(step, number=1) for _ in range(WARM_UP_STEPS + shape.timed_steps)]
        return 1e3 * statistics.median(seconds[WARM_UP_STEPS:])

    def sample(processes: list[int]) -> None:
        if started.is_set():
            samples.append(sum(map(proportional_bytes, processes)))
            sampled.set()
            time.sleep(pause)

    _import_what_optimizers_import()
    ms = run_ranks(train, ranks, ENGINES[engine], watch=sample)
    return {"ms": ms, "total": max(samples), "added": max(samples) - samples[0]}
