"""Follows the making of groups: tells the stand-in for Gloo what a group is, and checks that all ranks replace alike.

Each rank marks the job's store before it joins the default group. A rank without the variable runs none of Shoal, so
it shows only by a mark that is missing although it has joined.
"""

import contextvars
import dataclasses
import functools
import inspect
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shoal._backend import find_backend
from shoal._torch import patches, private

_NAMES = {"gloo": "Gloo", "fsdp": "FSDP2"}
_SECONDS_BEFORE_WARNING = 10

replaced: set[str] = set()


@dataclasses.dataclass
class Request:
    """A group that torch is making. `members` are its ranks in the default group, which itself has none."""

    members: list[int]
    name: str
    options: object
    backends_made: int = 0


request: contextvars.ContextVar[Request | None] = contextvars.ContextVar("request", default=None)


@dataclasses.dataclass
class _Job:
    store: Any
    rank: int
    size: int


_unchecked: list[_Job] = []


def setting() -> str:
    return ",".join(part for part in _NAMES if part in replaced)


@functools.cache
def announce() -> None:
    names = " and ".join(name for part, name in _NAMES.items() if part in replaced)
    print(f"shoal: standing in for {names} (SHOAL_REPLACE={setting()})", file=sys.stderr, flush=True)


@functools.cache
def install() -> None:
    patches.wrap(patches.GROUP_MAKING, _make_group, _update_default_group)


def _make_group(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    members, rank, size = list(given["global_ranks_in_group"]), given["group_rank"], given["group_size"]
    # MPI has no store, and a fake group no other ranks. One that awaits reconfiguration may have any.
    is_job = not members and size > 1 and "fake" not in given["backend"] and not given.get("enable_reconfigure")
    if is_job:
        given["store"].set(_mark(rank), "")
    token = request.set(Request(members, given["group_name"], given.get("backend_options")))
    try:
        made = stock(*args, **kwargs)
    finally:
        request.reset(token)
    if not members:
        _unchecked[:] = [_Job(given["store"], rank, size)] if is_job else []
        if is_job and _all_have_joined(made[0]):
            check_ranks(made[0])
        if made[0].rank() == 0:
            announce()
    return made


def _update_default_group(stock: Callable[..., None], group: Any) -> None:
    """The store of rank 0 frees its port only when the last reference to it is gone."""
    if group is None:
        _unchecked.clear()
    stock(group)


def check_ranks(world: dist.ProcessGroup) -> None:
    """Raises unless all ranks replace what this one does. It waits for those that may not have joined yet."""
    if not _unchecked:
        return
    job, began, warned = _unchecked[0], time.monotonic(), False
    have_joined = _all_have_joined(world)
    while not job.store.check([_mark(rank) for rank in range(job.size)]):
        waited = time.monotonic() - began
        if have_joined or waited > job.store.timeout.total_seconds():
            raise dist.DistBackendError(_report(job, "lacks it or has another value"))
        if waited > _SECONDS_BEFORE_WARNING and not warned:
            print(_report(job, "has not started yet, or lacks it"), file=sys.stderr, flush=True)
            warned = True
        time.sleep(min(0.001 + waited / 10, 1))
    _unchecked.clear()


def _mark(rank: int) -> str:
    return f"shoal:replaces:{setting()}:{rank}"


def _report(job: _Job, fault: str) -> str:
    others = (rank for rank in range(job.size) if not job.store.check([_mark(rank)]))
    return (
        f"shoal: rank {job.rank} has SHOAL_REPLACE={setting()}, but rank {next(others, '?')} {fault}. "
        "Set the variable alike on all ranks, and install Shoal on every host."
    )


def _all_have_joined(world: dist.ProcessGroup) -> bool:
    """Making a group waits for all ranks on Gloo, and on Shoal if it is eager. On NCCL the first collective does."""
    if (own := find_backend(world)) is not None:
        return bool(own._describe()["connected"])
    backends = private.backends_of(world).values()
    if any(each.name() == "gloo" for each in backends):
        return "TORCH_GLOO_LAZY_INIT" not in os.environ
    return any(each.name() == "nccl" and private.sequence_number(each)() > 0 for each in backends)
