"""Measures Shoal beside Gloo, MPI, DDP and FSDP2, prints the ratios, and redraws the plots. Run nothing else meanwhile.

Sections that are not run keep their earlier results.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import math
import os
import platform
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import collectives
import microbatches
import mpis
import survival
import switch
import tensor_parallel
import training

# isort: split
import torch

import plots
from architectures import MODELS, SHAPES, Shape, Workload
from namespaces import UnavailableError, network
from report import beside, launch, medians, print_table, spreads
from training import ALONE, IN_BACKWARD, SINGLE

Results = dict[str, Any]
MIB = 1 << 20
RIVALS = ("DDP on Gloo", "FSDP2 on Gloo")


def summarize(title: str, runs: list[collectives.Times], ours: str, theirs: list[str], least_bytes: int = 0) -> Results:
    """How many times faster `ours` is than the fastest of `theirs` in each cell."""
    ratios = [
        {
            cell: min(run[name][cell] for name in theirs) / us
            for cell, us in run[ours].items()
            if int(cell.split()[1]) >= least_bytes
        }
        for run in runs
    ]
    cells = medians(ratios)
    worst = min(cells, key=cells.__getitem__)
    return spreads(title, [{"geometric mean": geometric_mean(run.values()), worst: run[worst]} for run in ratios])


def cells_of(runs: list[collectives.Times]) -> collectives.Times:
    times = {name: medians([run[name] for run in runs]) for name in runs[0]}
    rows = ([cell, *(column[cell] for column in times.values())] for cell in times["Shoal"])
    print_table(["microseconds", *times], rows)
    return times


def beside_gloo(jobs: list[tuple[int, str]], calls: collectives.Calls = collectives.MAIN) -> Results:
    results = {}
    for ranks, transport in jobs:
        name = f"{ranks} ranks, {'TCP' if transport == 'tcp' else 'shared memory'}"
        runs = launch(functools.partial(collectives.through_torch, ranks, transport, calls))
        results[name] = {"us": cells_of(runs), "ratios": summarize(f"times Gloo, {name}", runs, "Shoal", ["Gloo"])}
    return results


def beside_mpi(prefixes: list[Path]) -> Results:
    with mpis.commands(prefixes or mpis.find(), 2) as commands:
        runs = launch(lambda: mpis.time_all(commands, collectives.MAIN.ops))
        trips = launch(lambda: mpis.time_all(commands, ["round_trip"]))
    results: Results = {"us": cells_of(runs), "round trips": cells_of(trips)}
    if others := [name for name in commands if not name.startswith("Shoal")]:
        results["ratios"] = summarize("times the fastest MPI", runs, "Shoal", others)
        results["group memory"] = summarize("on group memory, from 1 MiB", runs, "Shoal, group memory", others, MIB)
    else:
        print("No MPI was found. Name one with --mpi.\n")
    return results


def times_with_one_loss(runs: dict[str, dict[str, float]]) -> dict[str, float]:
    losses = {engine: run["loss"] for engine, run in runs.items() if engine != ALONE}
    # On any engine, ResNet turns one last bit of the gradients' norm into 0.1% of the third loss, and 6% of the sixth.
    if not math.isclose(min(losses.values()), max(losses.values()), rel_tol=3e-3):
        raise AssertionError(f"The engines' losses differ: {losses}")
    return {engine: run["ms"] for engine, run in runs.items()}


def steps(workloads: Mapping[str, Workload], engines: Iterable[str]) -> Results:
    results = {}
    for name, workload in workloads.items():
        runs = launch(functools.partial(training.step_times, engines, workload, 2))
        results[name] = beside(f"{name}, ms", [*map(times_with_one_loss, runs)], "Shoal", ALONE)
    return results


def tensor_parallel_steps() -> Results:
    return beside("deep, 2 by 2, ms", [*map(times_with_one_loss, launch(tensor_parallel.step_times))], "Shoal")


def fine_tunes() -> Results:
    runs = {count: launch(functools.partial(switch.fine_tune, count)) for count in switch.BATCHES}
    return {str(count): beside(f"{count} sequences, s", each, "Shoal") for count, each in runs.items()}


def protection() -> Results:
    return {name: spreads(name, launch(functools.partial(survival.cost, name))) for name in survival.OPTIMIZERS}


def redundancy() -> Results:
    with network(2) as hosts:
        return spreads("redundancy=10", launch(lambda: survival.cost("shoal.AdamW", 10, hosts)))


def kills() -> Results:
    saves, seeds = survival.best_interval(survival.SECONDS / survival.KILLS), itertools.count()
    print(f"The checkpoints are saved every {saves} steps.")
    runs = launch(lambda: survival.progress(next(seeds), saves))
    calm = [{name: way["undisturbed"] for name, way in run.items()} for run in runs]
    curves = [{name: way["curve"] for name, way in run.items()} for run in runs]
    killed = [{name: curve[-1][1] / survival.SECONDS for name, curve in run.items()} for run in curves]
    shares = [{name: rate / own[name] for name, rate in run.items()} for run, own in zip(killed, calm, strict=True)]
    middle = sorted(range(len(runs)), key=lambda index: shares[index]["Shoal"])[len(runs) // 2]
    return {
        "undisturbed": spreads("steps a second, undisturbed", calm),
        "killed": spreads("steps a second, killed", killed),
        "shares": spreads("killed over undisturbed", shares),
        "curves": curves[middle],
    }


def recovery_memory() -> Results:
    runs = {way: launch(functools.partial(survival.recovery_memory, way)) for way in ("memory", "shrinking")}
    return {way: beside(f"{way}, MiB", each, "training") for way, each in runs.items()}


def same_bits() -> Results:
    jobs = {f"{name}, {hosts} host(s)": (SHAPES[name], hosts) for name in ("wide", "batch") for hosts in (1, 2)}
    runs = {job: launch(functools.partial(microbatches.times, *given)) for job, given in jobs.items()}
    return {job: beside(f"{job}, ms", each, microbatches.PLAIN) for job, each in runs.items()}


def peaks(engines: Iterable[str], workload: Workload, ranks: int) -> dict[str, float]:
    brief = dataclasses.replace(workload, timed_steps=1)
    return {engine: training.peak_memory(engine, brief, ranks)["added"] / MIB for engine in engines}


def memory(workloads: Mapping[str, Workload], engines: Iterable[str], ranks: int) -> Results:
    jobs = {f"{name}, {ranks} ranks": workload for name, workload in workloads.items()}
    return {
        job: beside(f"{job}, MiB", launch(functools.partial(peaks, [SINGLE, *engines], workload, ranks)), SINGLE)
        for job, workload in jobs.items()
    }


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
    # Virtual machines give several generations one name.
    model = re.search(r"cpu family\s*: (\d+)\n.*\nmodel name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = f"{model[2]} (family {model[1]})" if model else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, torch {torch.__version__}"


def main() -> None:
    sections: dict[str, Callable[[], Results]] = {
        "gloo": lambda: beside_gloo([(2, "auto"), (2, "tcp")]),
        "crowded": lambda: beside_gloo([(4, "auto"), (8, "auto")]),
        "calls": lambda: beside_gloo([(2, "auto")], collectives.OTHERS),
        "mpi": lambda: beside_mpi(options.mpi),
        "models": lambda: steps(MODELS, [ALONE, *RIVALS, "Shoal"]),
        "steps": lambda: steps(SHAPES, training.ENGINES),
        "tensor": tensor_parallel_steps,
        "trainer": fine_tunes,
        "decoding": lambda: beside("ms for each token", launch(switch.decode), "Shoal"),
        "pause": lambda: spreads("seconds from a kill", launch(survival.pause)),
        "protection": protection,
        "redundancy": redundancy,
        "recovery-memory": recovery_memory,
        "same-bits": same_bits,
        "kills": kills,
        "memory": lambda: memory(MODELS, ["FSDP2 on Gloo", "Shoal"], 2) | memory(MODELS, ["Shoal"], 4),
        "wide-memory": lambda: memory({"wide": SHAPES["wide"]}, [*RIVALS, "Shoal, gathered", "Shoal", IN_BACKWARD], 2),
        "scale": scale,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; by default all")
    parser.add_argument(
        "--mpi", type=Path, action="append", default=[], help="a folder that holds bin/mpicc and bin/mpirun"
    )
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
