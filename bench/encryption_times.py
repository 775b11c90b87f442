"""What encryption costs between two network namespaces with no limit on their link, beside Gloo. It needs root.

One job has a group of each kind, and they take turns, so that a drift in the cores' speed falls on all.
"""

import argparse
import statistics
import time
from typing import Any

from ranks import run_ranks

# isort: split
import torch.distributed as dist

import shoal
from links import checked_call
from namespaces import network

LARGE = 12 << 20
CELLS = [
    ("all_reduce", 8),
    ("all_reduce", 4096),
    *((op, LARGE) for op in ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all")),
]
_ROUNDS = 9


def time_cells() -> list[tuple[float, ...]]:
    """For each cell, the seconds of a call that is encrypted, in the clear, and on Gloo."""
    groups: list[Any] = [dist.new_group(pg_options=shoal.Options(encrypt=encrypt)) for encrypt in (True, False)]
    groups.append(dist.new_group(backend="gloo"))
    rows = []
    for op, size in CELLS:
        calls = [checked_call(op, size, group) for group in groups]
        repeats = 3 if size == LARGE else 200
        samples: list[list[float]] = [[] for _ in groups]
        for _ in range(_ROUNDS):
            for call, times in zip(calls, samples, strict=True):
                dist.barrier()
                begin = time.perf_counter()
                for _ in range(repeats):
                    call()
                dist.barrier()
                times.append((time.perf_counter() - begin) / repeats)
        rows.append(tuple(map(statistics.median, samples)))
    return rows


def _spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=5, help="a cell is the median over these")
    options = parser.parse_args()
    with network(2) as hosts:
        launches = [run_ranks(time_cells, 2, "shoal", network=hosts) for _ in range(options.launches)]
    print("| call | bytes | us | time over that in the clear | times faster than Gloo |\n|---|---|---|---|---|")
    for (op, size), *rows in zip(CELLS, *launches, strict=True):
        microseconds = 1e6 * statistics.median(row[0] for row in rows)
        cost = _spread([encrypted / clear for encrypted, clear, _ in rows])
        gain = _spread([gloo / encrypted for encrypted, _, gloo in rows])
        print(f"| {op} | {size} | {microseconds:.0f} | {cost} | {gain} |")


if __name__ == "__main__":
    main()
