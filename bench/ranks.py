"""Forks the ranks of a measurement. Import it before torch, whose thread count it sets."""

import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # The store warns that namespaces have no host names.

import torch.distributed as dist

import shoal  # noqa: F401
from namespaces import Network

Result = TypeVar("Result")
FORK = multiprocessing.get_context("fork")
_DEADLINE_SECONDS = 1800


def run_ranks(
    body: Callable[[], Result],
    size: int,
    backend: str,
    *,
    network: Network | None = None,
    places: list[int] | None = None,
    watch: Callable[[list[int]], None] | None = None,
) -> Result:
    """Returns what `body` gives on rank 0. `watch` is called every 10 ms with the ranks' process ids.

    `places` has each rank's host in `network`. By default the hosts take turns.
    """
    receiver, sender = FORK.Pipe(duplex=False)

    def be_rank(rank: int, meeting_point: str) -> None:
        if network is not None:
            network.enter(places[rank] if places else rank % network.hosts)
            meeting_point = "env://"
        dist.init_process_group(backend, meeting_point, rank=rank, world_size=size)
        result = body()
        dist.barrier()
        dist.destroy_process_group()
        if rank == 0:
            sender.send(result)

    deadline = time.monotonic() + _DEADLINE_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        processes = [FORK.Process(target=be_rank, args=(rank, store), daemon=True) for rank in range(size)]
        for process in processes:
            process.start()
        while running := [process for process in processes if process.is_alive()]:
            if time.monotonic() > deadline or any(process.exitcode for process in processes):
                break
            if watch is not None:
                watch([process.pid for process in running if process.pid])
            multiprocessing.connection.wait([process.sentinel for process in running], 0.01 if watch else 5)
    codes = [process.exitcode for process in processes]
    if codes != [0] * size:
        sys.exit(f"The ranks did not all succeed. Their exit codes: {codes}")
    result: Result = receiver.recv()
    return result
