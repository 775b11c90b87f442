"""Times calls through torch.distributed, on Gloo and on Shoal."""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ranks import run_ranks

# isort: split
import torch
import torch.distributed as dist


class Calls(NamedTuple):
    ops: tuple[str, ...]
    sizes: tuple[int, ...]


MAIN = Calls(("all_reduce", "all_gather", "reduce_scatter"), (8, 1 << 12, 1 << 16, 1 << 20, 1 << 24, 1 << 26))
OTHERS = Calls(
    ("broadcast", "reduce", "gather", "scatter", "all_to_all", "round_trip", "async_all_reduce", "bf16_all_reduce"),
    (8, 1 << 16, 1 << 20, 1 << 25),
)
# For each contender, microseconds by "op bytes".
Times = dict[str, dict[str, float]]

_ROUNDS = 5


def _round_trip(source: torch.Tensor, target: torch.Tensor, group: dist.ProcessGroup) -> None:
    if group.rank() == 0:
        dist.send(source, 1, group)
        dist.recv(target, 1, group)
    elif group.rank() == 1:
        dist.recv(target, 0, group)
        dist.send(target, 0, group)


def _all_reduce_and_wait(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    work = dist.all_reduce(tensor, group=group, async_op=True)
    assert work is not None
    work.wait()


def _checked_call(op: str, size: int, group: dist.ProcessGroup, buffers: torch.Tensor) -> Callable[[], object]:
    """Returns the call to time, having seen it give the right result. Rank 0 is the root."""
    rank, ranks = group.rank(), group.size()
    source, target = buffers.view(torch.bfloat16) if op.startswith("bf16") else buffers
    block = len(source) // ranks
    pattern = torch.arange(len(source)).remainder(31).to(source.dtype)
    source.copy_(pattern + rank)
    target.copy_(source)
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    sources, targets = ([*each.chunk(ranks)] if rank == 0 else None for each in (source, target))
    total = partial(torch.add, pattern * ranks, sum(range(ranks)))

    def blocks(first: int) -> torch.Tensor:
        return torch.cat([pattern[first : first + block] + other for other in range(ranks)])

    own = slice(rank * block, (rank + 1) * block)
    choices: dict[str, tuple[Callable[..., object], Callable[[], torch.Tensor]]] = {
        "all_reduce": (partial(dist.all_reduce, target), total),
        "bf16_all_reduce": (partial(dist.all_reduce, target), total),
        "async_all_reduce": (partial(_all_reduce_and_wait, target), total),
        "all_gather": (partial(gather, target, source[:block]), lambda: blocks(0)),
        "reduce_scatter": (partial(scatter, target[:block], source), lambda: total()[own]),
        "broadcast": (partial(dist.broadcast, target, 0), lambda: pattern),
        "reduce": (partial(dist.reduce, target, 0), lambda: total() if rank == 0 else pattern[:0]),
        "gather": (partial(dist.gather, source[:block], targets, 0), lambda: blocks(0) if rank == 0 else pattern[:0]),
        "scatter": (partial(dist.scatter, target[:block], sources, 0), lambda: pattern[own]),
        "all_to_all": (partial(dist.all_to_all_single, target, source), lambda: blocks(own.start)),
        "round_trip": (partial(_round_trip, source, target), lambda: pattern if rank < 2 else pattern[:0]),
    }
    call, want = partial(choices[op][0], group=group), choices[op][1]()
    call()
    if not torch.equal(target[: len(want)], want):
        raise AssertionError(f"{op} of {size} bytes is wrong on {dist.get_backend(group)}")
    target.zero_()  # Repeated sums of anything else would overflow.
    return call


def through_torch(ranks: int, transport: str, chosen: Calls) -> Times:
    """Gloo and Shoal take turns in one job, so that the machine's noise falls on both."""

    def measure() -> Times:
        os.environ["SHOAL_TRANSPORT"] = transport
        groups: dict[str, Any] = {name: dist.new_group(backend=name.lower()) for name in ("Gloo", "Shoal")}
        times: Times = defaultdict(dict)
        for size in chosen.sizes:
            buffers = torch.empty(2, max(size // 4 // ranks, 1) * ranks)
            repeats = min(max((8 << 20) // size, 1), 40)
            for op in chosen.ops:
                calls = {name: _checked_call(op, size, group, buffers) for name, group in groups.items()}
                samples = defaultdict(list)
                for name in list(groups) * _ROUNDS:
                    call = calls[name]
                    call()
                    dist.barrier(groups[name])
                    begin = time.perf_counter()
                    for _ in range(repeats):
                        call()
                    if chosen is OTHERS:
                        dist.barrier(groups["Shoal"])  # A root may return before its data has arrived.
                    samples[name].append((time.perf_counter() - begin) * 1e6 / repeats)
                for name in groups:
                    times[name][f"{op} {size}"] = statistics.median(samples[name])
        return dict(times)

    return run_ranks(measure, ranks, "gloo")
