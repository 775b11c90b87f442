"""A job for torchrun, whose rank 1 is killed in the middle of a step on the first attempt."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from checkpoint_jobs import make_job, train, weights

import shoal


def job(path, dies):
    model, optimizer = make_job(dropout=0.3)
    torch.manual_seed(dist.get_rank())
    try:
        first_step = shoal.load(path, model, optimizer)["step"]
    except FileNotFoundError:
        first_step = 0
    for step in range(first_step, 8):
        if dies and step == 5:
            model.last.register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        train(model, optimizer, [step])
        if step % 2:
            shoal.save(path, model, optimizer, {"step": step + 1})
    return first_step, weights(model)


if __name__ == "__main__":
    dist.init_process_group("shoal")
    folder = Path(sys.argv[1])
    end = job(folder / "run", dies=dist.get_rank() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    if dist.get_rank() == 0:
        torch.save(end, folder / "end.pt")
    dist.destroy_process_group()
