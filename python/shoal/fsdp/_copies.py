"""Deep copies of sharded modules.

The modules are copied as if they were plain, and their units are then made again, in the same order, on the copies.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal.fsdp._mesh import make_dtensor
from shoal.fsdp._parameters import Managed
from shoal.fsdp._tree import Tree, tree_of
from shoal.fsdp._unit import Template, Unit, owner_of, units_in

_CONTROLS = (
    *("requires_gradient_sync", "requires_all_reduce", "reshard_after_forward", "reshard_after_backward"),
    *("unshard_in_backward", "gradient_divide_factor"),
)


def copy_sharded(module: nn.Module, memo: dict[int, Any], attach: Callable[[Unit], None]) -> Any:
    """A collective. `attach` gives a unit's modules their class."""
    units = _units_around(module)
    for unit in units:
        _check_can_be_copied(unit, units)
    for managed in (each for unit in units for each in (*unit.shards, *unit.borrowed())):
        if managed.sharded is not None and id(managed.sharded) not in memo:
            memo[id(managed.sharded)] = _copy_shard(managed.sharded)
    with _as_plain_modules(units):
        for member in (each for unit in units for each in unit.modules):
            copy.deepcopy(member, memo)

    copies: dict[Unit, Unit] = {}
    parameters: dict[Managed, Managed] = {}
    for unit in units:
        copies[unit] = _make_again(unit, memo, parameters)
        attach(copies[unit])
        Tree(copies[unit])
    for unit, new in copies.items():
        _copy_controls(unit, new, copies)
        tree_of(new).uninitialised.copy_marks(tree_of(unit).uninitialised, parameters, memo)
    return memo[id(module)]


def _units_around(module: nn.Module) -> list[Unit]:
    """Oldest first. A unit that was made from a list of modules brings all of them."""
    units = set(units_in(module))
    while more := {inner for unit in units for member in unit.modules for inner in units_in(member)} - units:
        units |= more
    return sorted(units, key=lambda unit: unit.number)


def _check_can_be_copied(unit: Unit, units: list[Unit]) -> None:
    if unit.summoned or unit.core.is_running():
        raise RuntimeError(f"shoal: {unit.name} cannot be copied while it runs, or inside summon_full_params")
    for each in (unit, *unit.lenders):
        each.settle()
    for managed in unit.borrowed():
        if managed.sharded is None and owner_of(managed) not in units:
            raise RuntimeError(f"shoal: {managed.names[0]} lies in a flat shard outside {unit.name}. Copy both.")


def _copy_shard(shard: DTensor) -> DTensor:
    """As for any parameter, the copy has no gradient and no hooks."""
    result = make_dtensor(shard._local_tensor.detach().clone(), shard._spec)
    result.__dict__["_is_param"] = True
    return result.requires_grad_(shard.requires_grad)  # type: ignore[return-value]


@contextmanager
def _as_plain_modules(units: list[Unit]) -> Iterator[None]:
    members = [(member, type(member), unit) for unit in units for member in unit.modules]
    for member, kind, _ in members:
        del member.__dict__["_shoal_unit"]
        member.__class__ = kind._shoal_original_class  # type: ignore[attr-defined]
    try:
        yield
    finally:
        for member, kind, unit in members:
            member.__dict__["_shoal_unit"] = unit
            member.__class__ = kind


def _make_again(unit: Unit, memo: dict[int, Any], parameters: dict[Managed, Managed]) -> Unit:
    """Adds the new unit's parameters and shards to `parameters`, by their originals."""
    flat = (
        {}
        if unit.settings.use_orig_params
        else {part.parameter: shard for shard in unit.shards for part in shard.slices}
    )
    wholes: dict[Managed, nn.Parameter] = {}
    for _, module in unit.own_modules():
        copied = memo[id(module)]._parameters
        for key, managed in unit.held_by(module):
            shard = flat.get(managed, managed).sharded
            if managed.whole is None:
                copied.pop(key, None)
            elif managed in parameters:
                copied[key] = parameters[managed].whole
            elif shard is not None:
                empty = torch.empty(managed.shape, dtype=shard.dtype, device="meta")
                copied[key] = wholes.setdefault(managed, nn.Parameter(empty, shard.requires_grad))

    described = {
        whole: (managed.keeps_dtype, unit.shards.index(flat[managed]) if flat else None)
        for managed, whole in wholes.items()
    }
    ignored = [module._parameters[key] for module, key in unit.ignored_places if key in module._parameters]
    settings = dataclasses.replace(
        unit.settings, ignored_params=frozenset(memo[id(each)] for each in ignored if id(each) in memo)
    )
    new = Unit([memo[id(member)] for member in unit.modules], settings, Template(unit.options, described))

    by_whole = {managed.whole: managed for managed in new.parameters}
    parameters.update({managed: by_whole[whole] for managed, whole in wholes.items()})
    shards = list(zip(unit.shards, new.shards, strict=True)) if flat else [(each, parameters[each]) for each in wholes]
    for old, managed in shards:
        parameters[old] = managed
        managed.set_sharded(memo[id(old.sharded)])
    new.list_places()
    return new


def _copy_controls(unit: Unit, new: Unit, copies: dict[Unit, Unit]) -> None:
    for name in _CONTROLS:
        setattr(new.core.controls, name, getattr(unit.core.controls, name))
    new.core.controls.set_allocate_memory_from_process_group_for_comm(unit.core.controls.allocates_from_group())
    for kind, collective in unit.collectives.items():
        new.set_custom(kind, collective and collective.comm)
    if unit.all_reduce_hook is not None:
        new.set_all_reduce_hook(unit.all_reduce_hook)
    for direction, following in unit.prefetches.items():
        new.set_prefetch(direction, [copies[each] for each in following if each in copies])
