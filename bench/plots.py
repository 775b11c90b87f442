"""Draws the docs' plots from the results of compare.py."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from collectives import MAIN, Times

SIZE_LABELS = ("8 B", "4 KiB", "64 KiB", "1 MiB", "16 MiB", "64 MiB")
COLOURS = {
    "Shoal": "#0b6fb8",
    "Shoal, group memory": "#6cc0e5",
    "Shoal, gathered": "#6cc0e5",
    "FSDP2 on Shoal": "#8d7cc3",
    "Gloo": "#d9622b",
    "FSDP2 on Gloo": "#d9622b",
    "DDP on Gloo": "#e8b04a",
    "Open MPI": "#4f9d69",
    "MPICH": "#8d7cc3",
    "Intel MPI": "#e8b04a",
    "Shoal, stock Adam": "#4f9d69",
    "One process": "#a5a5a5",
    "No communication": "#a5a5a5",
    "Undisturbed": "#a5a5a5",
    "torchrun and checkpoints": "#d9622b",
    "torchft": "#e8b04a",
}
# The sections that each plot draws on.
SOURCES = {
    "headline": ("gloo", "models", "memory"),
    "collectives": ("gloo", "mpi"),
    "steps": ("steps",),
    "kills": ("kills",),
}


def _curves(axes: Any, times: Times, op: str, title: str) -> None:
    for name, cells in times.items():
        axes.semilogy(
            SIZE_LABELS, [cells[f"{op} {size}"] for size in MAIN.sizes], "o-", color=COLOURS[name], label=name
        )
    axes.set(title=title, ylabel="microseconds")


def _bars(axes: Any, groups: dict[str, dict[str, float]], title: str, unit: str) -> None:
    engines = tuple(next(iter(groups.values())))
    width = 0.85 / len(engines)
    for number, engine in enumerate(engines):
        places = [group + (number - (len(engines) - 1) / 2) * width for group in range(len(groups))]
        heights = [values[engine] for values in groups.values()]
        axes.bar_label(axes.bar(places, heights, width, color=COLOURS[engine], label=engine), fmt="%.0f", fontsize=8)
    axes.set_xticks(range(len(groups)), groups)
    axes.margins(y=0.35)
    axes.set(title=title, ylabel=unit)


def _medians(section: dict[str, Any]) -> dict[str, dict[str, float]]:
    return {group: {engine: row[0] for engine, row in each["figures"].items()} for group, each in section.items()}


def draw(results: dict[str, Any], folder: Path) -> None:
    """Draws each plot whose results are there."""
    matplotlib.rcParams.update(
        {"axes.spines.top": False, "axes.spines.right": False, "svg.fonttype": "none", "svg.hashsalt": "shoal"}
    )
    figures = {}

    def panels(name: str, rows: int, columns: int) -> Any:
        figures[name] = Figure(figsize=(max(4.4 * columns, 9), 3.5 * rows), layout="constrained")
        return figures[name].subplots(rows, columns, squeeze=False)

    if results.keys() >= set(SOURCES["headline"]):
        left, middle, right = panels("headline", 1, 3)[0]
        _curves(left, results["gloo"]["2 ranks, shared memory"]["us"], "all_reduce", "All-reduce from Python, 2 ranks")
        _bars(middle, _medians(results["models"]), "A training step, 2 ranks", "ms")
        peaks = {job.partition(",")[0]: each for job, each in results["memory"].items() if job.endswith("2 ranks")}
        _bars(right, _medians(peaks), "The job's peak memory, 2 ranks", "MiB")
    comparisons = {f"Python, {job}": each["us"] for job, each in results.get("gloo", {}).items()}
    if "mpi" in results:
        comparisons["C++, 2 ranks"] = results["mpi"]["us"]
    if comparisons:
        for row, (job, times) in zip(panels("collectives", len(comparisons), 3), comparisons.items(), strict=True):
            for axes, op in zip(row, MAIN.ops, strict=True):
                _curves(axes, times, op, f"{op}\n{job}")
    if "steps" in results:
        _bars(panels("steps", 1, 1)[0, 0], _medians(results["steps"]), "A GPT's training step, 2 ranks", "ms")
    if "kills" in results:
        axes = panels("kills", 1, 1)[0, 0]
        for name, curve in results["kills"]["curves"].items():
            axes.step(*zip(*curve, strict=True), where="post", color=COLOURS[name], label=name)
        axes.set(title="Ranks are killed at random moments", xlabel="seconds", ylabel="steps done")

    for name, figure in figures.items():
        for axes in figure.axes:
            axes.legend(frameon=False, fontsize=8, loc="upper left", ncols=2 if axes.patches else 1)
        machines = " and ".join(dict.fromkeys(results["machines"][each] for each in SOURCES[name] if each in results))
        figure.supxlabel(f"{'Higher' if name == 'kills' else 'Lower'} is better. {machines}.", fontsize=9, color="#555")
        figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})
