"""Lets a fused loss add to the gradient of a whole parameter, which earlier micro-batches have left in the shards.

No rank has that gradient, so it cannot be read. But it can be zeroed, and sums can be taken in any order.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shoal._torch import private

_ADDITIONS = {"add", "addbmm", "addcdiv", "addcmul", "addmm", "addmv", "addr", "index_add", "scatter_add", "sub"}


class _Summand(torch.Tensor):
    """One of the engine's decoys, whose values raise when they are used."""

    fsdp_param: weakref.ref[Any]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        with private.DisableTorchFunctionSubclass():
            if name == "zero_" and (fsdp_param := args[0].fsdp_param()):
                fsdp_param.owner.core.zero_gradients([fsdp_param.index], False)
                return args[0]
            if name.rstrip("_") in _ADDITIONS and kwargs.get("beta", 1) == 1:
                commutes = name == "add" and "alpha" not in kwargs
                args = tuple(_opened(each) if at == 0 or commutes else each for at, each in enumerate(args))
                if "out" in kwargs and _opened(kwargs["out"]) is args[0]:
                    kwargs["out"] = args[0]
            return function(*args, **kwargs)


def _opened(tensor: Any) -> Any:
    if not isinstance(tensor, _Summand) or (fsdp_param := tensor.fsdp_param()) is None or fsdp_param.whole is None:
        return tensor
    fsdp_param.owner.core.open_gradient(fsdp_param.index)
    return tensor if fsdp_param.whole.grad is None else fsdp_param.whole.grad


def make_summand(fsdp_param: Any, decoy: torch.Tensor) -> torch.Tensor:
    if type(fsdp_param.whole) is not nn.Parameter:
        return decoy
    summand = decoy.as_subclass(_Summand)
    summand.fsdp_param = weakref.ref(fsdp_param)
    return summand
