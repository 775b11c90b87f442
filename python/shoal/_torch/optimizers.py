"""Gives optimizers a parameter that came to be after they were made. Nothing in a model leads to its optimizers."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal._torch import patches

_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
# A parameter, the one that is to be stepped with it, and the name of that.
_companions: list[tuple[weakref.ref[torch.Tensor], weakref.ref[torch.Tensor], str]] = []


def watch_new() -> None:
    def note(stock: Callable[..., None], optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> None:
        stock(optimizer, *args, **kwargs)
        _optimizers.add(optimizer)

    patches.wrap(patches.NEW_OPTIMIZERS, note)


def step_with(old: torch.Tensor, new: torch.Tensor, name: str) -> None:
    """Adds `new` to each optimizer of `old`. One that is older than Shoal's import, or a copy, gets it at its step."""
    _companions.append((weakref.ref(old), weakref.ref(new), name))
    for optimizer in _optimizers:
        _add(optimizer, *_companions[-1])
    _watch_steps()


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(catch_up)


def catch_up(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if optimizer not in _optimizers:
        _optimizers.add(optimizer)
        for each in _companions:
            _add(optimizer, *each)


def _add(optimizer: torch.optim.Optimizer, old: Callable[[], Any], new: Callable[[], Any], name: str) -> None:
    held = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    if id(old()) in held and new() is not None and id(new()) not in held:
        held[id(old())]["params"].append(new())
        held[id(old())].get("param_names", []).append(name)
