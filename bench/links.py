"""Each call's time between network namespaces, over the least that their links allow. It needs root.

A layout such as 4+1+1 gives each host's number of ranks, and a plain number is that many hosts of one rank.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

from ranks import run_ranks

# isort: split
import torch
import torch.distributed as dist

from namespaces import network

# TCP's share of an Ethernet frame.
PAYLOAD = 1448 / 1514
OPS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "all_to_all")
_ROUNDS = 3
# The flat forms, which are Gloo's fastest.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def least_traffic(op: str, layout: list[int]) -> float:
    """What the busiest link must carry in one direction, in units of the whole buffer."""
    hosts, ranks = len(layout), sum(layout)
    if op == "all_reduce":
        return 2 * (hosts - 1) / hosts
    if op == "all_to_all":
        return max(count * (ranks - count) for count in layout) / ranks
    return 1 if op in ("broadcast", "reduce") else 1 - min(layout) / ranks


def checked_call(op: str, size: int, group: dist.ProcessGroup | None = None) -> Callable[[], object]:
    """Returns the call to time, having seen it give the right result."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    source = torch.full((ranks, size // 4 // ranks), rank + 1.0)
    target = source.clone()
    each, total = torch.arange(1.0, ranks + 1)[:, None], ranks * (ranks + 1) / 2
    cases: dict[str, tuple[Callable[..., object], torch.Tensor, torch.Tensor | float]] = {
        "all_reduce": (partial(dist.all_reduce, target), target, total),
        "all_gather": (partial(_all_gather, target.view(-1), source[0]), target, each),
        "reduce_scatter": (partial(_reduce_scatter, target[0], source.view(-1)), target[0], total),
        "broadcast": (partial(dist.broadcast, target, 0), target, 1.0),
        "reduce": (partial(dist.reduce, target, 0), target if rank == 0 else target[:0], total),
        "all_to_all": (partial(dist.all_to_all_single, target, source), target, each),
    }
    function, got, want = cases[op]
    call = partial(function, group=group)
    call()
    if not (got == want).all():
        raise AssertionError(f"{op} is wrong on rank {rank}")
    return call


def time_calls(ops: list[str], size: int) -> dict[str, float]:
    medians = {}
    for op in ops:
        call, samples = checked_call(op, size), []
        for _ in range(_ROUNDS):
            dist.barrier()
            begin = time.perf_counter()
            call()
            dist.barrier()
            samples.append(time.perf_counter() - begin)
        medians[op] = statistics.median(samples)
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=[*map(str, range(2, 17)), "2+2+2", "4+1+1", "3+2+2+1+1"])
    parser.add_argument("--backend", choices=["shoal", "gloo"], default="shoal")
    parser.add_argument("--megabits", type=int, default=400)
    parser.add_argument("--mebibytes", type=int, default=12)
    parser.add_argument("--launches", type=int, default=5, help="a cell is the median over these")
    parser.add_argument("--op", choices=OPS, action="append", dest="ops")
    options = parser.parse_args()
    ops, size = options.ops or list(OPS), options.mebibytes << 20
    whole_seconds = size / (options.megabits * 1e6 / 8 * PAYLOAD)
    print(f"| hosts | {' | '.join(ops)} |\n|---{'|---' * len(ops)}|")
    for name in options.layouts:
        layout = [int(count) for count in name.split("+")] if "+" in name else [1] * int(name)
        places = [host for host, count in enumerate(layout) for _ in range(count)]
        with network(len(layout), megabits=options.megabits) as hosts:
            launch = partial(run_ranks, partial(time_calls, ops, size), len(places), options.backend)
            runs = [launch(network=hosts, places=places) for _ in range(options.launches)]
        cells = [statistics.median(run[op] for run in runs) / least_traffic(op, layout) / whole_seconds for op in ops]
        print(f"| {name} | {' | '.join(f'{cell:.2f}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()
