"""Measures Shoal beside Gloo, MPI, DDP and FSDP2, prints the ratios, and redraws the plots. Run nothing else meanwhile.

Sections that are not run keep their earlier results.
"""

import argparse
import functools
import json
import math
import os
import platform
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import collectives
import survival
import switch
import tensor_parallel
import training

# isort: split
import torch

import plots
from namespaces import UnavailableError, network
from training import ALONE, SHAPES, Shape

Results = dict[str, Any]
MIB = 1 << 20
LAUNCHES = 5
# Float32 weights, gradients and AdamW's two moments.
BYTES_PER_PARAMETER = 16


def print_table(heading: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    names = list(heading)
    for row in (names, ["---"] * len(names), *rows):
        print("|", " | ".join(f"{value:.2f}" if isinstance(value, float) else str(value) for value in row), "|")
    print(flush=True)


def print_cells(times: collectives.Times) -> None:
    columns = times.values()
    print_table(["microseconds", *times], ([cell, *(column[cell] for column in columns)] for cell in times["Shoal"]))


def print_speedup(what: str, theirs: dict[str, float], ours: dict[str, float]) -> None:
    ratios = {cell: theirs[cell] / ours[cell] for cell in ours}
    worst = min(ratios, key=ratios.__getitem__)
    print(f"{what}: geometric mean {geometric_mean(ratios.values()):.2f}, worst {ratios[worst]:.2f} ({worst})\n")


def beside_gloo(jobs: list[tuple[int, str]]) -> Results:
    results = {}
    for ranks, transport in jobs:
        name = f"{ranks} ranks, {'TCP' if transport == 'tcp' else 'shared memory'}"
        results[name] = times = collectives.through_torch(ranks, transport)
        print_cells(times)
        print_speedup(f"Times faster than Gloo at {name}", times["Gloo"], times["Shoal"])
    return results


def beside_mpi(prefixes: list[Path]) -> Results:
    times = collectives.natively(2, prefixes or collectives.find_mpis())
    print_cells(times)
    mpis = [cells for name, cells in times.items() if not name.startswith("Shoal")]
    if not mpis:
        print("No MPI was found. Name one with --mpi.\n")
        return times
    fastest = {cell: min(mpi[cell] for mpi in mpis) for cell in times["Shoal"]}
    large = {cell: us for cell, us in times["Shoal, group memory"].items() if int(cell.split()[1]) >= MIB}
    print_speedup("Times faster than the faster MPI", fastest, times["Shoal"])
    print_speedup("The same on group memory, from 1 MiB", fastest, large)
    return times


def check_losses(runs: Results) -> None:
    losses = {engine: run["loss"] for engine, run in runs.items() if engine != ALONE}
    if not math.isclose(min(losses.values()), max(losses.values()), rel_tol=1e-3, abs_tol=1e-4):
        raise AssertionError(f"The engines' losses differ: {losses}")


def steps() -> Results:
    results = {}
    for name, shape in SHAPES.items():
        results[name] = runs = {engine: training.step_time(engine, shape, 2) for engine in training.ENGINES}
        check_losses(runs)
        print_table(
            [name, "ms", "times faster than FSDP2 on Gloo", "time over no communication"],
            ([e, r["ms"], runs["FSDP2 on Gloo"]["ms"] / r["ms"], r["ms"] / runs[ALONE]["ms"]] for e, r in runs.items()),
        )
    return results


def launches(title: str, measure: Callable[[], dict[str, float]]) -> Results:
    """Medians and ranges over several launches. The first time of each is the baseline for its ratios."""
    times = [measure() for _ in range(LAUNCHES)]
    results = {}
    for name in times[0]:
        ratios = [next(iter(each.values())) / each[name] for each in times]
        results[name] = {"time": median(each[name] for each in times), "ratio": median(ratios)}
        results[name] |= {"least": min(ratios), "most": max(ratios)}
    print_table([title, "time", "times faster", "from", "to"], ([name, *row.values()] for name, row in results.items()))
    return results


def tensor_parallel_steps() -> dict[str, float]:
    runs = {engine: tensor_parallel.step_time(engine) for engine in tensor_parallel.COMPARED}
    check_losses(runs)
    return {engine: run["ms"] for engine, run in runs.items()}


def fine_tunes() -> Results:
    return {str(n): launches(f"{n} sequences, s", functools.partial(switch.fine_tune, n)) for n in switch.BATCHES}


def medians(title: str, measure: Callable[[], dict[str, float]]) -> Results:
    runs = [measure() for _ in range(LAUNCHES)]
    results = {key: [pick([each[key] for each in runs]) for pick in (median, min, max)] for key in runs[0]}
    print_table([title, "median", "from", "to"], ([key, *row] for key, row in results.items()))
    return results


def protection() -> Results:
    results = {name: medians(name, functools.partial(survival.cost, name)) for name in survival.OPTIMIZERS}
    with network(2) as hosts:
        return results | {"redundancy": medians("redundancy=10", lambda: survival.cost("shoal.AdamW", 10, hosts))}


def kills() -> Results:
    curves = []

    def share_of_steps() -> dict[str, float]:
        curves.append(survival.progress())
        steps = {name: max((number for _, number in curve), default=0) for name, curve in curves[-1].items()}
        return {name: count / steps["Undisturbed"] for name, count in steps.items()}

    return {"shares": medians("share of the steps", share_of_steps), "curves": curves[-1]}


def memory() -> Results:
    least = BYTES_PER_PARAMETER * SHAPES["wide"].parameters()
    engines = ("DDP on Gloo", "FSDP2 on Gloo", "Shoal, gathered", "Shoal")
    results = {
        f"{ranks} ranks": {e: training.peak_memory(e, SHAPES["wide"], ranks)["added"] / MIB for e in engines}
        for ranks in (2, 4)
    }
    print_table(
        ["wide", "engine", "MiB", "over 16 bytes per parameter"],
        ([job, e, round(mib), mib * MIB / least] for job, peaks in results.items() for e, mib in peaks.items()),
    )
    return results


def scale() -> Results:
    """Four ranks. It needs 16 GiB."""
    results = {}
    for width in (640, 2048):
        shape = Shape(layers=14, width=width, sequences=1, tokens=64, timed_steps=3)
        results[str(shape.parameters())] = training.peak_memory("Shoal", shape, 4, pause=width / 1000)
    print_table(
        ["parameters", "ms", "ns per parameter", "peak GiB in all", "added bytes per parameter"],
        ([n, r["ms"], r["ms"] * 1e6 / int(n), r["total"] / 2**30, r["added"] / int(n)] for n, r in results.items()),
    )
    return results


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, torch {torch.__version__}"


def main() -> None:
    sections: dict[str, Callable[[], Results]] = {
        "gloo": lambda: beside_gloo([(2, "auto"), (2, "tcp")]),
        "crowded": lambda: beside_gloo([(4, "auto"), (8, "auto")]),
        "mpi": lambda: beside_mpi(options.mpi),
        "steps": steps,
        "tensor": lambda: launches("deep, 2 by 2, ms", tensor_parallel_steps),
        "trainer": fine_tunes,
        "decoding": lambda: launches("ms for each token", switch.decode),
        "pause": lambda: medians("seconds from a kill", survival.pause),
        "protection": protection,
        "kills": kills,
        "memory": memory,
        "scale": scale,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; by default all")
    parser.add_argument("--mpi", type=Path, action="append", default=[], help="a folder that holds bin/mpicc")
    parser.add_argument("--output", type=Path, default=Path(__file__).resolve().parents[1] / "docs/plots")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")

    options.output.mkdir(parents=True, exist_ok=True)
    record = options.output / "results.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    for name in options.sections or sections:
        print(f"## {name}\n", flush=True)
        try:
            results[name] = sections[name]()
            results.setdefault("machines", {})[name] = describe_machine()
        except UnavailableError as error:
            print(f"Skipped: {error}\n")
        rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
        record.write_text(json.dumps(rounded, indent=1) + "\n")
    plots.draw(results, options.output)


if __name__ == "__main__":
    main()
