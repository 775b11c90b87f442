"""What a second link, further flows, encryption and libfabric do to an all-reduce between two network namespaces.

It needs root. The bound is the time that one link needs for the bytes.
"""

import argparse
import os
import statistics
from functools import partial
from typing import NamedTuple
from unittest import mock

from links import PAYLOAD, time_calls
from namespaces import network
from ranks import run_ranks

_CLEAR = {"SHOAL_ENCRYPT": "0"}
_LIBFABRIC = {"SHOAL_TRANSPORT": "libfabric", "FI_PROVIDER": "tcp"}


class Case(NamedTuple):
    megabits: int | None
    links: int = 1
    flows_to_fill: int = 1
    environment: dict[str, str] | None = None


CASES = {
    "one link": Case(1000),
    "two links": Case(1000, links=2),
    "capped flows": Case(1000, flows_to_fill=4),
    "capped flows, one flow": Case(1000, flows_to_fill=4, environment={"SHOAL_SOCKET_STREAMS": "1"}),
    "in the clear": Case(1000, environment=_CLEAR),
    "libfabric": Case(1000, environment=_LIBFABRIC),
    "unlimited": Case(None),
    "unlimited, one flow": Case(None, environment={"SHOAL_SOCKET_STREAMS": "1"}),
    "unlimited, in the clear": Case(None, environment=_CLEAR),
    "unlimited, libfabric": Case(None, environment=_LIBFABRIC),
}


def measure(case: Case, size: int, launches: int) -> float:
    """In seconds."""
    with (
        network(2, megabits=case.megabits, links=case.links, flows_to_fill=case.flows_to_fill) as hosts,
        mock.patch.dict(os.environ, case.environment or {}),
    ):
        launch = partial(run_ranks, partial(time_calls, ["all_reduce"], size), 2, "shoal", network=hosts, places=[0, 1])
        return statistics.median(launch()["all_reduce"] for _ in range(launches))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", dest="cases")
    parser.add_argument("--mebibytes", type=int, default=64)
    parser.add_argument("--launches", type=int, default=5, help="a cell is the median over these")
    options = parser.parse_args()
    size = options.mebibytes << 20
    print("| case | ms | Gb/s each way | share of one link's bound |\n|---|---|---|---|")
    for name in options.cases or CASES:
        case = CASES[name]
        seconds = measure(case, size, options.launches)
        share = f"{8e-6 * size / case.megabits / PAYLOAD / seconds:.2f}" if case.megabits else ""
        print(f"| {name} | {seconds * 1e3:.0f} | {8e-9 * size / seconds:.2f} | {share} |", flush=True)


if __name__ == "__main__":
    main()
