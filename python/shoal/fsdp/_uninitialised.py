"""Looks after tensors between `to_empty()` and the first pass.

They are filled with a mark, so that one that nobody wrote is named instead of trained on. And since all ranks
initialise with one seed, a random fill of each shard would repeat the same numbers, so it draws the whole parameter.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal._torch import private
from shoal.fsdp._buffers import agree_on_buffers, dense_buffers
from shoal.fsdp._dtensors import keep_own_region, local_of
from shoal.fsdp._mesh import all_reduce_max, device_of
from shoal.fsdp._parameters import Managed, groups_of, managed_of, tensors_of
from shoal.fsdp._subclasses import ALIASES, as_plain_dtensors, name_of
from shoal.fsdp._unit import Unit
from shoal.fsdp._wrappers import inner_tensors, is_wrapper

RANDOM_FILLS = ("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_")
_RANDOM_FILLS = {
    *RANDOM_FILLS,
    "kaiming_uniform_",
    "kaiming_normal_",
    "trunc_normal_",
    "xavier_normal_",
    "xavier_uniform_",
}


def _values(tensor: torch.Tensor) -> list[torch.Tensor]:
    """This rank's elements, without the padding of a flat shard."""
    local, managed = local_of(tensor).detach(), managed_of(tensor)
    if local.is_meta:
        return []
    if is_wrapper(local):
        plain = [each for each in inner_tensors(local).values() if not (is_wrapper(each) or each.is_meta)]
        return [each for each in plain if each.shape == local.shape]
    if managed is None or managed.whole is not None:
        return [local]
    return [local[part.offset : part.offset + part.length] for part in managed.slices]


def mark(tensor: torch.Tensor) -> None:
    for values in _values(tensor):
        native.mark_unfilled(values)


def is_marked(tensor: torch.Tensor) -> bool:
    return any(native.is_unfilled(values, tensor.requires_grad) for values in _values(tensor))


def unwatch(tensor: object) -> None:
    """Makes an alias of a marked shard an ordinary DTensor."""
    if type(tensor) is _Unfilled and managed_of(tensor) is None:
        tensor.__class__ = DTensor  # type: ignore[assignment]


def never_initialised(names: list[str]) -> RuntimeError:
    listed = ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
    return RuntimeError(
        f"shoal: these tensors were made empty and never given values: {listed}. Initialise or load them. "
        "A buffer that a constructor computes has no values if the constructor ran on the meta device."
    )


class Uninitialised:
    """The marked tensors of one tree."""

    def __init__(self) -> None:
        self._shards: set[Managed] = set()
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

    def copy_marks(self, other: Uninitialised, parameters: dict[Managed, Managed], memo: dict[int, Any]) -> None:
        """Takes on the copies of what `other` has, given the parameters' copies and deepcopy's memo."""
        self._shards |= {parameters[each] for each in other._shards if each in parameters}
        self._others |= {(memo[id(module)], key) for module, key in other._others if id(module) in memo}
        self._loaded |= {memo[id(module)] for module in other._loaded if id(module) in memo}
        self.watch_random_fills()

    def add(self, module: nn.Module, key: str) -> None:
        tensor = getattr(module, key)
        mark(tensor)
        self._loaded.discard(module)
        if managed := managed_of(tensor):
            self._shards.add(managed)
        else:
            self._others.add((module, key))

    def is_unfilled(self, module: nn.Module, key: str) -> bool:
        tensor = getattr(module, key)
        return self._has(module, key, tensor) and is_marked(tensor)

    def _has(self, module: nn.Module, key: str, tensor: torch.Tensor | None) -> bool:
        return tensor is not None and ((module, key) in self._others or managed_of(tensor) in self._shards)

    def note_loaded(self, unit: Unit) -> None:
        if self._others:
            self._loaded.update(module for _, module in unit.own_modules())

    def watch_random_fills(self) -> None:
        for managed in self._shards:
            if managed.sharded is not None and type(managed.sharded) is not _Unfilled:
                managed.sharded.__class__ = _Unfilled
                self._watched.append(managed.sharded)

    def stop_watching(self) -> None:
        for shard in (*self._watched, *(managed.sharded for managed in self._shards)):
            shard.__class__ = DTensor
        self._watched = []

    def finish(self, named_modules: Iterable[tuple[str, nn.Module]], units: Sequence[Unit]) -> None:
        """A collective, because only some ranks own a part of a small parameter, and only some may have marks.

        Ranks may have drawn from different seeds, so wherever they hold the same elements, they get the first one's.
        """
        meshes = [units[0].groups.mesh, *(each.device_mesh for unit in units for each in unit.dtensors)]

        def on_any_rank(flags: list[bool]) -> list[bool]:
            message = torch.tensor(flags, dtype=torch.int32, device="cpu")
            for mesh in dict.fromkeys(meshes):
                all_reduce_max(message, mesh, "look for tensors without values")
            return [bool(flag) for flag in message.tolist()]

        if not on_any_rank([bool(self)])[0]:
            return
        # Ranks have the same shards, but each may have other buffers and ignored parameters.
        shards = [shard for unit in units for shard in unit.shards]
        others = [
            f"{path}.{key}".removeprefix(".")
            for path, module in named_modules
            for key in tensors_of(module)
            if (module, key) in self._others and self.is_unfilled(module, key)
        ]
        own = [shard in self._shards and shard.sharded is not None and is_marked(shard.sharded) for shard in shards]
        *unfilled, any_other = on_any_rank([*own, bool(others)])
        names = [name for shard, flag in zip(shards, unfilled, strict=True) if flag for name in shard.names]
        if names or any_other:
            error = never_initialised(names + (others or ["another rank's buffers or ignored parameters"] * any_other))
            if not units[0].settings.stands_in:
                raise error
            # With FSDP2 a program may leave empty what it does not use. The marks stay, and are NaN to one that does.
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)
        self.stop_watching()
        drawn = on_any_rank([not self._shards.isdisjoint(unit.shards) for unit in units])
        for unit, is_drawn in zip(units, drawn, strict=True):
            if is_drawn and not unit.summoned:
                _agree_on_shards(unit)
            if unit.leads and unit.settings.sync_buffers is not False:
                self._agree_on_buffers(unit)
        self._shards, self._others, self._loaded = set(), set(), set()

    def _agree_on_buffers(self, unit: Unit) -> None:
        buffers = dense_buffers(unit.own_modules())
        drawn = [(module, key) in self._others and module not in self._loaded for _, module, key in buffers]
        flags = torch.tensor(drawn, dtype=torch.int32, device="cpu")
        if buffers:
            all_reduce_max(flags, unit.groups.mesh, "look for buffers that were filled")
        chosen = [buffer for buffer, flag in zip(buffers, flags.tolist(), strict=True) if flag]
        agree_on_buffers(chosen, unit.groups, groups_of, unit.settings)


