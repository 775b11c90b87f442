"""Keeps track of which parameter of which module belongs to which unit."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

if TYPE_CHECKING:
    from shoal.fsdp._unit import Unit

# A module's dictionary of parameters, and a key in it.
Place = tuple[dict[str, Any], str]

# By the id of a tensor, or the id of a dictionary with a key. A value holds what it is found by, so ids stay valid.
_registry: weakref.WeakValueDictionary[object, Managed] = weakref.WeakValueDictionary()


class Slice(NamedTuple):
    """`length` elements of `parameter`, from its element `first`, that lie at `offset` in a shard."""

    parameter: Managed
    first: int
    length: int
    offset: int


class Managed:
    """What some places hold: `whole` during a pass and `sharded` outside one.

    Without `use_orig_params` the model's own parameters have no `sharded`, and the flat ones no `whole`.
    """

    def __init__(self, unit: Unit, name: str, whole: nn.Parameter | None) -> None:
        self.unit = unit
        self.names = [name]
        self.whole = whole
        self.shape = torch.Size() if whole is None else whole.shape
        self.sharded: DTensor | None = None
        self.slices: list[Slice] = []
        self.places: list[Place] = []
        if whole is not None:
            _registry[id(whole)] = self

    def add_place(self, parameters: dict[str, Any], key: str) -> None:
        if (id(parameters), key) not in _registry:
            self.places.append((parameters, key))
            _registry[id(parameters), key] = self

    def put(self, value: torch.Tensor | None) -> None:
        for parameters, key in self.places:
            parameters[key] = value

    def set_sharded(self, sharded: DTensor) -> None:
        _registry.pop(id(self.sharded), None)
        _registry[id(sharded)] = self
        self.sharded = sharded

    def adopt(self) -> None:
        """Takes on a DTensor that was assigned to one of the places, as `load_state_dict(assign=True)` does."""
        for parameters, key in self.places:
            value = parameters.get(key)
            if value is self.sharded:
                continue
            if not self._fits(value):
                raise RuntimeError(
                    f"shoal: parameter {self.names[0]} was removed or replaced after fully_shard. Only a DTensor of "
                    "its own with the same shape and placements can replace it. Tie, resize or wrap parameters before "
                    "sharding, and load values with load_state_dict or inside summon_full_params."
                )
            self.set_sharded(value)  # type: ignore[arg-type]
            self.put(value)
            return

    def _fits(self, value: object) -> bool:
        old = self.sharded
        if old is None or not isinstance(value, DTensor) or id(value) in _registry:
            return False
        return (value.shape, value.placements, value.device_mesh) == (old.shape, old.placements, old.device_mesh)


def managed_at(parameters: dict[str, Any], key: str) -> Managed | None:
    return _registry.get((id(parameters), key)) or managed_of(parameters[key])


def managed_of(tensor: torch.Tensor | None) -> Managed | None:
    return _registry.get(id(tensor))


def is_dense(parameter: torch.Tensor) -> bool:
    """Whether the parameter is an ordinary array of numbers, which can be cut into rows."""
    wrapper = type(parameter).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return parameter.layout == torch.strided and not (wrapper or parameter.is_quantized or parameter.is_nested)
