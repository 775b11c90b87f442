"""Whole parameters for a while, outside a pass."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.dtensors import local_of, make_dtensor
from shoal._torch.unfilled import Unfilled
from shoal.fsdp._model import model_of
from shoal.fsdp._parameters import FSDPParam, Place, fsdp_param_of, summoned_parts
from shoal.fsdp._state_dict import state_dict_name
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
    with summon(units, native.Summoning.WRITE if writeback else native.Summoning.READ):
        yield


@contextmanager
def summon(
    units: Iterable[Unit], purpose: native.Summoning, substitutes: Mapping[FSDPParam, torch.Tensor] | None = None
) -> Iterator[None]:
    if substitutes is None:
        units = dict.fromkeys(each for named in units for each in named.with_lenders())
    units = [unit for unit in units if not unit.core.is_summoned()]
    for model in dict.fromkeys(map(model_of, units)):
        if purpose == native.Summoning.WRITE and not model.core.is_started():
            model.name_units()
    for unit in units:
        if purpose in (native.Summoning.READ, native.Summoning.WRITE) and any(each.codec for each in unit.parameters):
            model_of(unit).start()
        unit.settle()
    summons, values = native.Summons([unit.core for unit in units], purpose), []
    # Flat shards leave their places empty.
    shown: dict[FSDPParam, torch.Tensor | None] = {
        each: None for unit in units for each in unit.shards if each.whole is None
    }
    places: dict[FSDPParam, list[Place]] = {}
    try:
        for unit, copies in zip(units, summons.copies(), strict=True):
            for each, copy in zip(unit.parameters, copies, strict=True):
                if substitutes is not None:
                    shown[each] = nn.Parameter(substitutes[each], False)
                elif copy is not None:
                    shown[each] = copy if each.codec else _as_parameter(each, copy, purpose)
        places = {each: each.held_places() for each in shown}
        _put(places, shown)
        summoned_parts.update({id(each): each for each in shown.values() if type(each) is DTensor})
        yield
        if substitutes is None:
            values = [
                [_found(each, shown.get(each), places.get(each, [])) for each in unit.parameters] for unit in units
            ]
    finally:
        for value in shown.values():
            summoned_parts.pop(id(value), None)
        _put(places, {each: each.sharded for each in places})
        summons.end(values)


@contextmanager
def show_state(module: nn.Module, state: dict[str, torch.Tensor]) -> Iterator[None]:
    """For reading, on this rank alone: `module` has its first classes, and the tensors of its full state dict."""
    named = module.named_parameters(remove_duplicate=False)
    wholes = {
        fsdp_param: state[state_dict_name(name).replace(f"{private.COMPILED}.", "")]
        for name, each in named
        if (fsdp_param := fsdp_param_of(each))
    }
    with ExitStack() as stack:
        stack.enter_context(summon(units_in(module), native.Summoning.SUBSTITUTE, wholes))
        for member in (each for unit in units_in(module) for each in unit.modules):
            stack.callback(object.__setattr__, member, "__class__", type(member))
            object.__setattr__(member, "__class__", member._shoal_original_class)
        yield


def _put(places: dict[FSDPParam, list[Place]], values: Mapping[FSDPParam, torch.Tensor | None]) -> None:
    for fsdp_param, own in places.items():
        for parameters, key in own:
            parameters[key] = values[fsdp_param]


def _as_parameter(fsdp_param: FSDPParam, copy: torch.Tensor, purpose: native.Summoning) -> torch.Tensor:
    """While it is initialised, one that tensor parallelism has cut takes random fills as a whole one would."""
    initialising, outer = purpose == native.Summoning.INITIALISE, fsdp_param.placing.outer
    if outer is None or not (initialising or fsdp_param.placing.wrapped):
        return nn.Parameter(copy, copy.requires_grad)
    parameter = nn.Parameter(make_dtensor(copy.detach(), outer), copy.requires_grad)
    if initialising:
        parameter.__class__ = Unfilled  # type: ignore[assignment]
    return parameter


def _found(fsdp_param: FSDPParam, copy: torch.Tensor | None, places: list[Place]) -> torch.Tensor | None:
    """The copy, or what the user has put in one of its places, with all that the engine reads from it."""
    value = next((held for parameters, key in places if (held := parameters.get(key)) is not copy), copy)
    if fsdp_param.codec or not isinstance(value, DTensor):
        return value
    plain = local_of(value).detach().requires_grad_(value.requires_grad)
    if value.is_leaf and value.grad is not None:
        plain.grad = torch.zeros_like(plain)
    if private.version(value):
        torch.autograd.graph.increment_version(plain)
    return plain
