"""Deferred initialisation of a model that was built on the meta device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.dtensors import local_of
from shoal.fsdp._parameters import FSDPParam, fsdp_param_at
from shoal.fsdp._summon import summon
from shoal.fsdp._uninitialised import Uninitialised, is_marked, never_initialised
from shoal.fsdp._unit import unit_of, units_in

_Initialiser = Callable[[nn.Module], object]


def materialize(module: nn.Module, init_fn: _Initialiser | None = None, *, device: Any = None) -> None:
    """Allocates and initialises what is on the meta device, and leaves the rest as it is. All ranks must call it.

    `init_fn` is called on each submodule, children first, while that submodule's unit is whole. With the same seed on
    all ranks the weights are therefore those that the same call gives an unsharded model in one process.

    Args:
        init_fn: By default a Hugging Face model's `_init_weights`, or else each module's `reset_parameters`.
        device: For tensors outside any unit. The default is the CPU.

    Raises:
        RuntimeError: `init_fn` gave no values to some tensors, which it names.
    """
    units = units_in(module)
    empty = _Allocation({fsdp_param for unit in units for fsdp_param in unit.allocate_shards()})
    empty.allocate(module, torch.device(device or "cpu"))
    empty.unfinished.watch_random_fills()
    try:
        with torch.no_grad():
            _initialise(module, init_fn or _reset, init_fn is None, empty.places, set())
    finally:
        empty.unfinished.stop_watching()

    if units:
        empty.unfinished.finish(module.named_modules(), units)
    elif names := [name for name, tensor in _tensors(module) if id(tensor) in empty.made and is_marked(tensor)]:
        raise never_initialised(names)


def _tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


class _Allocation:
    """Replaces meta tensors with marked ones, and marks the shards of `sharded`. Tied tensors stay tied."""

    def __init__(self, sharded: set[FSDPParam]) -> None:
        self._sharded = sharded
        self.places: set[tuple[nn.Module, str]] = set()
        self.unfinished = Uninitialised()
        self.made: set[int] = set()
        self._replacements: dict[torch.Tensor, torch.Tensor] = {}

    def allocate(self, module: nn.Module, device: torch.device) -> None:
        if unit := unit_of(module):
            device = unit.groups.device
        for tensors in (private.parameters(module), private.buffers(module)):
            for key, tensor in tensors.items():
                if fsdp_param := fsdp_param_at(tensors, key):
                    was_meta = fsdp_param in self._sharded
                elif was_meta := tensor is not None and tensor.is_meta:
                    tensors[key] = self._replace(tensor, device)
                if was_meta:
                    self.places.add((module, key))
                    if tensors[key] is not None:
                        self.unfinished.add(module, key)
        for child in module.children():
            self.allocate(child, device)

    def _replace(self, tensor: Any, device: torch.device) -> Any:
        if tensor not in self._replacements:
            real = torch.empty_like(tensor, device=device)
            if isinstance(tensor, nn.Parameter):
                real = nn.Parameter(real, tensor.requires_grad)
            real.__dict__.update(tensor.__dict__)
            self._replacements[tensor] = real
            self.made.add(id(real))
        return self._replacements[tensor]


def _reset(module: nn.Module) -> None:
    if reset := getattr(module, "reset_parameters", None) or getattr(module, private.reset_parameters.name, None):
        reset()


def _initialise(
    module: nn.Module, init_fn: _Initialiser, by_default: bool, empty: set[tuple[nn.Module, str]], done: set[nn.Module]
) -> None:
    places = [
        (inner, key) for inner in module.modules() for key in (*private.parameters(inner), *private.buffers(inner))
    ]
    if module in done or empty.isdisjoint(places):
        return
    done.add(module)
    if by_default:
        init_fn = getattr(module, "_init_weights", init_fn)
    unit = unit_of(module)
    with summon([unit] if unit else [], native.Summoning.INITIALISE):
        for child in module.children():
            _initialise(child, init_fn, by_default, empty, done)
        loaded = [tensor for place in places if place not in empty and (tensor := getattr(*place)) is not None]
        owns_empty = any(inner is module for inner, _ in empty.intersection(places))
        if owns_empty or not any(isinstance(tensor, nn.Parameter) for tensor in loaded):
            saved = [local_of(tensor).clone() for tensor in loaded]
            init_fn(module)
            for tensor, values in zip(loaded, saved, strict=True):
                local_of(tensor).copy_(values)
