"""The round trip of a small message between two ranks, beside a growing number of receives that nobody answers."""

import argparse
import statistics
import time
from functools import partial

from ranks import run_ranks

# isort: split
import torch
import torch.distributed as dist

_TRIPS = 500


def round_trip_us(idle: int) -> float:
    peer, token = 1 - dist.get_rank(), torch.zeros(1)
    standing = [dist.irecv(torch.zeros(1), peer, tag=tag) for tag in range(1, idle + 1)]
    dist.barrier()
    samples = []
    for _ in range(_TRIPS):
        begin = time.perf_counter()
        for call in (dist.send, dist.recv) if peer == 1 else (dist.recv, dist.send):
            call(token, peer)
        samples.append(time.perf_counter() - begin)
    answers = [dist.isend(token, peer, tag=tag) for tag in range(1, idle + 1)]
    for work in answers + standing:
        assert work is not None
        work.wait()
    return statistics.median(samples) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("idle", nargs="*", type=int, default=[0, 100, 10_000])
    parser.add_argument("--launches", type=int, default=5, help="a cell is the median over these")
    options = parser.parse_args()
    print("| idle receives | round trip, us |\n|---|---|")
    for idle in options.idle:
        samples = [run_ranks(partial(round_trip_us, idle), 2, "shoal") for _ in range(options.launches)]
        print(f"| {idle} | {statistics.median(samples):.0f} |", flush=True)


if __name__ == "__main__":
    main()
