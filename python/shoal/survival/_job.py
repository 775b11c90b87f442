"""Runs a function again after a fault, and does what the C++ side cannot do to torch's groups and Python's state."""

import contextlib
import functools
import gc
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar, overload
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist

from shoal import _C
from shoal._backend import find_backend
from shoal._C import survive as native
from shoal._torch import patches, private

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@overload
def survive(function: Callable[_Arguments, _Result], /) -> Callable[_Arguments, _Result]: ...
@overload
def survive(
    *, min_ranks: int = 1, multiple_of: int = 1, tries: int = 3
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]: ...
def survive(function: Any = None, /, *, min_ranks: int = 1, multiple_of: int = 1, tries: int = 3) -> Any:
    """Makes all ranks run the function again after a fault. It must make the job's groups, and let exceptions pass.

    A spare waits in the call until it takes a rank's place. A process that the job does not need exits with 0.

    Args:
        min_ranks: Without a spare the others go on, as long as there are this many.
        multiple_of: The job keeps a multiple of this many ranks.
        tries: The job ends when this many tries of one step have met a fault.
    """
    if function is None:
        return functools.partial(survive, min_ranks=min_ranks, multiple_of=multiple_of, tries=tries)
    if not callable(function):
        raise TypeError(f"shoal.survive takes a function, and its options by name, not {function!r}")

    @functools.wraps(function)
    def surviving(*args: Any, **kwargs: Any) -> Any:
        native.enter(min_ranks, multiple_of, tries, _abort_groups, _destroy_groups, os.fork, os.environ.__setitem__)
        try:
            if dist.is_initialized():
                raise RuntimeError(
                    "shoal.survive found a process group, which no fault would leave usable. "
                    "Call init_process_group inside the function, and destroy any earlier group first."
                )
            with _ready_to_repeat() as rewind:
                return _run(functools.partial(function, *args, **kwargs), rewind)
        finally:
            native.end()

    return surviving


def _run(function: Callable[[], Any], rewind: Callable[[], None]) -> Any:
    action = native.begin()
    while action == native.Action.RUN:
        rewind()
        try:
            result = function()
        except BaseException as error:
            has_finished = isinstance(error, SystemExit) and not error.code
            action = native.finish() if has_finished else native.fail(*_classify(error))
            if action in (native.Action.RERAISE, native.Action.DONE):
                raise
        else:
            if (action := native.finish()) == native.Action.DONE:
                return result
            del result
    raise SystemExit(0)


@contextlib.contextmanager
def _ready_to_repeat() -> Iterator[Callable[[], None]]:
    """Gives a function that puts back what a run of the user's must not inherit from the last."""
    # An optimizer's first use imports it, which a spare should not leave until it is needed.
    private.find(private.DYNAMO)
    numpy = sys.modules.get("numpy")
    states = torch.get_rng_state(), random.getstate(), numpy and numpy.random.get_state()

    def rewind() -> None:
        gc.collect()  # What the error still held.
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if numpy:
            numpy.random.set_state(states[2])

    # A collection then skips all that was imported, and so takes milliseconds.
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        with patches.entry_replaced(patches.RENDEZVOUS, "env", _rendezvous):
            yield rewind
    finally:
        if not was_frozen:
            gc.unfreeze()


def _rendezvous(url: str, timeout: timedelta = dist.default_pg_timeout) -> Iterator[tuple[dist.Store, int, int]]:
    """Every run meets in a store of its own, which does not depend on rank 0 of an earlier one."""
    rank, size = _C.read_launch()
    given = dict(parse_qsl(urlparse(url).query))
    if (int(given.get("rank", rank)), int(given.get("world_size", size))) != (rank, size):
        raise ValueError(
            f"This process is now rank {rank} of {size}. Inside shoal.survive, pass init_process_group no rank and "
            "no world size, or read them from the environment there."
        )
    yield _C.open_store(timeout), rank, size


def _classify(error: BaseException) -> tuple[_C.ErrorKind | None, bytes]:
    """The kind and the message of the group's or store's error that is behind this one, or None and its own."""
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    # An error loses its class as it passes through a future's callback, but its group still has it.
    for group in private.world.pg_map if isinstance(error, RuntimeError) else ():
        if (backend := find_backend(group)) and (failure := backend._error()):
            causes.append(failure)
    for cause in causes if isinstance(error, Exception) else ():
        if (kind := _kind_of(cause)) is not None:
            return kind, str(cause).encode(errors="replace")
    return None, repr(error).encode(errors="replace")


def _kind_of(error: BaseException) -> _C.ErrorKind | None:
    if isinstance(error, dist.DistStoreError):
        return _C.ErrorKind.TIMEOUT
    if isinstance(error, dist.DistError):
        return getattr(error, "_kind", _C.ErrorKind.SYSTEM)
    # Gloo raises a bare RuntimeError, and keeps no record of it. Only the text tells it from the program's own.
    if "gloo/transport" in str(error):
        return _C.ErrorKind.TIMEOUT if "timed out" in str(error).lower() else _C.ErrorKind.PEER_LOST
    return None


def _abort_groups() -> None:
    for group in list(private.world.pg_map):
        for backend in private.backends_of(group).values():
            if not isinstance(backend, _C.Backend):
                backend.abort()


def _destroy_groups() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # Accelerate would take its groups for granted in the next run.
    if accelerate := sys.modules.get("accelerate.state"):
        accelerate.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.GradientState._reset_state()
    # A failure inside init_process_group leaves it advanced, and groups are named after it.
    private.world.group_count = 0
    # Gloo's peers wait until its last user is gone, and the failed run's frames still hold the model.
    traceback.clear_frames(sys.exc_info()[2])
    gc.collect()
