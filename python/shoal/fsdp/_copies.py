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

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.dtensors import make_dtensor
from shoal._torch.wrappers import compact_copy, is_wrapper
from shoal.fsdp._model import Model, model_of
from shoal.fsdp._parameters import FSDPParam
from shoal.fsdp._unit import Unit, owner_of, unit_with, units_in
from shoal.integrations.codecs.payloads import Codec


def copy_sharded(module: nn.Module, memo: dict[int, Any], attach: Callable[[Unit], None]) -> Any:
    """A collective. `attach` gives a unit's modules their class."""
    units = _units_around(module)
    for unit in units:
        _check_can_be_copied(unit, units)
    for fsdp_param in (each for unit in units for each in (*unit.shards, *unit.borrowed())):
        if fsdp_param.sharded is not None and id(fsdp_param.sharded) not in memo:
            memo[id(fsdp_param.sharded)] = _copy_shard(fsdp_param.sharded)
    with _as_plain_modules(units):
        for member in (each for unit in units for each in unit.modules):
            copy.deepcopy(member, memo)

    copies: dict[Unit, Unit] = {}
    parameters: dict[FSDPParam, FSDPParam] = {}
    for unit in units:
        copies[unit] = _make_again(unit, memo, parameters)
        Model(copies[unit])
        attach(copies[unit])
    for unit, new in copies.items():
        new.core.controls.assign(unit.core.controls)
        new.comms.copy(unit.comms)
        for direction in (native.Direction.FORWARD, native.Direction.BACKWARD):
            following = map(unit_with, unit.core.prefetched(direction))
            new.core.set_prefetch(direction, [copies[each].core for each in following if each in copies])
        model_of(unit).copies.add(model_of(new))
        model_of(new).uninitialised.copy_marks(model_of(unit).uninitialised, parameters, memo)
    return memo[id(module)]


def _units_around(module: nn.Module) -> list[Unit]:
    """Oldest first. A unit that was made from a list of modules brings all of them."""
    units = set(units_in(module))
    while more := {inner for unit in units for member in unit.modules for inner in units_in(member)} - units:
        units |= more
    return sorted(units, key=lambda unit: unit.number)


def _check_can_be_copied(unit: Unit, units: list[Unit]) -> None:
    if not unit.is_resting():
        raise RuntimeError(f"shoal: {unit.name} cannot be copied while it runs, or inside summon_full_params")
    for each in unit.with_lenders():
        each.settle()
    for fsdp_param in unit.borrowed():
        if fsdp_param.sharded is None and owner_of(fsdp_param) not in units:
            raise RuntimeError(f"shoal: {fsdp_param.names[0]} lies in a flat shard outside {unit.name}. Copy both.")


def _copy_shard(shard: DTensor) -> DTensor:
    """As for any parameter, the copy has no gradient and no hooks."""
    local = private.local_tensor(shard)
    result = make_dtensor(compact_copy(local) if is_wrapper(local) else local.detach().clone(), private.spec(shard))
    vars(result).update(private.PARAMETER_MARK)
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


def _make_again(unit: Unit, memo: dict[int, Any], parameters: dict[FSDPParam, FSDPParam]) -> Unit:
    """Adds the new unit's parameters and shards to `parameters`, by their originals."""
    shard_of = {part.parameter: shard for shard in unit.shards for part in shard.slices}
    made: dict[torch.Tensor, FSDPParam] = {}
    for _, module in unit.own_modules():
        copied = private.parameters(memo[id(module)])
        for key, fsdp_param in unit.held_by(module):
            if fsdp_param.whole is None:
                copied.pop(key, None)
                continue
            if fsdp_param not in parameters:
                parameters[fsdp_param] = _blank_copy(
                    fsdp_param, shard_of.get(fsdp_param, fsdp_param), unit, memo[id(module)]
                )
                made[parameters[fsdp_param].whole] = parameters[fsdp_param]  # type: ignore[index]
            copied[key] = parameters[fsdp_param].whole

    ignored = [
        private.parameters(module)[key] for module, key in unit.ignored_places if key in private.parameters(module)
    ]
    settings = dataclasses.replace(
        unit.settings, ignored_params=frozenset(memo[id(each)] for each in ignored if id(each) in memo)
    )
    new = Unit([memo[id(member)] for member in unit.modules], settings, unit.groups, made, unit.options)
    if not settings.use_orig_params:
        parameters.update(zip(unit.shards, new.shards, strict=True))
    for old in (*unit.shards, *unit.borrowed()):
        if old in parameters and parameters[old].owner is new and old.sharded is not None:
            parameters[old].set_sharded(memo[id(old.sharded)])
    return new


def _blank_copy(fsdp_param: FSDPParam, shard: FSDPParam, unit: Unit, module: nn.Module) -> FSDPParam:
    """On the meta device."""
    placing, settings = fsdp_param.placing, unit.settings
    empty = placing.wrap(torch.empty(placing.whole_shape, dtype=shard.dtensor.dtype, device="meta"))
    new = FSDPParam(
        fsdp_param.names[0],
        nn.Parameter(empty, shard.dtensor.requires_grad),
        placing,
        keeps_dtype=fsdp_param.keeps_dtype,
    )
    new.flat_shard = None if shard is fsdp_param else shard.index
    new.codec = fsdp_param.codec and Codec(
        new, fsdp_param.codec.encoding, module, settings.mp_policy, settings.offloads
    )
    return new
