"""A training step between network namespaces, over the least that compute and the links allow. It needs root.

A case such as deep:2+2:hybrid gives the model's shape, each host's number of ranks, and how the model is spread.
"""

import argparse
import statistics
from dataclasses import replace

import training

# isort: split
import architectures
from links import PAYLOAD
from namespaces import network

CASES = ["deep:1+1+1", "deep:2+2", "deep:2+2:hybrid", "deep:1+1+1:replicated", "batch:1+1"]


def measure(case: str, megabits: int, launches: int) -> tuple[float, float, float]:
    """The step's milliseconds, those over the bound, and the bytes that a host sends over the least."""
    name, layout, *strategy = case.split(":")
    shape = replace(architectures.SHAPES[name], timed_steps=3)
    places = [host for host, count in enumerate(layout.split("+")) for _ in range(int(count))]
    count = places[-1] + 1
    least_bytes = 2 * 4 * shape.parameters() * (count - 1) / count
    wire_ms = 8e-3 * least_bytes / megabits / PAYLOAD
    runs: list[dict[str, float]] = []
    alone: list[float] = []
    with network(count, megabits=megabits) as hosts:
        for _ in range(launches):
            runs.append(training.step_across_hosts(", ".join(["Shoal", *strategy]), shape, hosts, places))
            # Compute that is far from being the bound need not be measured again.
            if not alone or 2 * alone[0] > wire_ms:
                alone.append(training.step_across_hosts(training.ALONE, shape, hosts, places)["ms"])
    ms, sent = (statistics.median(run[key] for run in runs) for key in ("ms", "bytes"))
    return ms, ms / max(wire_ms, statistics.median(alone)), sent / least_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--megabits", type=int, default=400)
    parser.add_argument("--launches", type=int, default=5, help="a cell is the median over these")
    options = parser.parse_args()
    print("| case | ms | time over the bound | bytes over the least |\n|---|---|---|---|")
    for case in options.cases:
        ms, time, sent = measure(case, options.megabits, options.launches)
        print(f"| {case} | {ms:.0f} | {time:.2f} | {sent:.2f} |", flush=True)


if __name__ == "__main__":
    main()
