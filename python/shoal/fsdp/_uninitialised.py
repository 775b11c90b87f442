"""Looks after tensors between `to_empty()` and the first pass.

They are filled with a mark, so that one that nobody wrote is named instead of trained on.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal._torch.dtensors import local_of
from shoal._torch.unfilled import Unfilled
from shoal._torch.wrappers import inner_tensors, is_wrapper
from shoal.fsdp._buffers import agree_on_buffers
from shoal.fsdp._parameters import FSDPParam, fsdp_param_of, tensors_of
from shoal.fsdp._unit import Unit


def _values(tensor: torch.Tensor) -> list[torch.Tensor]:
    """This rank's elements, without the padding of a flat shard."""
    local, fsdp_param = local_of(tensor).detach(), fsdp_param_of(tensor)
    if local.is_meta:
        return []
    if is_wrapper(local):
        plain = [each for each in inner_tensors(local).values() if not (is_wrapper(each) or each.is_meta)]
        return [each for each in plain if each.shape == local.shape]
    if fsdp_param is None or fsdp_param.whole is not None:
        return [local]
    return [local[part.offset : part.offset + part.length] for part in fsdp_param.slices]


def mark(tensor: torch.Tensor) -> None:
    for values in _values(tensor):
        native.mark_unfilled(values)


def is_marked(tensor: torch.Tensor) -> bool:
    return any(native.is_unfilled(values, tensor.requires_grad) for values in _values(tensor))


def unwatch(tensor: object) -> None:
    """Makes an alias of a marked shard an ordinary DTensor."""
    if type(tensor) is Unfilled and fsdp_param_of(tensor) is None:
        tensor.__class__ = DTensor  # type: ignore[assignment]


def never_initialised(names: list[str]) -> RuntimeError:
    listed = ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
    return RuntimeError(
        f"shoal: these tensors were made empty and never given values: {listed}. Initialise or load them. "
        "A buffer that a constructor computes has no values if the constructor ran on the meta device."
    )


class Uninitialised:
    """The marked tensors of one model."""

    def __init__(self) -> None:
        self._shards: set[FSDPParam] = set()
        self._others: set[tuple[nn.Module, str]] = set()
        # The modules whose buffers came from a checkpoint, where each rank may have its own.
        self._loaded: set[nn.Module] = set()
        self._watched: list[DTensor] = []

    def __bool__(self) -> bool:
        return bool(self._shards or self._others)

    def absorb(self, other: Uninitialised) -> None:
        self._shards |= other._shards
        self._others |= other._others
        self._loaded |= other._loaded
        self._watched += other._watched

    def copy_marks(self, other: Uninitialised, parameters: dict[FSDPParam, FSDPParam], memo: dict[int, Any]) -> None:
        """Takes on the copies of what `other` has, given the parameters' copies and deepcopy's memo."""
        self._shards |= {parameters[each] for each in other._shards if each in parameters}
        self._others |= {(memo[id(module)], key) for module, key in other._others if id(module) in memo}
        self._loaded |= {memo[id(module)] for module in other._loaded if id(module) in memo}
        self.watch_random_fills()

    def add(self, module: nn.Module, key: str) -> None:
        tensor = getattr(module, key)
        mark(tensor)
        self._loaded.discard(module)
        if fsdp_param := fsdp_param_of(tensor):
            self._shards.add(fsdp_param)
        else:
            self._others.add((module, key))

    def is_unfilled(self, module: nn.Module, key: str) -> bool:
        tensor = getattr(module, key)
        return self._has(module, key, tensor) and is_marked(tensor)

    def _has(self, module: nn.Module, key: str, tensor: torch.Tensor | None) -> bool:
        return tensor is not None and ((module, key) in self._others or fsdp_param_of(tensor) in self._shards)

    def note_loaded(self, unit: Unit) -> None:
        if self._others:
            self._loaded.update(module for _, module in unit.own_modules())

    def watch_random_fills(self) -> None:
        for fsdp_param in self._shards:
            if fsdp_param.sharded is not None and type(fsdp_param.sharded) is not Unfilled:
                fsdp_param.sharded.__class__ = Unfilled
                self._watched.append(fsdp_param.sharded)

    def stop_watching(self) -> None:
        for shard in (*self._watched, *(fsdp_param.sharded for fsdp_param in self._shards)):
            shard.__class__ = DTensor
        self._watched = []

    def finish(self, named_modules: Sequence[tuple[str, nn.Module]], units: Sequence[Unit]) -> None:
        """A collective. Ranks have the same shards, but each may have other buffers and ignored parameters."""
        shards = [shard for unit in units for shard in unit.shards]
        others = [
            f"{path}.{key}".removeprefix(".")
            for path, module in named_modules
            for key in tensors_of(module)
            if (module, key) in self._others and self.is_unfilled(module, key)
        ]
        given = [*(shard in self._shards for shard in shards), bool(self._others)]
        left = [*(shard in self._shards and is_marked(shard.dtensor) for shard in shards), bool(others)]
        # With FSDP2 a program may leave empty what it does not use. The marks stay, and are NaN to one that does.
        is_strict = not units[0].settings.stands_in
        given, left = native.finish_initialisation([unit.core for unit in units], given, left, is_strict)
        if any(left):
            names = [name for shard, flag in zip(shards, left, strict=False) if flag for name in shard.names]
            order = {path: position for position, (path, _) in enumerate(named_modules)}
            names.sort(key=lambda name: order.get(name.rpartition(".")[0], 0))
            error = never_initialised(names + (others or ["another rank's buffers or ignored parameters"] * left[-1]))
            if is_strict:
                raise error
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)
        self.stop_watching()
        for shard, flag in zip(shards, given, strict=False):
            if flag and shard.codec:
                shard.codec.agree_on_values()
        drawn = {(module, key) for module, key in self._others if module not in self._loaded}
        for unit in units if given[-1] else ():
            agree_on_buffers(unit.own_modules(), unit.groups, {}, unit.settings, drawn)
        self._shards, self._others, self._loaded = set(), set(), set()
