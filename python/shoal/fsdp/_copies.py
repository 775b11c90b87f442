"""Deep copies of sharded modules.

The modules are copied as if they were plain, and their units are then made again, in the same order, on the copies.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._torch import private
from shoal.fsdp._controls import copy_controls
from shoal.fsdp._division import Share
from shoal.fsdp._dtensors import make_dtensor
from shoal.fsdp._parameters import Managed, managed_of
from shoal.fsdp._tree import Tree, tree_of
from shoal.fsdp._unit import Unit, owner_of, units_in
from shoal.fsdp._wrappers import compact_copy, is_wrapper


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
    siblings: list[Unit] = []
    for unit in units:
        siblings.append(_make_again(unit, siblings, memo, parameters))
        copies[unit] = siblings[-1]
        Tree(copies[unit])
        if unit.leads:
            attach(copies[unit])
            siblings = []
    for unit, new in copies.items():
        copy_controls(unit, new, copies)
        tree_of(unit).copies.add(tree_of(new))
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
    local = private.local_tensor(shard)
    result = make_dtensor(compact_copy(local) if is_wrapper(local) else local.detach().clone(), private.spec(shard))
    vars(result).update(private.PARAMETER_MARK)
    return result.requires_grad_(shard.requires_grad)  # type: ignore[return-value]


@contextmanager
def _as_plain_modules(units: list[Unit]) -> Iterator[None]:
    members = [(member, type(member), unit) for unit in units if unit.leads for member in unit.modules]
    for member, kind, _ in members:
        del member.__dict__["_shoal_unit"]
        member.__class__ = kind._shoal_original_class  # type: ignore[attr-defined]
    try:
        yield
    finally:
        for member, kind, unit in members:
            member.__dict__["_shoal_unit"] = unit
            member.__class__ = kind


def _make_again(unit: Unit, siblings: list[Unit], memo: dict[int, Any], parameters: dict[Managed, Managed]) -> Unit:
    """Adds the new unit's parameters and shards to `parameters`, by their originals."""
    flat = (
        {}
        if unit.settings.use_orig_params
        else {part.parameter: shard for shard in unit.shards for part in shard.slices}
    )
    wholes: dict[Managed, nn.Parameter] = {}
    for _, module in unit.own_modules():
        copied = private.parameters(memo[id(module)])
        for key, managed in unit.held_by(module):
            shard = flat.get(managed, managed).sharded
            if not unit.leads and managed.owner is not unit:
                continue
            if managed.whole is None:
                copied.pop(key, None)
            elif managed in parameters:
                copied[key] = parameters[managed].whole
            elif shard is not None:
                empty = managed.placing.wrap(torch.empty(managed.placing.whole_shape, dtype=shard.dtype, device="meta"))
                copied[key] = wholes.setdefault(managed, nn.Parameter(empty, shard.requires_grad))

    entries = {
        whole: owner_of(managed)
        .entries[managed]
        ._replace(flat_shard=unit.shards.index(flat[managed]) if flat else None)
        for managed, whole in wholes.items()
    }
    ignored = [
        private.parameters(module)[key] for module, key in unit.ignored_places if key in private.parameters(module)
    ]
    settings = dataclasses.replace(
        unit.settings, ignored_params=frozenset(memo[id(each)] for each in ignored if id(each) in memo)
    )
    members = [memo[id(member)] for member in unit.modules]
    new = Unit(members, settings, Share(unit.groups, entries), siblings, leads=unit.leads, options=unit.options)

    parameters.update({managed: cast(Managed, managed_of(whole)) for managed, whole in wholes.items()})
    shards = list(zip(unit.shards, new.shards, strict=True)) if flat else [(each, parameters[each]) for each in wholes]
    for old, managed in shards:
        parameters[old] = managed
        managed.set_sharded(memo[id(old.sharded)])
    new.list_places()
    return new
