"""Forks the ranks of a measurement. Import it before torch, whose thread count it sets."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

if "torch" in sys.modules:
    raise ImportError("Import ranks before torch, or each rank would compute on every core.")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # The store warns that namespaces have no host names.

import torch.distributed as dist

import shoal  # noqa: F401
from namespaces import Network

Result = TypeVar("Result")
FORK = multiprocessing.get_context("fork")
_DEADLINE_SECONDS = 1800


def run_jobs(
    jobs: Sequence[tuple[Callable[[], Result], str]],
    size: int,
    *,
    network: Network | None = None,
    places: list[int] | None = None,
    watch: Callable[[list[int]], None] | None = None,
) -> list[Result]:
    """Starts all jobs at once, each a body and its backend, and returns what each body gives on its rank 0.

    `watch` is called every 10 ms with the ranks' process ids. `places` has each rank's host in `network`. By default
    the hosts take turns.
    """
    pipes = [FORK.Pipe(duplex=False) for _ in jobs]

    def be_rank(job: int, rank: int, folder: str) -> None:
        body, backend = jobs[job]
        meeting_point = Path(folder, f"store{job}").as_uri()
        if network is not None:
            network.enter(places[rank] if places else rank % network.hosts)
            meeting_point = "env://"
        dist.init_process_group(backend, meeting_point, rank=rank, world_size=size)
        result = body()
        dist.barrier()
        dist.destroy_process_group()
        if rank == 0:
            pipes[job][1].send(result)

    deadline = time.monotonic() + _DEADLINE_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        ranks = [(job, rank, folder) for job in range(len(jobs)) for rank in range(size)]
        processes = [FORK.Process(target=be_rank, args=each, daemon=True) for each in ranks]
        for process in processes:
            process.start()
        while running := [process for process in processes if process.is_alive()]:
            if time.monotonic() > deadline or any(process.exitcode for process in processes):
                break
            if watch is not None:
                watch([process.pid for process in running if process.pid])
            multiprocessing.connection.wait([process.sentinel for process in running], 0.01 if watch else 5)
    codes = [process.exitcode for process in processes]
    if codes != [0] * len(processes):
        sys.exit(f"The ranks did not all succeed. Their exit codes: {codes}")
    return [receiver.recv() for receiver, _ in pipes]


def run_ranks(body: Callable[[], Result], size: int, backend: str, **options: Any) -> Result:
    """Runs one job, with the options of `run_jobs`."""
    return run_jobs([(body, backend)], size, **options)[0]


class Turns:
    """Lets jobs run one after another in a ring, while the others sleep. Make it before they start."""

    def __init__(self, jobs: int, size: int) -> None:
        self._gates = [FORK.Semaphore(0 if job else size) for job in range(jobs)]

    @contextlib.contextmanager
    def take(self, job: int) -> Iterator[None]:
        """All ranks of the job enter together."""
        self._gates[job].acquire()
        dist.barrier()
        yield
        dist.barrier()
        self._gates[(job + 1) % len(self._gates)].release()
