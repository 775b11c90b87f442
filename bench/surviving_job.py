"""Trains the wide GPT from the meta device until it is stopped, and logs when each step begins and ends.

usage: surviving_job.py FOLDER memory|shrinking|checkpoints STEPS_BETWEEN_CHECKPOINTS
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
STEPS_BETWEEN_CHECKPOINTS = int(sys.argv[3])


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
    for step in (each + 1 for each in (range(done, 10**6) if run is None else run.steps(10**6))):
        began = time.monotonic()
        text = torch.randint(VOCABULARY, (SHAPE.sequences, SHAPE.tokens + 1))
        functional.cross_entropy(model(text[:, :-1]).flatten(end_dim=1), text[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if run is None and STEPS_BETWEEN_CHECKPOINTS and step % STEPS_BETWEEN_CHECKPOINTS == 0:
            shoal.async_save(folder / "run", model, optimizer, {"step": step})
        if dist.get_rank() == 0:
            with (folder / "log").open("a") as log:
                log.write(f"{step} {began} {time.monotonic()}\n")


if __name__ == "__main__":
    if sys.argv[2] != "checkpoints":
        shoal.survive(train)(Path(sys.argv[1]), in_memory=True)
    else:
        train(Path(sys.argv[1]), in_memory=False)
