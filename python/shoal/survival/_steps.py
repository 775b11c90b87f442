"""Sees the steps of all optimizers."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook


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


def _holds(owner: Any, optimizer: Optimizer, depth: int = 3) -> bool:
    """Frameworks wrap optimizers."""
    if owner is optimizer or depth == 0 or isinstance(owner, nn.Module | torch.Tensor):
        return owner is optimizer
    parts = owner if isinstance(owner, list | tuple) else getattr(owner, "__dict__", {}).values()
    return any(_holds(part, optimizer, depth - 1) for part in parts)


steps_seen = functools.cache(StepsSeen)
