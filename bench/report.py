"""Repeats a measurement, and prints its medians and their ranges."""

from collections.abc import Callable, Iterable
from statistics import median
from typing import TypeVar

LAUNCHES = 5
Result = TypeVar("Result")
# For each figure, its median, its least value and its greatest.
Spreads = dict[str, list[float]]


def print_table(heading: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    names = list(heading)
    for row in (names, ["---"] * len(names), *rows):
        print("|", " | ".join(f"{value:.2f}" if isinstance(value, float) else str(value) for value in row), "|")
    print(flush=True)


def launch(measure: Callable[[], Result]) -> list[Result]:
    return [measure() for _ in range(LAUNCHES)]


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {key: median(run[key] for run in runs) for key in runs[0]}


def spreads(title: str, runs: list[dict[str, float]]) -> Spreads:
    results = {key: [pick([run[key] for run in runs]) for pick in (median, min, max)] for key in runs[0]}
    print_table([title, "median", "from", "to"], ([key, *row] for key, row in results.items()))
    return results


def beside(title: str, runs: list[dict[str, float]], *baselines: str) -> dict[str, Spreads]:
    """The figures themselves, and their ratios to each baseline. A ratio is taken within one launch."""
    results = {"figures": spreads(title, runs)}
    for baseline in baselines:
        ratios = [{name: figure / run[baseline] for name, figure in run.items() if name != baseline} for run in runs]
        results[f"over {baseline}"] = spreads(f"over {baseline}", ratios)
    return results
