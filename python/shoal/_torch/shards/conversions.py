"""`to()`, the casts and `to_empty()` of a sharded module."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._torch import patches, private
from shoal._torch.dtensors import give_data
from shoal.fsdp._model import Model, model_of
from shoal.fsdp._parameters import FSDPParam, fsdp_param_of, keys_of, outside_units, tensors_of
from shoal.fsdp._unit import Unit, owner_of


class _WithoutShards(dict[str, Any]):
    """Stands in for a module's parameters. `Module._apply` does not find the shards in it, but an override does."""

    def items(self) -> Any:
        return [(key, value) for key, value in super().items() if fsdp_param_of(value) is None]


@contextmanager
def _hiding_parameters(modules: Iterable[nn.Module]) -> Iterator[None]:
    originals = {module: private.parameters(module) for module in modules}
    try:
        for module, parameters in originals.items():
            vars(module)[private.parameters.name] = _WithoutShards(parameters)
        yield
    finally:
        for module, parameters in originals.items():
            parameters.update(private.parameters(module).items())
            vars(module)[private.parameters.name] = parameters


@contextmanager
def apply_to_shards(
    unit: Unit, module: nn.Module, function: Callable[[torch.Tensor], Any], recurse: bool
) -> Iterator[None]:
    """Converts the shards that `module` holds outside inner units, and hides them from `Module._apply` meanwhile."""
    for owner in unit.with_lenders():
        owner.settle()
    model = model_of(unit)
    modules = list(dict.fromkeys(inner for _, inner in outside_units(module))) if recurse else [module]
    places = {(inner, key): tensor for inner in modules for key, tensor in tensors_of(inner).items()}
    on_meta = [place for place, tensor in places.items() if tensor.is_meta]
    unfilled = {place: tensor.dtype for place, tensor in places.items() if model.uninitialised.is_unfilled(*place)}
    shards = {
        place: each.sharded
        for place, tensor in places.items()
        if (each := fsdp_param_of(tensor)) and each.sharded is tensor
    }

    for shard in {id(shard): shard for shard in shards.values()}.values():
        _convert(shard, function)
    for owner in dict.fromkeys(
        owner_of(fsdp_param) for shard in shards.values() if (fsdp_param := fsdp_param_of(shard))
    ):
        owner.core.release_memory()
    with _hiding_parameters(inner for inner, _ in shards):
        yield
    # A cast does not keep the mark's bits.
    _mark(model, [*on_meta, *(place for place, dtype in unfilled.items() if getattr(*place).dtype != dtype)])


def _convert(shard: DTensor, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Applies one of `Module._apply`'s functions to the shard and its gradient, in place."""
    gradient = shard.grad
    with torch.no_grad():
        give_data(shard, function(shard))
        if isinstance(gradient, DTensor):
            give_data(gradient, function(gradient))


def convert_inner_modules(unit: Unit) -> None:
    """Gives the modules inside the unit the same conversions. They keep their classes."""
    for _, module in unit.own_modules():
        if module not in unit.modules and any(unit.held_by(module)):
            patches.set_on(module, patches.CONVERSIONS, functools.partial(_apply_to_inner, module))


def _apply_to_inner(module: nn.Module, fn: Callable[[torch.Tensor], Any], recurse: bool = True) -> Any:
    held = [fsdp_param for _, fsdp_param in Unit.held_by(module)]
    for fsdp_param in held:
        flat = (
            each for each in owner_of(fsdp_param).shards if any(part.parameter is fsdp_param for part in each.slices)
        )
        shard = next(flat).sharded if fsdp_param.sharded is None else None
        if shard is not None and fn(private.local_tensor(shard)[:0]).dtype != shard.dtype:
            raise RuntimeError(f"shoal: {fsdp_param.names[0]} lies in a flat shard, so only its whole unit can be cast")
    if held and all(
        private.parameters(module)[key] is each.whole and _keeps(fn, each) for key, each in Unit.held_by(module)
    ):
        # Such as `model.head.to(device)` in a loss, which goes on to use the whole parameters.
        with _hiding_parameters([module]):
            return private.apply(type(module))(module, fn, recurse)
    # With a tie, they have several owners.
    for owner in dict.fromkeys(map(owner_of, held)):
        owner.settle()
    with apply_to_shards(owner_of(held[0]), module, fn, recurse) if held else nullcontext():
        return private.apply(type(module))(module, fn, recurse)


def _keeps(function: Callable[[torch.Tensor], Any], fsdp_param: FSDPParam) -> bool:
    """Whether the function would leave the shard as it is."""
    if fsdp_param.sharded is None:
        return False
    probe = torch.empty(0, dtype=fsdp_param.sharded.dtype, device=fsdp_param.sharded.device)
    return function(probe) is probe


def empty_out(unit: Unit, module: nn.Module, to_empty: Callable[[], object], device: Any, recurse: bool) -> None:
    """Runs `to_empty`, but buffers that have values keep them."""
    modules = list(module.modules()) if recurse else [module]
    kept = [
        (inner, key, buffer)
        for inner in modules
        for key, buffer in private.buffers(inner).items()
        if buffer is not None and not buffer.is_meta
    ]
    to_empty()
    for inner, key, buffer in kept:
        private.buffers(inner)[key] = buffer.to(device)
    _mark(model_of(unit), [(inner, key) for inner in modules for key in keys_of(inner)])


def _mark(model: Model, places: Iterable[tuple[nn.Module, str]]) -> None:
    for module, key in places:
        if (tensor := getattr(module, key)) is not None and not tensor.is_meta:
            model.uninitialised.add(module, key)
            model.is_ready = False
    model.uninitialised.watch_random_fills()
