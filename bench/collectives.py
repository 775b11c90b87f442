"""Times all-reduce, all-gather and reduce-scatter of float32: through torch.distributed, and natively beside MPI."""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ranks import run_ranks

# isort: split
import torch
import torch.distributed as dist

OPS = ("all_reduce", "all_gather", "reduce_scatter")
SIZES = (8, 1 << 12, 1 << 16, 1 << 20, 1 << 24, 1 << 26)
# For each contender, microseconds by "op bytes".
Times = dict[str, dict[str, float]]

_HERE = Path(__file__).resolve().parent
_ROUNDS = 5
_LAUNCHES = 3


def _checked_call(op: str, size: int, group: dist.ProcessGroup, buffers: torch.Tensor) -> Callable[[], object]:
    """Returns the call to time, having seen it give the right result."""
    rank, ranks = group.rank(), group.size()
    source, target = buffers
    block = len(source) // ranks
    pattern = torch.arange(len(source)).remainder(251).float()
    source.copy_(pattern + rank)
    target.copy_(source)
    total = pattern * ranks + sum(range(ranks))
    call: Callable[[], object]
    if op == "all_reduce":
        call, want = partial(dist.all_reduce, target, group=group), total
    elif op == "all_gather":
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        call = partial(gather, target, source[:block], group=group)
        want = torch.cat([pattern[:block] + other for other in range(ranks)])
    else:
        scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        call, want = partial(scatter, target[:block], source, group=group), total.chunk(ranks)[rank]
    call()
    if not torch.equal(target[: len(want)], want):
        raise AssertionError(f"{op} of {size} bytes is wrong on {dist.get_backend(group)}")
    target.zero_()  # Repeated sums of anything else would overflow.
    return call


def through_torch(ranks: int, transport: str) -> Times:
    """Gloo and Shoal take turns in one job, so that the machine's noise falls on both."""

    def measure() -> Times:
        os.environ["SHOAL_TRANSPORT"] = transport
        groups: dict[str, Any] = {name: dist.new_group(backend=name.lower()) for name in ("Gloo", "Shoal")}
        times: Times = defaultdict(dict)
        for size in SIZES:
            buffers = torch.empty(2, max(size // 4 // ranks, 1) * ranks)
            repeats = min(max((8 << 20) // size, 1), 40)
            for op in OPS:
                calls = {name: _checked_call(op, size, group, buffers) for name, group in groups.items()}
                samples = defaultdict(list)
                for name in list(groups) * _ROUNDS:
                    call = calls[name]
                    call()
                    dist.barrier(groups[name])
                    begin = time.perf_counter()
                    for _ in range(repeats):
                        call()
                    samples[name].append((time.perf_counter() - begin) * 1e6 / repeats)
                for name in groups:
                    times[name][f"{op} {size}"] = statistics.median(samples[name])
        return dict(times)

    return run_ranks(measure, ranks, "gloo")


def find_mpis() -> list[Path]:
    """Open MPI and MPICH from conda-forge where a client for it is at hand, or else the MPI on the path."""
    client = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if client is None:
        return [Path(wrapper).parents[1] for wrapper in [shutil.which("mpicc")] if wrapper]
    prefixes = [_HERE.parent / ".deps" / name for name in ("openmpi", "mpich")]
    for prefix in prefixes:
        if not (prefix / "bin/mpicc").exists():
            subprocess.run([client, "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", prefix.name], check=True)
    return prefixes


def natively(ranks: int, mpis: list[Path]) -> Times:
    """`shoal bench` and each MPI take turns, and a cell is the median over their launches."""
    shoal_bench = ["shoal", "run", "-n", str(ranks), "shoal", "bench", "--json"]
    commands = {"Shoal": shoal_bench, "Shoal, group memory": [*shoal_bench, "--memory", "group"]}
    allow = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_CC": "cc", "MPICH_CC": "cc"}
    output_of = partial(subprocess.check_output, env={**os.environ, **allow}, text=True, timeout=600)
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        for number, prefix in enumerate(mpis):
            program, launcher = f"{folder}/mpi{number}", str(prefix / "bin/mpirun")
            output_of(
                [prefix / "bin/mpicc", "-O2", _HERE / "mpi_times.c", "-o", program, f"-Wl,-rpath,{prefix / 'lib'}"]
            )
            name = "Open MPI" if "Open MPI" in output_of([launcher, "--version"]) else "MPICH"
            commands[name] = [launcher, "-n", str(ranks), program]
        for name in list(commands) * _LAUNCHES:
            for row in json.loads(output_of(commands[name])):
                samples[name][f"{row['op']} {row['bytes']}"].append(row["us"])
    return {name: {cell: statistics.median(us) for cell, us in cells.items()} for name, cells in samples.items()}
