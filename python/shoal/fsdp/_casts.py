"""Casts the tensors in a call's arguments or results."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch


def cast(value: Any, dtype: torch.dtype | None, device: torch.device | None = None) -> Any:
    """Gives floating tensors `dtype`, and moves all tensors to `device`."""
    return map_tensors(value, lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None))


def map_tensors(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A container in which nothing changes is returned itself, so that the callee can still add to it."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return value._replace(data=function(value.data))  # Its batch sizes must stay on the CPU.

    items: dict[Any, Any]
    assign: Callable[[Any, Any, Any], None]
    if isinstance(value, dict):
        items, assign = value, type(value).__setitem__
    elif isinstance(value, (list, tuple)):
        items, assign = dict(enumerate(value)), list.__setitem__
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        assign = object.__setattr__  # Frozen dataclasses refuse setattr.
    else:
        return value

    changed = {key: new for key, old in items.items() if (new := map_tensors(old, function)) is not old}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(list((items | changed).values()))
    result = copy.copy(value)
    for key, new in changed.items():
        assign(result, key, new)
    return result
