"""Trains a step, waits for the file `go` in the folder that it is given, and trains on. usage: FOLDER plain|survive"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

folder = Path(sys.argv[1])


def train():
    dist.init_process_group("shoal", "env://" if "RANK" in os.environ else "shoal://")
    rank, size = dist.get_rank(), dist.get_world_size()
    for step in range(2):
        dist.all_reduce(total := torch.ones(100_000))
        assert (total == size).all()
        (folder / f"step{step}-rank{rank}").open("x").close()  # A second run of the function fails here.
        for _ in range(6000):
            if (folder / "go").exists():
                break
            time.sleep(0.05)
    dist.destroy_process_group()


# Where torch knows the launcher's variables, a program need not import Shoal.
if sys.argv[2] == "survive" or "RANK" not in os.environ:
    import shoal
(shoal.survive(train) if sys.argv[2] == "survive" else train)()
