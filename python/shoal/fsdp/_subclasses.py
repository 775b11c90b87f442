"""Lets a shard pass through a subclass of DTensor for a while, to see what is done with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

ALIASES = frozenset({"data", "detach"})
# These never reach the dispatcher, and loops over all parameters call them, so a subclass lets them pass at once.
METADATA = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in ("device", "dtype", "grad", "is_leaf", "requires_grad", "shape")]
    + [torch.Tensor.grad.__set__, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.size]  # type: ignore[union-attr]
)


@contextmanager
def as_plain_dtensors(kind: type[DTensor], operands: Any) -> Iterator[list[Any]]:
    """DTensor's dispatcher knows only its exact class. Yields the operands that have the class `kind`."""
    found = [value for value in tree_leaves(operands) if type(value) is kind]
    for value in found:
        value.__class__ = DTensor
    try:
        yield found
    finally:
        for value in found:
            value.__class__ = kind


def name_of(function: Any) -> str:
    """Of what `__torch_function__` is given. For reading a property, that is the property's name."""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def is_plain_array(value: object) -> bool:
    """Whether DTensor refuses to combine `value` with a shard."""
    return isinstance(value, torch.Tensor) and not isinstance(value, DTensor) and value.dim() > 0
