"""Looks after tensors between `to_empty()` and the first pass.

They are filled with a mark, so that one that nobody wrote is named instead of trained on. And since all ranks
initialise with one seed, a random fill of each shard would repeat the same numbers, so it draws the whole parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from shoal.fsdp._mesh import all_reduce_max, local_of, own_rows
from shoal.fsdp._parameters import Managed, managed_of

_MARK = 0xA5
_RANDOM_FILLS = {
    *("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"),
    *("kaiming_uniform_", "kaiming_normal_", "trunc_normal_", "xavier_normal_", "xavier_uniform_"),
}


def _values(tensor: torch.Tensor) -> list[torch.Tensor]:
    """This rank's elements, without the padding of a flat shard."""
    local, managed = local_of(tensor).detach(), managed_of(tensor)
    if managed is None:
        return [local]
    return [local.view(-1)[part.offset : part.offset + part.length] for part in managed.slices]


def mark(tensor: torch.Tensor) -> None:
    for values in _values(tensor):
        if values.is_floating_point() or values.is_complex():
            values.fill_(torch.nan)
        else:
            values.view(torch.uint8 if values.dtype == torch.bool else values.dtype).fill_(_mark_of(values))


def _mark_of(values: torch.Tensor) -> int:
    return int.from_bytes(bytes([_MARK] * values.element_size()), "little", signed=values.dtype.is_signed)


def is_marked(tensor: torch.Tensor) -> bool:
    def marked(values: torch.Tensor) -> bool:
        if values.is_floating_point() or values.is_complex():
            return bool(values.isnan().any())
        # A few bytes of real data can equal the mark.
        enough = values.dtype == torch.bool or values.nbytes >= 4
        numbers = values.view(torch.uint8) if values.dtype == torch.bool else values
        return enough and bool((numbers == _mark_of(values)).all())

    return any(marked(values) for values in _values(tensor) if values.numel())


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

    def absorb(self, other: Uninitialised) -> None:
        self._shards |= other._shards
        self._others |= other._others

    def add(self, module: nn.Module, key: str) -> None:
        tensor = getattr(module, key)
        mark(tensor)
        if managed := managed_of(tensor):
            self._shards.add(managed)
        else:
            self._others.add((module, key))

    def watch_random_fills(self) -> None:
        for managed in self._shards:
            managed.sharded.__class__ = _Unfilled

    def stop_watching(self) -> None:
        for managed in self._shards:
            managed.sharded.__class__ = DTensor

    def finish(self, named_modules: Iterable[tuple[str, nn.Module]], mesh: DeviceMesh) -> None:
        """A collective, because only some ranks own a part of a small parameter."""
        if not (self._shards or self._others):
            return
        suspects = {
            f"{path}.{key}".removeprefix("."): tensor
            for path, module in named_modules
            for key, tensor in (module._parameters | module._buffers).items()
            if tensor is not None and ((module, key) in self._others or managed_of(tensor) in self._shards)
        }
        flags = torch.tensor([is_marked(tensor) for tensor in suspects.values()], dtype=torch.int32, device="cpu")
        all_reduce_max(flags, mesh)
        if flags.any():
            raise never_initialised([name for name, flag in zip(suspects, flags.tolist(), strict=True) if flag])
        self.stop_watching()
        self._shards, self._others = set(), set()


def _keep_own_rows(whole: torch.Tensor, sharded: DTensor) -> None:
    sharded._local_tensor.detach().copy_(own_rows(whole, sharded._spec))


class _Unfilled(DTensor):
    """The class of a shard until its first pass. Initialisers have the effect that they have on the whole tensor."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # DTensor's dispatcher knows only its exact class.
        unfilled = [value for value in tree_leaves((args, kwargs)) if isinstance(value, cls)]
        for value in unfilled:
            value.__class__ = DTensor  # type: ignore[assignment]
        try:
            return cls._call(function, args, dict(kwargs or {}))
        finally:
            for value in unfilled:
                value.__class__ = cls

    @classmethod
    def _call(cls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        target = args[0] if args else kwargs.get("tensor")
        if not isinstance(target, DTensor):
            return function(*args, **kwargs)
        if name in _RANDOM_FILLS:
            kwargs.pop("tensor", None)
            whole = torch.empty(target.shape, dtype=target.dtype, device=target.device)
            _keep_own_rows(function(whole, *args[1:], **kwargs), target)
            return target
        if name in ("__getitem__", "__setitem__") and not (target.requires_grad and torch.is_grad_enabled()):
            whole = target.full_tensor().detach()
            result = function(whole, *args[1:])
            _keep_own_rows(whole, target)
            return None if result is None else _Part.of(result, whole, target)
        result = function(*args, **kwargs)
        if function == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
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
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            if not isinstance(target, cls):
                return result
            if result is target or function is torch.Tensor.__setitem__:
                _keep_own_rows(*target._origin)
            elif type(result) is torch.Tensor and result.untyped_storage() is target.untyped_storage():
                return cls.of(result, *target._origin)
            return result
