"""Checks a cost model of the collectives between hosts against network namespaces, then projects it to many hosts.

It needs root, and `shoal` on the path. The formulas are those at the head of each file in src/comm/hosts/.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
CHUNK = 256 << 10
LAUNCHES = 5
OPS = ("all_reduce", "all_gather", "reduce_scatter")
# A rank's entry in the table that rank 0 sends to everyone at start-up, with a host name of 12 characters.
CARD_BYTES = 72


def wide_levels(hosts: int) -> list[int]:
    """The most branches at each level of the routes that spread the load evenly."""
    bits = hosts.bit_length() - 1
    if hosts <= 64:
        return [hosts]
    branches = []
    for levels in range(bits // 5 + 1, 0, -1):
        branches.append(1 << math.ceil(bits / levels))
        bits -= math.ceil(bits / levels)
    return [*branches[:-1], min(2 * branches[-1], math.ceil(hosts / math.prod(branches[:-1])) + 1)]


def levels_of(hosts: int) -> list[int]:
    """For a large call between equal hosts."""
    rounds = hosts.bit_length() - 1
    return [2] * rounds if hosts == 1 << rounds else wide_levels(hosts)


@dataclass(frozen=True)
class Link:
    hop_us: float
    us_per_byte: float

    def predict_us(self, op: str, size: int, hosts: int, ranks_per_host: int = 1) -> float:
        """Leaves out the time inside a host."""
        rounds = hosts.bit_length() - 1
        hops = rounds if hosts == 1 << rounds else rounds + 2
        phases = 2 if op == "all_reduce" else 1
        share = size - size // hosts
        if size <= CHUNK and hops * size <= phases * (rounds * CHUNK // 8 + share):
            return hops * (self.hop_us + size * self.us_per_byte)
        # The pipeline hides a hop's latency, but not its cost to the processor, so every message is counted as one.
        chunks = 2 if op == "all_reduce" and 4 < hosts <= 16 else min(max(hosts // 8, 4), 32)
        windows = math.ceil(size / (chunks * CHUNK * ranks_per_host))
        messages = phases * windows * sum(branches - 1 for branches in levels_of(hosts))
        return (hops + messages) * self.hop_us + phases * share * self.us_per_byte


def measure(hosts: int, sizes: list[int], megabits: int | None) -> dict[tuple[str, int], float]:
    command = [sys.executable, str(Path(__file__).with_name("namespaces.py")), f"--hosts={hosts}"]
    command += [f"--megabits={megabits}"] if megabits else []
    command += ["shoal", "bench", "--json", "--rounds=3", f"--sizes={','.join(map(str, sizes))}"]
    rows = [row for _ in range(LAUNCHES) for row in json.loads(subprocess.check_output(command, timeout=600))]
    return {
        (op, size): statistics.median(r["us"] for r in rows if r["op"] == op and abs(r["bytes"] - size) < 4 * hosts)
        for op in OPS
        for size in sizes
    }


def fit(size: int, megabits: int | None) -> Link:
    """From two hosts, which have a core each."""
    times = measure(2, [8, size], megabits)
    return Link(times["all_reduce", 8], times["all_reduce", size] / size)


def check(megabits: int, size: int) -> None:
    link = fit(size, megabits)
    print(f"Predicted and measured ms for {size // MIB} MiB, on links of {megabits} Mb/s, fitted at 2 hosts\n")
    print(f"| hosts | {' | '.join(OPS)} |\n|---|---|---|---|")
    for hosts in (3, 6, 8):
        times = measure(hosts, [size], megabits)
        cells = [f"{link.predict_us(op, size, hosts) / 1e3:.0f}, {times[op, size] / 1e3:.0f}" for op in OPS]
        print(f"| {hosts} | {' | '.join(cells)} |", flush=True)


def project(link: Link, ranks_per_host: int) -> None:
    gigabits = 8e-3 / link.us_per_byte
    print(f"\nProjected with {link.hop_us:.0f} us a hop, {gigabits:.0f} Gb/s and {ranks_per_host} ranks a host\n")
    print("| hosts | 8 B all-reduce | 256 MiB all-reduce | 256 MiB all-gather | data, control links | start-up table |")
    print("|---|---|---|---|---|---|")
    for hosts in (48, 64, 1000, 1024):
        ranks = hosts * ranks_per_host
        small = link.predict_us("all_reduce", 8, hosts, ranks_per_host)
        large = [link.predict_us(op, 256 * MIB, hosts, ranks_per_host) / 1e3 for op in OPS[:2]]
        distances = [1 << power for power in range((ranks - 1).bit_length())]
        control = len({step % ranks for distance in distances for step in (distance, -distance)})
        data = sum(branches - 1 for branches in levels_of(hosts))
        table_ms = ranks * ranks * CARD_BYTES * link.us_per_byte / 1e3
        print(
            f"| {hosts} | {small:.0f} us | {large[0]:.0f} ms | {large[1]:.0f} ms "
            f"| {data}, {control} | {table_ms:.0f} ms |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks-per-host", type=int, default=8)
    parser.add_argument("--megabits", type=int, default=1000, help="slow enough that the cores keep up with 8 hosts")
    options = parser.parse_args()
    check(options.megabits, 24 * MIB)
    project(fit(16 * MIB, None), options.ranks_per_host)


if __name__ == "__main__":
    main()
