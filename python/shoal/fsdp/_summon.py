"""Whole parameters for a while, outside a pass."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from shoal.fsdp._unit import Unit, unit_of, units_in


@contextmanager
def summon_full_params(module: nn.Module, *, recurse: bool = True, writeback: bool = True) -> Iterator[None]:
    """Makes the sharded parameters of `module` ordinary whole tensors inside the scope. All ranks must enter it.

    Each rank has its own copies, in the dtype of the shards. The module can run forward on them without
    communication, but not backward.

    Args:
        recurse: Include the units inside `module`.
        writeback: On leaving without an exception, each rank keeps its part of its copies. Change them alike on all.
    """
    units = units_in(module) if recurse else [unit for unit in [unit_of(module)] if unit]
    with summon(units, writeback=writeback):
        yield


@contextmanager
def summon(units: Iterable[Unit], *, writeback: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for unit in dict.fromkeys(each for named in units for each in (named, *named.lenders)):
            if not unit.summoned:
                stack.enter_context(_summon_one(unit, writeback))
        yield


@contextmanager
def _summon_one(unit: Unit, writeback: bool) -> Iterator[None]:
    unit.settle()
    places = {managed: managed.held_places() for managed in unit.managed()}
    copies = [nn.Parameter(copy, copy.requires_grad) for copy in unit.core.summon()]
    values: list[torch.Tensor | None] = []
    unit.summoned = True
    try:
        shown = dict.fromkeys(unit.shards) | dict(zip(unit.parameters, copies, strict=True))
        for managed, value in shown.items():
            for parameters, key in places[managed]:
                parameters[key] = value
        yield
        for managed, copy in zip(unit.parameters, copies, strict=True):
            held = [parameters.get(key) for parameters, key in places[managed]]
            values.append(next((value for value in held if value is not copy), copy))
    finally:
        unit.summoned = False
        for managed, held_places in places.items():
            for parameters, key in held_places:
                parameters[key] = managed.sharded
        unit.core.dismiss(values, writeback)
