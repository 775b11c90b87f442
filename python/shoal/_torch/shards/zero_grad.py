"""Lets every way of clearing a gradient reach all of it.

A gradient that accumulates without sync lies on the whole parameter, and a reduced one on the shard. Whoever clears
gradients holds only one of the two.
"""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shoal._torch import patches, private
from shoal._torch.patches import handle, leave_to_dtensor
from shoal._torch.shards.optimizers import parameters_of, units_of
from shoal._torch.untraced import untraced
from shoal.fsdp._parameters import fsdp_param_of, is_real, shards_like, share_memory
from shoal.fsdp._unit import Unit, owner_of

_TENSOR_GRAD: Any = torch.Tensor.grad


@functools.cache
def install() -> None:
    patches.wrap(patches.ZERO_GRAD, _clearing(lambda module: module.parameters()), _clearing(_shards_that_wait))


@functools.cache
def watch_assignments() -> None:
    """Once a unit has put off a reduction. It slows every `zero_grad` a little."""
    patches.replace(patches.GRAD, property(_TENSOR_GRAD.__get__, _set_grad, _TENSOR_GRAD.__delete__))
    handle(torch.ops.aten.zero_.default, _zero)
    handle(private.foreach_zero.default, _zero)


def _clearing(held_by: Callable[[Any], Iterable[torch.Tensor]]) -> Callable[..., None]:
    clear = untraced(lambda owner, set_to_none: _clear(held_by(owner), set_to_none))

    def zero_grad(stock: Callable[..., None], owner: Any, set_to_none: bool = True) -> None:
        clear(owner, set_to_none)
        stock(owner, set_to_none)

    return zero_grad


def _shards_that_wait(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return parameters_of(optimizer) if any(unit.core.has_unsynced_gradients() for unit in units_of(optimizer)) else []


def _set_grad(tensor: DTensor, value: torch.Tensor | None) -> None:
    if value is None and _waits(tensor):
        _clear([tensor], set_to_none=True)
    _TENSOR_GRAD.__set__(tensor, value)


def _zero(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = args[0] if isinstance(args[0], (list, tuple)) else args[:1]
    _clear([shard for each in tensors for shard in _shards_with_gradient(each)], set_to_none=False)
    return leave_to_dtensor(op, args, kwargs)


def _shards_with_gradient(tensor: torch.Tensor) -> list[DTensor]:
    """Those that wait for a sync, and whose `grad` it is, or an alias of all of that."""
    if not (isinstance(tensor, DTensor) and is_real(tensor)):
        return []
    waiting = [shard for shard in shards_like(tensor) if _waits(shard) and shard.is_leaf]
    return [shard for shard in waiting if isinstance(shard.grad, DTensor) and share_memory(tensor, shard.grad)]


def _waits(tensor: DTensor) -> bool:
    return (shard := fsdp_param_of(tensor)) is not None and owner_of(shard).core.has_unsynced_gradients()


def _clear(parameters: Iterable[torch.Tensor], set_to_none: bool) -> None:
    """The part of each one's gradient that it does not hold."""
    of_wholes: dict[Unit, list[int]] = collections.defaultdict(list)
    of_shards: dict[Unit, list[int]] = collections.defaultdict(list)
    for parameter in parameters:
        if (fsdp_param := fsdp_param_of(parameter)) is None:
            continue
        unit = owner_of(fsdp_param)
        if parameter is fsdp_param.whole:
            of_wholes[unit].append(fsdp_param.index)
        elif unit.core.has_unsynced_gradients():
            of_shards[unit] += [part.parameter.index for part in fsdp_param.slices]
    for unit, indices in of_wholes.items():
        unit.core.zero_gradients(indices, set_to_none)
    for unit, indices in of_shards.items():
        unit.core.zero_unsynced_gradients(indices, set_to_none)
