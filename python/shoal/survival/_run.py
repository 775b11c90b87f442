"""A model and its optimizers, whose last whole step outlives any process."""

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from shoal._backend import find_backend
from shoal._C import survive as native
from shoal._torch import private
from shoal.checkpoint import PendingSave, _optimizer, _stores
from shoal.survival._front import Front


def protect(
    model: nn.Module,
    optimizer: _optimizer.Optimizers,
    scheduler: Any = None,
    *,
    state: Mapping[str, Any] | None = None,
    folder: str | os.PathLike[str] | None = None,
    redundancy: int = 0,
    name: str | None = None,
) -> "Run":
    """Restores the last whole step, if there is one. All ranks call it, inside a function that survives.

    It ends any earlier run.

    Args:
        model: May be on the meta device. If nothing is restored it stays there, so initialise it afterwards.
        optimizer: One or several. With `shoal.AdamW` on the CPU the state is not copied.
        scheduler: None, one or several, each with `step`, `state_dict` and `load_state_dict`.
        state: More objects to keep, by name: generators, and anything with `state_dict` and `load_state_dict`.
        folder: The path or URL where `Run.save` writes, and no other job may. Its newest checkpoint is loaded if memory
            has nothing as new.
        redundancy: Above 0, every rank sends its state to another host once in this many steps.
        name: What a recovery finds the run's state in memory by. The default is the folder.
    """
    optimizers = _optimizer.listed(optimizer)
    if not optimizers:
        raise ValueError("shoal.protect needs an optimizer")
    schedulers = [] if scheduler is None else list(scheduler) if isinstance(scheduler, Sequence) else [scheduler]
    for each in schedulers:
        if not all(hasattr(each, name) for name in ("step", "state_dict", "load_state_dict")):
            raise TypeError(f"a scheduler needs step, state_dict and load_state_dict, unlike {type(each).__name__}")
    front = Front(model, optimizers, schedulers, {} if state is None else state)
    return start(front, folder, redundancy, name, watches=True)


def start(
    front: Front,
    folder: str | os.PathLike[str] | None = None,
    redundancy: int = 0,
    name: str | None = None,
    *,
    watches: bool = False,
) -> "Run":
    """With `watches` it also follows plain loaders, and refuses schedulers and averages that it was not given."""
    front.loop = native.Loop(_own_group(), os.fsencode(_stores.location(folder or "")), redundancy, name)
    if watches and front.loop.can_restore:
        front.watch_surroundings()
    front.loop.start(front)
    return Run(front)


def _own_group() -> Any:
    if not dist.is_initialized():
        return None
    world: Any = dist.group.WORLD
    backend = next(iter(private.backends_of(world).values()))
    options = getattr(getattr(backend, "wrapped_pg", backend), "options", None)
    group: Any = dist.new_group(backend="cpu:shoal", timeout=getattr(options, private.timeout.name, None))
    return find_backend(group)


class Turns:
    """What `Run.steps` returns. It has a length, for progress bars."""

    def __init__(self, _front: Front, _limit: int) -> None:
        self._front, self._limit = _front, _limit
        self._started: Iterator[int] | None = None

    def __len__(self) -> int:
        return max(self._limit - self._front.loop.steps_done, 0)

    def __iter__(self) -> Iterator[int]:
        # The `for` is its only owner, so it ends as soon as the loop is left.
        return self._started or _turns(self._front, self._limit)

    def __next__(self) -> int:
        self._started = iter(self)
        return next(self._started)


def _turns(front: Front, limit: int) -> Iterator[int]:
    front.before_loop(limit)
    number = front.loop.begin_loop(front, limit)
    try:
        while front.loop.next_turn(front, number):
            front.begin_turn()
            yield front.loop.steps_done
            front.end_turn()
    finally:
        before = front.loop.steps_done
        front.loop.leave_loop(front, number)
        front.end_loop(counts_last_turn=front.loop.steps_done > before)


class Run:
    """What `protect` returns. All ranks make the same calls."""

    def __init__(self, _front: Front) -> None:
        self._front, self._loop = _front, _front.loop

    @property
    def steps_done(self) -> int:
        return self._loop.steps_done

    @property
    def extra(self) -> dict[str, Any]:
        """What the last whole step was given. A turn of `steps` may change it. It may hold what a checkpoint's does."""
        return self._front.extra

    def steps(self, limit: int) -> Turns:
        """Yields `steps_done`, up to `limit`. After a fault all ranks have made a whole turn, or none of it."""
        self._front.expect_loop()
        return Turns(self._front, operator.index(limit))

    def step(self, extra: Mapping[str, Any] | None = None) -> None:
        """Steps the optimizers and schedulers and clears the gradients. Outside `steps` it also counts a step.

        `extra`, if it is given, replaces the run's.
        """
        self._front.prepare_step(extra)
        self._loop.step(self._front)

    def save(self, *, keep_last: int = 1, trainable_only: bool = False) -> None:
        """Adds a checkpoint to the folder, as `shoal.save` would.

        Inside a turn of `steps` it is made as that turn ends. After `step`, call it before the next forward.
        """
        self._loop.save(self._front, keep_last, trainable_only, False)

    def async_save(self, *, keep_last: int = 1, trainable_only: bool = False) -> PendingSave:
        """As `save`, but the training goes on once this rank's shards are copied."""
        return PendingSave(self._loop.save(self._front, keep_last, trainable_only, True))
