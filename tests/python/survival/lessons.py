"""A small training whose result depends on every part of a job's state, with and without protection."""

import copy
import hashlib
import os
import random
import signal

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import shoal

ROWS = 12  # Divides among any number of ranks here.
# Imports what each forked rank otherwise would.
torch.optim.SGD([nn.Parameter(torch.zeros(1))]), shoal.protect, shoal.fully_shard, shoal.AdamW


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Counter(nn.Module):
    """Replaces its buffer in every step, and has a parameter that only some steps use."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.rare, self.frozen = nn.Parameter(torch.ones(width)), nn.Parameter(torch.rand(width), requires_grad=False)

    def forward(self, x):
        self.calls = self.calls + 1
        return (x * self.rare if self.calls % 3 == 0 else x) + self.frozen / self.calls


def make_model(width=6):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(width, width + 2), nn.Tanh(), nn.Linear(width + 2, width)) for _ in range(2))
    return nn.Sequential(*blocks, Counter(width))


def shard(model, **options):
    for module in (model[0], model[1], model):
        shoal.fully_shard(module, **options)
    return model


def adamw(parameters):
    return shoal.AdamW(parameters, 0.01, eps=1e-3)


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def backward(model, step, share=0, shares=1):
    """On the same rows, however many ranks share them."""
    rows = torch.randn(ROWS, 6, generator=torch.Generator().manual_seed(step)).chunk(shares)[share]
    (model(rows) - rows.flip(1)).square().mean().backward()


def alone(steps, make_optimizer=adamw, between=lambda model: None):
    """The weights that one process gets."""
    model = make_model()
    optimizer = make_optimizer([each for each in model.parameters() if each.requires_grad])
    scheduler = schedule(optimizer)
    for step in range(steps):
        between(model)
        backward(model, step)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return weights_of(model)


def weights_of(model):
    return copy.deepcopy([whole(each).detach() for each in (*model.parameters(), *model.buffers())])


def seed(rank):
    torch.manual_seed(rank)
    random.seed(rank)
    numpy.random.seed(rank)


def noisy_backward(model, offset):
    """Draws from all three generators. Returns the next offset."""
    rows = torch.randn(2, model[0][0].in_features) * random.random() + float(numpy.random.rand())
    model(rows + offset % 7).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    return offset + random.randrange(5)


def bits_of(model, optimizer, scheduler, offset):
    """A digest of this rank's whole state."""
    tensors = [*model.parameters(), *model.buffers(), torch.get_rng_state()]
    tensors += [value for each in model.parameters() for _, value in sorted(optimizer.state.get(each, {}).items())]
    rest = sorted(scheduler.state_dict().items()), optimizer.param_groups[0]["lr"], offset, random.getstate()
    parts = [local(each).detach().numpy().tobytes() for each in tensors]
    return hashlib.sha256(b"".join([*parts, repr((rest, numpy.random.rand(), dist.get_rank())).encode()])).hexdigest()
