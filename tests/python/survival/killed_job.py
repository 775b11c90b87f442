"""A job whose ranks die at random moments. Usage: killed_job.py FOLDER STEPS KILLS OPTIMIZER IMMORTAL_RANK

A rank dies by a timer's signal, which ends it at any instruction. Each step adds a line to FOLDER/log. With
TEST_TURNS set, the loop is one of `run.steps`.
"""

import contextlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import lessons
import torch
import torch.distributed as dist

import shoal

WIDTH = 320  # The update then has many chunks.
OPTIMIZERS = {
    "shoal": lambda parameters: shoal.AdamW(parameters, 1e-3),
    "fused": lambda parameters: torch.optim.AdamW(parameters, 1e-3, fused=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 1e-2, momentum=0.9),
}


def build(kind):
    model = lessons.shard(lessons.make_model(WIDTH))
    optimizer = OPTIMIZERS[kind]([each for each in model.parameters() if each.requires_grad])
    lessons.seed(dist.get_rank())
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)


def undisturbed(kind, steps):
    """With none of Shoal's protection, and not its optimizer."""
    model, optimizer, scheduler = build("fused" if kind == "shoal" else kind)
    offset = 0
    for _ in range(steps):
        offset = lessons.noisy_backward(model, offset)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return lessons.bits_of(model, optimizer, scheduler, offset)


class Reaper:
    """Kill number N takes the file kill-N, so that each happens once."""

    def __init__(self, folder, kills, immortal):
        self.folder, self.kills, self.immortal, self.next = folder, kills, immortal, 0

    def visit(self, moment, steps_done, seconds):
        while (self.folder / f"kill-{self.next}").exists():
            self.next += 1
        chance = random.Random(self.next)
        aim = {3: "update", 7: "recovery"}.get(self.next % 10, "step")
        victim = chance.choice([rank for rank in range(dist.get_world_size()) if rank != self.immortal])
        is_due = aim == "recovery" or steps_done >= 2 * self.next
        is_doomed = signal.getitimer(signal.ITIMER_REAL)[0] > 0
        if self.next < self.kills and is_due and (aim, victim) == (moment, dist.get_rank()) and not is_doomed:
            with contextlib.suppress(FileExistsError):
                (self.folder / f"kill-{self.next}").touch(exist_ok=False)
                signal.setitimer(signal.ITIMER_REAL, 1e-6 + chance.random() * seconds)


def resources(process):
    files = list(Path(f"/proc/{process}/fd").iterdir())
    shared = 0
    for file in files:
        with contextlib.suppress(OSError):
            shared += 512 * file.stat().st_blocks * ("memfd" in str(file.readlink()))
    status = Path(f"/proc/{process}/status").read_text()
    private, threads = (int(status.split(key)[1].split()[0]) for key in ("RssAnon:", "Threads:"))
    return {"files": len(files), "threads": threads, "MiB": (shared + 1024 * private) >> 20}


@shoal.survive(tries=50)
def train(folder, steps, kind, reaper):
    began = time.perf_counter()
    dist.init_process_group("shoal")
    reaper.visit("recovery", 0, reaper.recovery)
    model, optimizer, scheduler = build(kind)
    run = shoal.protect(model, optimizer, scheduler)
    reaper.recovery, first = min(time.perf_counter() - began, 0.3), run.steps_done
    offset, step_time, update_time = run.extra.get("offset", 0), 0.01, 0.002
    for step in run.steps(steps) if os.environ.get("TEST_TURNS") else range(first, steps):
        began = time.perf_counter()
        reaper.visit("step", step, 1.5 * step_time)
        offset = lessons.noisy_backward(model, offset)
        reaper.visit("update", step, update_time)
        middle = time.perf_counter()
        run.step(extra={"offset": offset})
        step_time, update_time = (min(time.perf_counter() - since, 0.05) for since in (began, middle))
        with (folder / "log").open("a") as log:
            line = {"rank": dist.get_rank(), "step": step + 1, "first": first}
            if step == first and dist.get_rank() == reaper.immortal:
                line |= {"own": resources("self"), "launcher": resources(os.getppid())}
            log.write(json.dumps(line) + "\n")
    (folder / f"bits-{dist.get_rank()}").write_text(lessons.bits_of(model, optimizer, scheduler, offset))
    signal.setitimer(signal.ITIMER_REAL, 0)
    dist.destroy_process_group()


if __name__ == "__main__":
    plan = Reaper(Path(sys.argv[1]), int(sys.argv[3]), int(sys.argv[5]))
    plan.recovery = 0.1
    train(plan.folder, int(sys.argv[2]), sys.argv[4], plan)
