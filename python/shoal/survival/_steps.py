"""Sees the steps of all optimizers, schedulers and weight averages."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from shoal._torch import followers


class StepsSeen:
    def __init__(self) -> None:
        self.count = 0
        self._new: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._judged: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        register_optimizer_step_post_hook(self._see)

    def _see(self, optimizer: Optimizer, *_: Any) -> None:
        # A compiled step would be compiled again for each number.
        if not torch.compiler.is_compiling():
            self.count += 1
            if optimizer not in self._judged:
                self._new.add(optimizer)

    def forget(self) -> None:
        self._new.clear()
        self._judged.clear()

    def refuse_others(self, model: nn.Module, kept: Sequence[Any]) -> None:
        """Raises if an optimizer has stepped the model, outlives the turn with state, and is not in one of `kept`."""
        for optimizer in list(self._new):
            self._new.discard(optimizer)
            self._judged.add(optimizer)
            if not any(optimizer.state.values()) or any(_holds(each, optimizer) for each in kept):
                continue
            stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
            if not stepped.isdisjoint(map(id, model.parameters())):
                raise RuntimeError(
                    f"shoal: a {type(optimizer).__name__} that protect was not given has stepped the model, so a "
                    "recovery would lose its state. Make all optimizers before protect, or protect each phase"
                )


class Strays:
    """The schedulers of a run's optimizers, and the weight averages, that the run does not keep."""

    def __init__(self, optimizers: Sequence[Optimizer], kept: Sequence[Any], model: nn.Module) -> None:
        self._optimizers, self._kept, self._model = optimizers, kept, model
        # How far each had got when it was first seen, or None if it is no stray.
        self._counts: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()

    def _is_stray(self, follower: Any) -> bool:
        if any(_holds(each, follower) for each in self._kept):
            return False
        if isinstance(follower, nn.Module):
            modules = (each for each in (self._model, *self._kept) if isinstance(each, nn.Module))
            return not any(part is follower for module in modules for part in module.modules())
        return any(_holds(each, follower.optimizer) or _holds(follower.optimizer, each) for each in self._optimizers)

    def refuse_moved(self) -> None:
        for follower in list(followers.made):
            if follower not in self._counts:
                self._counts[follower] = _count_of(follower) if self._is_stray(follower) else None
            elif self._counts[follower] is not None and self._counts[follower] != _count_of(follower):
                raise RuntimeError(
                    f"shoal: the job has stepped a {type(follower).__name__} that protect was not given, so a recovery "
                    "would lose its state. Make it before protect, and give it in `state`"
                )


def _count_of(follower: Any) -> int:
    return int(getattr(follower, "n_averaged" if isinstance(follower, nn.Module) else "last_epoch", 0))


def _holds(owner: Any, optimizer: object, depth: int = 3) -> bool:
    """Frameworks wrap optimizers."""
    if owner is optimizer or depth == 0 or isinstance(owner, nn.Module | torch.Tensor):
        return owner is optimizer
    parts = owner if isinstance(owner, list | tuple) else getattr(owner, "__dict__", {}).values()
    return any(_holds(part, optimizer, depth - 1) for part in parts)


steps_seen = functools.cache(StepsSeen)
