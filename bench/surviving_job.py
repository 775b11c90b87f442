"""Trains the wide GPT from the meta device until it is stopped, and logs when each step begins and ends.

usage: surviving_job.py FOLDER memory|checkpoints|nothing
"""

import contextlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional

import shoal
from architectures import SHAPES, VOCABULARY, Gpt

SHAPE = SHAPES["wide"]
STEPS_BETWEEN_CHECKPOINTS = 25


def train(folder: Path, *, in_memory: bool) -> None:
    dist.init_process_group("shoal", None if in_memory else "shoal://")
    with torch.device("meta"):
        model = Gpt(SHAPE)
    for unit in (*model.layers, model):
        shoal.fully_shard(unit)
    optimizer, done = shoal.AdamW(model.parameters()), 0
    run = shoal.protect(model, optimizer) if in_memory else None
    if run is not None:
        done = run.steps_done
    else:
        with contextlib.suppress(FileNotFoundError):
            done = shoal.load(folder / "run", model, optimizer)["step"]
    if not done:
        torch.manual_seed(0)
        shoal.materialize(model)
    (folder / f"process-{dist.get_rank()}").write_text(str(os.getpid()))
    for step in range(done + 1, 10**6):
        began = time.monotonic()
        text = torch.randint(VOCABULARY, (SHAPE.sequences, SHAPE.tokens + 1))
        functional.cross_entropy(model(text[:, :-1]).flatten(end_dim=1), text[:, 1:].flatten()).backward()
        if run is not None:
            run.step()
        else:
            optimizer.step()
            optimizer.zero_grad()
            if step % STEPS_BETWEEN_CHECKPOINTS == 0 and sys.argv[2] == "checkpoints":
                shoal.async_save(folder / "run", model, optimizer, {"step": step})
        if dist.get_rank() == 0:
            with (folder / "log").open("a") as log:
                log.write(f"{step} {began} {time.monotonic()}\n")


if __name__ == "__main__":
    if sys.argv[2] == "memory":
        shoal.survive(train)(Path(sys.argv[1]), in_memory=True)
    else:
        train(Path(sys.argv[1]), in_memory=False)
