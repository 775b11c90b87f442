"""Lets a shard pass through a subclass of DTensor for a while, to see what is done with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed.tensor import DTensor

from shoal._torch.private import tree_leaves

ALIASES = frozenset({"data", "detach"})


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
