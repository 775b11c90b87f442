"""The small training job that the checkpoint tests share."""

from pathlib import Path

import torch
import torch._dynamo  # An optimizer imports it, which would otherwise happen anew in every forked rank.
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard as stock_fully_shard
from torch.distributed.tensor import DTensor

import shoal

REPOSITORY = Path(__file__).parents[3]
PROGRAMS = Path(shoal.__file__).parents[2] / "bin"


class Net(nn.Module):
    """Sizes that divide unevenly, a layer with fewer rows than there are ranks, a tied weight and a buffer."""

    def __init__(self, dropout=0.0, width=7):
        super().__init__()
        self.first = nn.Linear(5, width)
        self.middle = nn.Linear(width, width)
        self.again = nn.Linear(width, width)
        self.again.weight = self.middle.weight
        self.dropout = nn.Dropout(dropout)
        self.last = nn.Linear(width, 1)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += x.sum()
        return self.last(self.dropout(self.again(self.middle(self.first(x).tanh()).tanh())))


def spread(model, strategy):
    if strategy == "plain":
        return model
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if strategy == "replicated":
        return shoal.replicate(model)
    options = {"use_orig_params": False} if strategy == "flat" else {}
    if strategy == "hybrid":
        options["mesh"] = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("copy", "shard"))
    for module in (model.first, model.last, model):
        (stock_fully_shard if strategy == "fsdp2" else shoal.fully_shard)(module, **options)
    return model


def make_job(strategy="sharded", seed=0, optimizer=torch.optim.AdamW, lr=0.02, **sizes):
    torch.manual_seed(seed)
    model = spread(Net(**sizes), strategy)
    return model, optimizer(model.parameters(), lr=lr)


def backward(model, step):
    """One global batch for each step, which any of the tests' world sizes divides."""
    batch = (torch.arange(300.0) * (step + 1)).sin().view(60, 5)
    if dist.is_initialized():
        batch = batch.chunk(dist.get_world_size())[dist.get_rank()]
    (model(batch) - batch[:, :1]).square().mean().backward()


def train(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()
        model.zero_grad()


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def weights(model):
    state = getattr(model, "module", model).state_dict()
    return torch.cat([whole(state[name]).flatten() for name in sorted(state) if name != "seen"])