def _agree_on_shards(unit: Unit) -> None:
    for shard, dtensor in zip(unit.shards, unit.dtensors, strict=True):
        if shard.placing.outer is not None or unit.payloads:
            _agree_where_replicated(shard.names[0], dtensor)
    unit.core.agree_on_values()


def _agree_where_replicated(name: str, shard: DTensor) -> None:
    """For the dimensions of a mesh, and the values, that the engine does not know of."""
    mesh = shard.device_mesh
    device = device_of(mesh)
    for index, placement in enumerate(shard.placements):
        for values in inner_tensors(private.local_tensor(shard)).values() if placement.is_replicate() else ():
            ranks = native.Mesh(device, mesh.get_group(index), None, None)
            values.detach().copy_(ranks.agree_on_copies(device, [name], [values.detach()], True)[0])


def as_unfilled(tensor: torch.Tensor) -> None:
    """Has initialisers act on a DTensor as they would on the whole tensor."""
    tensor.__class__ = _Unfilled


class _Unfilled(DTensor):
    """The class of a shard until its first pass. Initialisers have the effect that they have on the whole tensor."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with as_plain_dtensors(cls, (args, kwargs)):
            return cls._call(function, args, dict(kwargs or {}))

    @classmethod
    def _call(cls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(function)
        target = args[0] if args else kwargs.get("tensor")
        if not isinstance(target, DTensor):
            return function(*args, **kwargs)
        if name in _RANDOM_FILLS:
            kwargs.pop("tensor", None)
            whole = torch.empty(target.shape, dtype=target.dtype, device=target.device)
            keep_own_region(function(whole, *args[1:], **kwargs), target)
            return target
        if name in ("__getitem__", "__setitem__") and not (target.requires_grad and torch.is_grad_enabled()):
            whole = target.full_tensor().detach()
            result = function(whole, *args[1:])
            keep_own_region(whole, target)
            return None if result is None else _Part.of(result, whole, target)
        result = function(*args, **kwargs)
        if type(result) is DTensor and name in ALIASES:
            result.__class__ = cls
        return result


class _Part(torch.Tensor):
    """A view of a gathered copy, such as `weight[padding_idx]`, whose changes in place reach the shards."""

    _origin: tuple[torch.Tensor, DTensor]

    @classmethod
    def of(cls, view: torch.Tensor, whole: torch.Tensor, sharded: DTensor) -> _Part:
        part = view.as_subclass(cls)
        part._origin = (whole, sharded)
        return part

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        with private.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            if not isinstance(target, cls):
                return result
            if result is target or function is torch.Tensor.__setitem__:
                keep_own_region(*target._origin)
            elif type(result) is torch.Tensor and result.untyped_storage() is target.untyped_storage():
                return cls.of(result, *target._origin)
            return result
