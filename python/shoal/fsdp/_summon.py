"""Whole parameters for a while, outside a pass."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal._torch import private
from shoal.fsdp._checkpointing import state_dict_name
from shoal.fsdp._dtensors import local_of, make_dtensor
from shoal.fsdp._parameters import is_dense, managed_of
from shoal.fsdp._tree import tree_of
from shoal.fsdp._uninitialised import as_unfilled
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
def summon(units: Iterable[Unit], *, writeback: bool, initialising: bool = False) -> Iterator[None]:
    """With `initialising`, a parameter that tensor parallelism has cut takes random fills as a whole one would."""
    units = list(dict.fromkeys(each for named in units for each in (named, *named.lenders)))
    if writeback and not initialising:
        _refuse_shared_memory(units)
    with ExitStack() as stack:
        for unit in units:
            if unit.summoned or (unit.payloads and initialising):
                continue
            stack.enter_context(
                _show_subclasses(unit, writeback) if unit.payloads else _show(unit, writeback, initialising)
            )
        yield


@contextmanager
def show_state(module: nn.Module, state: dict[str, torch.Tensor]) -> Iterator[None]:
    """For reading, on this rank alone: `module` has its first classes, and the tensors of its full state dict."""
    named = module.named_parameters(remove_duplicate=False)
    wholes = {
        managed: state[state_dict_name(name).replace(f"{private.COMPILED}.", "")]
        for name, each in named
        if (managed := managed_of(each))
    }
    with ExitStack() as stack:
        for unit in units_in(module):
            stack.enter_context(_in_places(unit, [nn.Parameter(wholes[each], False) for each in unit.parameters]))
            for member in unit.modules if unit.leads else ():
                stack.callback(object.__setattr__, member, "__class__", type(member))
                object.__setattr__(member, "__class__", member._shoal_original_class)
        yield


def _refuse_shared_memory(units: list[Unit]) -> None:
    """The copies of two such parameters would be independent, and the last one to be written back would win.

    A collective, because an empty shard does not show whose memory it has.
    """
    for unit in units:
        unit.settle()
    trees = dict.fromkeys(map(tree_of, units))
    shards = [pair for tree in trees for unit in tree.units for pair in zip(unit.shards, unit.dtensors, strict=True)]
    firsts: dict[tuple[int, int], int] = {}
    found = torch.full((), -1, device="cpu")
    for index, (shard, dtensor) in enumerate(shards):
        if is_dense(local := local_of(dtensor)) and not local.is_meta and local.numel():
            first = firsts.setdefault((private.storage_id(local.untyped_storage()), int(local.storage_offset())), index)
            if first != index and (shard.owner in units or shards[first][0].owner in units):
                found.fill_(first * len(shards) + index)
    for group, device in {unit.groups.shard: unit.groups.device for unit in units if not unit.summoned}.items():
        native.Mesh(device, group, None, None).maximum(device, "look for parameters that share memory", found)
    if found >= 0:
        one, other = (shards[index][0].names[0] for index in divmod(int(found), len(shards)))
        raise RuntimeError(
            f"shoal: parameters {one} and {other} share their memory, so whole copies of them cannot be written back. "
            "Give one a clone, or summon them with writeback=False."
        )


@contextmanager
def _in_places(unit: Unit, copies: list[torch.Tensor]) -> Iterator[list[torch.Tensor | None]]:
    """Once the scope has ended without an exception, the list has what each parameter's places held."""
    places = {managed: managed.held_places() for managed in unit.managed()}
    values: list[torch.Tensor | None] = []
    unit.summoned = True
    try:
        shown = dict.fromkeys(unit.shards) | dict(zip(unit.parameters, copies, strict=True))
        for managed, value in shown.items():
            for parameters, key in places[managed]:
                parameters[key] = value
        yield values
        for managed, copy in zip(unit.parameters, copies, strict=True):
            held = [parameters.get(key) for parameters, key in places[managed]]
            values.append(next((value for value in held if value is not copy), copy))
    finally:
        unit.summoned = False
        for managed, held_places in places.items():
            for parameters, key in held_places:
                parameters[key] = managed.sharded


@contextmanager
def _show(unit: Unit, writeback: bool, initialising: bool) -> Iterator[None]:
    unit.settle()
    copies: list[torch.Tensor] = []
    for managed, plain in zip(unit.parameters, unit.core.summon(), strict=True):
        outer = managed.placing.outer if initialising or managed.placing.wrapped else None
        copies.append(
            nn.Parameter(plain if outer is None else make_dtensor(plain.detach(), outer), plain.requires_grad)
        )
        if outer is not None and initialising:
            as_unfilled(copies[-1])
    values: list[torch.Tensor | None] = []
    try:
        with _in_places(unit, copies) as values:
            yield
    finally:
        unit.core.dismiss([_unwrapped(each) if isinstance(each, DTensor) else each for each in values], writeback)


def _unwrapped(copy: DTensor) -> torch.Tensor:
    """With all that the engine reads from a copy."""
    plain = local_of(copy).detach().requires_grad_(copy.requires_grad)
    if copy.is_leaf and copy.grad is not None:
        plain.grad = torch.zeros_like(plain)
    if private.version(copy):
        torch.autograd.graph.increment_version(plain)
    return plain


@contextmanager
def _show_subclasses(unit: Unit, writeback: bool) -> Iterator[None]:
    """There is no way back from a decoded parameter to its shards."""
    assert unit.payloads is not None
    tree_of(unit).start()
    unit.settle()
    copies = unit.payloads.copies()
    versions = [private.version(copy) for copy in copies]
    with _in_places(unit, copies) as values:
        yield
    for managed, copy, version, value in zip(unit.parameters, copies, versions, values, strict=True):
        if writeback and (value is not copy or private.version(copy) != version):
            raise RuntimeError(
                f"shoal: parameter {managed.names[0]} is a tensor subclass, and a change to its summoned copy cannot "
                "be written back. Use load_state_dict."
            )
