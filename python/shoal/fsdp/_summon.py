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
    trainable = {
        part.parameter: dtensor.requires_grad
        for shard, dtensor in zip(unit.shards, unit.dtensors, strict=True)
        for part in shard.slices
    }
    copies = unit.core.gather_whole()
    unit.summoned, unit.places = True, []  # Passes of other units leave these modules alone.
    try:
        for shard in unit.shards:
            shard.put(None)
        for managed, copy in zip(unit.parameters, copies, strict=True):
            managed.put(nn.Parameter(copy, trainable[managed]))
        yield
        values = [parameters.get(key) for parameters, key in (managed.places[0] for managed in unit.parameters)]
    finally:
        unit.summoned = False
        unit.install()

    for managed, value in zip(unit.parameters, values, strict=True):
        if value is not None and value.grad is not None:
            raise RuntimeError(
                f"shoal: backward ran inside summon_full_params, so {managed.names[0]} lost its gradient"
            )
        if writeback and (value is None or value.shape != managed.shape):
            raise RuntimeError(f"shoal: {managed.names[0]} changed its shape inside summon_full_params")
    if writeback:
        with torch.no_grad():
            unit.core.write_back(values)
