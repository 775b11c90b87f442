"""Endless, seeded work in which every result is checked. Each `next` is one step."""

import copy
import itertools
import random
import re
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shoal

RATE = 0.05


def blamed(error):
    """The ranks that an error's first line names."""
    return {int(rank) for rank in re.findall(r"\brank (\d+)", str(error).splitlines()[0])}


def collectives(seed, counts=(1, 7, 300, 5000, 100_000), weights=None):
    """Mixed collectives, blocking and not. Values change with every call, so that stale data shows."""
    choices = random.Random(seed)
    rank, size = dist.get_rank(), dist.get_world_size()
    ranks = torch.arange(size).float()[:, None]
    for step in itertools.count():
        (count,) = choices.choices(counts, weights)
        kind, root, later = choices.randrange(7), choices.randrange(size), choices.random() < 0.2
        base = float(step % 1000)
        got = mine = torch.full((size, count), base + rank)
        total = base * size + size * (size - 1) / 2
        if kind == 0:
            work, want = dist.all_reduce(mine, async_op=later), total
        elif kind == 1:
            work, want = dist.all_reduce(mine, dist.ReduceOp.MAX, async_op=later), base + size - 1
        elif kind == 2:
            work, want = dist.broadcast(mine, root, async_op=later), base + root
        elif kind == 3:
            got = torch.zeros(size, count)
            work, want = dist.all_gather(list(got), mine[0], async_op=later), base + ranks
        elif kind == 4:
            got = torch.zeros(count)
            work, want = dist.reduce_scatter(got, list(mine), async_op=later), total
        elif kind == 5:
            got = torch.zeros(size, count)
            work, want = dist.all_to_all_single(got, mine, async_op=later), base + ranks
        else:
            work, want = dist.barrier(async_op=later), base + rank
        if later:
            work.wait()
        assert (got == want).all(), f"step {step}, of kind {kind} and count {count}, gave a wrong result"
        yield


def training(seed, stock_optimizer=False):
    """Sharded training, whose loss must be that of one process on all ranks' batches.

    DTensor's dispatch takes a new process most of a second to warm up, so by default the step goes around it.
    """
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(9, 31), nn.Tanh(), nn.Linear(31, 17), nn.Tanh(), nn.Linear(17, 9))
    reference = copy.deepcopy(model)
    mesh = init_device_mesh("cpu", (size,))
    for unit in (model[0], model[2], model):
        shoal.fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for step in itertools.count():
        batches = torch.randn(size, 4, 9)
        loss = (model(batches[rank]) - batches[rank]).square().mean()
        losses = (reference(batches) - batches).square().mean((1, 2))
        assert abs(loss.item() - losses[rank].item()) < 1e-4, f"step {step} gave a wrong loss"
        loss.backward()
        losses.mean().backward()
        if stock_optimizer:
            optimizer.step()
        with torch.no_grad():
            for whole, shard in zip(reference.parameters(), model.parameters()):
                whole -= RATE * whole.grad
                if not stock_optimizer:
                    shard.to_local().sub_(RATE * shard.grad.to_local())
                whole.grad = shard.grad = None
        yield


def with_a_straggler(workload, seed):
    """Before each step one rank, drawn at random, pauses for up to 10 ms."""
    choices = random.Random(seed)
    while True:
        late, pause = choices.randrange(dist.get_world_size()), choices.random() ** 2 / 100
        if late == dist.get_rank():
            time.sleep(pause)
        yield next(workload)


def advance(workload, steps):
    for _ in range(steps):
        next(workload)
