"""Times a training step, and takes the job's peak memory, under each way of spreading a model over ranks."""

import contextlib
import ctypes
import os
import statistics
import time
import timeit
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from ranks import FORK, Turns, run_jobs, run_ranks

# isort: split
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import shoal
from architectures import Built, Published, Workload
from namespaces import Network, bytes_sent

Step = Callable[[], Tensor]
WARM_UP_STEPS = 2
# The bound on time: each rank computes all gradients, and updates its share of the weights.
ALONE = "No communication"
# The bound on memory: one process has all ranks' batches.
SINGLE = "One process"
UNPATCHED = "Shoal, stock Adam"
IN_BACKWARD = "Shoal, step in backward"
# Each engine's backend.
ENGINES = {
    ALONE: "gloo",
    "DDP on Gloo": "gloo",
    "FSDP2 on Gloo": "gloo",
    "FSDP2 on Shoal": "shoal",
    UNPATCHED: "shoal",
    "Shoal, gathered": "shoal",
    "Shoal": "shoal",
}


class _UnknownAdamW(torch.optim.AdamW):
    """The engine patches only the classes that it knows, so this one steps DTensors as it does under FSDP2."""


def _backend(engine: str) -> str:
    return "shoal" if "Shoal" in engine else "gloo"


def _keep_freed_pages() -> None:
    """The engine avoids page faults, so the bound must not pay for them."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def _spread(engine: str, built: Built) -> nn.Module:
    if engine == "DDP on Gloo":
        return nn.parallel.DistributedDataParallel(built.model, gradient_as_bucket_view=True)
    if engine == ALONE:
        _keep_freed_pages()
    elif engine != SINGLE:
        os.environ["SHOAL_SHARED_WEIGHTS"] = "0" if engine == "Shoal, gathered" else ""
        fully_shard: Any = shoal.fully_shard if engine.startswith("Shoal") else fsdp.fully_shard
        if engine == "Shoal, replicated":
            fully_shard = shoal.replicate
        ranks = dist.get_world_size()
        mesh = init_device_mesh("cpu", (2, ranks // 2) if engine == "Shoal, hybrid" else (ranks,))
        for unit in (*built.units, built.model):
            fully_shard(unit, mesh=mesh)
    return built.model


def _make_step(engine: str, workload: Workload, ranks: int) -> Step:
    built = workload.build(ranks // dist.get_world_size())
    model = _spread(engine, built)
    whole = list(model.parameters())
    shares = [p.detach().flatten()[: p.numel() // ranks] for p in whole] if engine == ALONE else []
    optimizer = (_UnknownAdamW if engine == UNPATCHED else torch.optim.AdamW)(shares or whole, lr=1e-4, fused=True)

    def step() -> Tensor:
        loss = built.loss(model)
        if engine == IN_BACKWARD:
            shoal.backward_and_step(loss, optimizer)
            return loss
        loss.backward()
        for share, parameter in zip(shares, whole, strict=False):
            assert parameter.grad is not None
            share.grad = parameter.grad.flatten()[: len(share)]
            parameter.grad = None
        if workload.clips:
            nn.utils.clip_grad_norm_(shares or whole, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _import_everything(workload: Workload) -> None:
    """Before the fork, so that it counts as no engine's memory."""
    if isinstance(workload, Published):
        with torch.device("meta"):
            workload.make_model()
    torch.optim.AdamW([torch.zeros(1)])
    shoal.fully_shard  # noqa: B018


def time_in_turns(
    engines: Iterable[str], make_step: Callable[[str], Step], timed_steps: int, ranks: int
) -> dict[str, dict[str, float]]:
    """For each engine, rank 0's median step, and its loss in the first timed one.

    Each engine is a job of its own. They take turns step by step, so that a drift in the cores' speed falls on all.
    """
    names = list(engines)
    turns = Turns(len(names), ranks)

    def measure(job: int) -> dict[str, float]:
        step = make_step(names[job])
        seconds, losses = [], []
        for _ in range(WARM_UP_STEPS + timed_steps):
            with turns.take(job):
                begin = time.perf_counter()
                losses.append(step().item())
                seconds.append(time.perf_counter() - begin)
        with turns.take(job):  # No job ends while another is being timed.
            return {"ms": 1e3 * statistics.median(seconds[WARM_UP_STEPS:]), "loss": losses[WARM_UP_STEPS]}

    jobs = [(partial(measure, job), _backend(name)) for job, name in enumerate(names)]
    return dict(zip(names, run_jobs(jobs, ranks), strict=True))


def step_times(engines: Iterable[str], workload: Workload, ranks: int) -> dict[str, dict[str, float]]:
    _import_everything(workload)
    return time_in_turns(engines, partial(_make_step, workload=workload, ranks=ranks), workload.timed_steps, ranks)


def step_across_hosts(engine: str, workload: Workload, network: Network, places: list[int]) -> dict[str, float]:
    """Rank 0's median step, and the bytes that its host sends in one."""

    def measure() -> dict[str, float]:
        step = _make_step(engine, workload, len(places))
        seconds = []
        for _ in range(WARM_UP_STEPS + workload.timed_steps):
            dist.barrier()
            sent = bytes_sent()
            begin = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - begin)
        dist.barrier()
        return {"ms": 1e3 * statistics.median(seconds[WARM_UP_STEPS:]), "bytes": bytes_sent() - sent}

    _import_everything(workload)
    return run_ranks(measure, len(places), _backend(engine), network=network, places=places)


def proportional_bytes(process: int) -> int:
    """Resident memory, with each shared page divided among the processes that map it."""
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{process}/smaps_rollup").read_text().split("\nPss:")[1].split()[0])
    return 0


def peak_memory(engine: str, workload: Workload, ranks: int, pause: float = 0) -> dict[str, float]:
    """The most that all ranks hold at once, in bytes: in all, and above what they held before the model was built.

    It also gives the median step, which sampling slows unless there is a `pause` of some seconds between samples.
    """
    started, sampled = FORK.Event(), FORK.Event()
    samples: list[int] = []

    def train() -> float:
        dist.barrier()
        started.set()
        sampled.wait(60)
        step = _make_step(engine, workload, ranks)
        seconds = [timeit.timeit(step, number=1) for _ in range(WARM_UP_STEPS + workload.timed_steps)]
        return 1e3 * statistics.median(seconds[WARM_UP_STEPS:])

    def sample(processes: list[int]) -> None:
        if started.is_set():
            samples.append(sum(map(proportional_bytes, processes)))
            sampled.set()
            time.sleep(pause)

    _import_everything(workload)
    ms = run_ranks(train, 1 if engine == SINGLE else ranks, _backend(engine), watch=sample)
    return {"ms": ms, "total": max(samples), "added": max(samples) - samples[0]}
