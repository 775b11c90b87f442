"""usage: train.py CHECKPOINT. A user's job, for an installed package."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

if torch.__version__ < "2.14":  # Older ones do not look for backends' entry points.
    import shoal

dist.init_process_group("shoal")

import shoal  # noqa: E402

assert Path(shoal.__file__).is_relative_to(sys.prefix)
assert Path(shoal.__file__).with_name("py.typed").exists()

model = nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 1))
for unit in (model[0], model):
    shoal.fully_shard(unit)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
inputs = torch.randn(64, 8)
losses = []
for _ in range(60):
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"Python: the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
assert losses[-1] < losses[0] / 5
shoal.save(sys.argv[1], model, optimizer)
dist.destroy_process_group()
