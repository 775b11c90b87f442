"""Trains the wide GPT as one of torchft's two replicas until it is stopped, and logs each step that it commits.

usage: torchft_job.py FOLDER REPLICA, with TORCHFT_LIGHTHOUSE set
"""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torch.nn import functional

from architectures import SHAPES, VOCABULARY, Gpt

SHAPE = SHAPES["wide"]


def train(folder: Path, replica: str) -> None:
    model = Gpt(SHAPE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    parts: list[Any] = [model, optimizer]

    def load(states: list[Any]) -> None:
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    place = {"rank": 0, "world_size": 1, "store_addr": "127.0.0.1", "store_port": store.port, "hostname": "127.0.0.1"}
    group = torchft.ProcessGroupGloo(timedelta(seconds=10))
    manager = torchft.Manager(
        group, load, lambda: [part.state_dict() for part in parts], 1, replica_id=replica, **place
    )
    # With torchft 0.2's own DistributedDataParallel the survivor fails an assertion, and all progress is lost.
    sizes = [parameter.numel() for parameter in model.parameters()]
    gradients, stepper = torch.zeros(sum(sizes)), torchft.Optimizer(manager, optimizer)
    for parameter, gradient in zip(model.parameters(), gradients.split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)
    (folder / f"process-{replica}").write_text(str(os.getpid()))
    for _ in range(10**6):
        began, text = time.monotonic(), torch.randint(VOCABULARY, (SHAPE.sequences, SHAPE.tokens + 1))
        stepper.zero_grad(set_to_none=False)
        functional.cross_entropy(model(text[:, :-1]).flatten(end_dim=1), text[:, 1:].flatten()).backward()
        manager.allreduce(gradients).wait()
        stepper.step()
        # A step that one replica makes alone has half the data. The log begins once both are there.
        if (folder / "log").stat().st_size or manager.num_participants() == 2:
            with (folder / "log").open("a") as log:
                log.write(f"{manager.batches_committed() / 2} {began} {time.monotonic()}\n")


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2])
