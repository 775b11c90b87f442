"""Random models, units, strategies and world sizes against one process. FSDP_TEST_SEEDS=A:B runs other seeds."""

import os
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import MODES, WIDTH, Block, Twins, cpu_mesh, hybrid_mesh, one_backward, run

import shoal

MODELS_PER_JOB = 5


class Tree(nn.Module):
    """Runs its children in an order that may repeat and skip them."""

    def __init__(self, rng, depth, layers):
        super().__init__()
        self.parts = nn.ModuleList(random_module(rng, depth - 1, layers) for _ in range(rng.randint(1, 3)))
        self.order = [rng.randrange(len(self.parts)) for _ in range(rng.randint(1, 3))]
        self.gain = nn.Parameter(torch.full(rng.choice([(), (1,), (WIDTH,)]), 0.5))
        self.recompute = rng.random() < 0.25

    def forward(self, x):
        for index in self.order:
            part = self.parts[index]
            x = torch.tanh(checkpoint(part, x, use_reentrant=False) if self.recompute else part(x))
        return x * self.gain + x


def random_module(rng, depth, layers):
    if depth > 0 and rng.random() < 0.7:
        return Tree(rng, depth, layers)
    if rng.random() < 0.4:
        return Block(hidden=rng.randint(1, 9))
    layers.append(nn.Linear(WIDTH, WIDTH, bias=rng.random() < 0.5))
    if rng.random() < 0.25:
        layers[-1].weight = rng.choice(layers).weight
    return layers[-1]


def shard_at_random(model, rng, size):
    replicas = rng.choice([n for n in range(1, size + 1) if size % n == 0])
    shards = size // replicas
    common = {"mesh": hybrid_mesh(replicas) if replicas > 1 else cpu_mesh(), "limit_all_gathers": rng.random() < 0.7}
    for module in reversed(list(model.modules())):
        if module is not model and (isinstance(module, nn.ModuleList) or rng.random() < 0.5):
            continue
        if rng.random() < 0.15:
            shoal.replicate(module, **common)
            continue
        shoal.fully_shard(
            module,
            reshard_after_forward=rng.choice([None, True, False, 2 if shards == 4 else None]),
            forward_prefetch=rng.random() < 0.5,
            backward_prefetch=rng.choice(["pre", "post", None]),
            mp_policy=shoal.MixedPrecisionPolicy(reduce_dtype=rng.choice([None, torch.float64])),
            shared_weights=rng.choice([None, None, None, False]),
            **common,
        )


def train_at_random(seed, size):
    rng = random.Random(seed)
    model = Tree(rng, 3, [])
    for parameter in model.parameters():
        parameter.requires_grad_(parameter is model.gain or rng.random() < 0.8)
    syncs = [rng.random() < 0.5 for _ in range(rng.randint(0, 2))] + [True]

    def work(model, rank, step):
        for micro, sync in enumerate(syncs):
            if isinstance(model, shoal.FSDPModule):
                model.set_requires_gradient_sync(sync)
            one_backward(model, rank, 10 * step + micro)

    Twins(model, shard_at_random, rng=rng, size=size, tolerance=2e-4).train(work, steps=2)


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("FSDP_TEST_SEEDS", "0:12").split(":"))))
def test_random_models_match_one_process(seed):
    size = 1 + seed % 4

    def body():
        for index in range(MODELS_PER_JOB):
            train_at_random(seed * MODELS_PER_JOB + index, size)

    run(body, MODES[seed % 3], size)
