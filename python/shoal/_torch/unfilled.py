"""Has initialisers act on a DTensor as they would on the whole tensor.

All ranks initialise with one seed, so a random fill of each shard would repeat the same numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shoal._torch import private
from shoal._torch.dtensors import as_plain_dtensors, keep_own_region

RANDOM_FILLS = ("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_")
_RANDOM_FILLS = {
    *RANDOM_FILLS,
    "kaiming_uniform_",
    "kaiming_normal_",
    "trunc_normal_",
    "xavier_normal_",
    "xavier_uniform_",
}


def _name_of(function: Any) -> str:
    """Of what `__torch_function__` is given. For reading a property, that is the property's name."""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


class Unfilled(DTensor):
    """The class of a shard until its first pass."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with as_plain_dtensors(cls, (args, kwargs)):
            return cls._call(function, args, dict(kwargs or {}))

    @classmethod
    def _call(cls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = _name_of(function)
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
        if type(result) is DTensor and name in ("data", "detach"):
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
