"""Keeps track of which parameter of which module belongs to which unit."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.composable import is_claimed
from shoal._torch.dtensors import local_and_placements, make_dtensor
from shoal._torch.summands import make_summand
from shoal._torch.untraced import untraced
from shoal._torch.wrappers import is_wrapper
from shoal.fsdp._placing import Placing
from shoal.integrations.codecs.payloads import Codec

# A module's dictionary of parameters, and a key in it.
Place = tuple[dict[str, Any], str]

# By the id of a tensor, or the id of a dictionary with a key. A value holds what it is found by, so ids stay valid.
_registry: weakref.WeakValueDictionary[object, FSDPParam] = weakref.WeakValueDictionary()
#: Summoned parameters that tensor parallelism has cut, by id. Writes must reach them as they do shards.
summoned_parts: dict[int, DTensor] = {}
_by_layout: dict[object, weakref.WeakSet[FSDPParam]] = {}


class Slice(NamedTuple):
    """`length` elements of `parameter`, from its element `first`, that lie at `offset` in a shard."""

    parameter: FSDPParam
    first: int
    length: int
    offset: int


class FSDPParam:
    """What some places hold: `whole` during a pass or while its weights are kept, and otherwise `sharded`.

    `owner` is its unit. Without `use_orig_params` the model's own parameters have no `sharded`, and the flat ones no
    `whole`.
    """

    def __init__(self, name: str, whole: torch.Tensor | None, placing: Placing, *, keeps_dtype: bool = False) -> None:
        self.owner: Any = None
        self.names = [name]
        # Among its unit's parameters, or for a flat shard among its shards.
        self.index = -1
        self.whole = whole
        self.keeps_dtype = keeps_dtype
        self.placing = placing
        self.shape = placing.spec.shape
        self.sharded: DTensor | None = None
        # The model's own shard. `sharded` is another while `functional_call`, say, has put one in its place.
        self.own: DTensor | None = None
        self.slices: list[Slice] = []
        self.places: list[Place] = []
        # For a tensor subclass, or a shard with gather hooks.
        self.codec: Codec | None = None
        # For the copy of a unit with flat shards: the shard that the original lies in.
        self.flat_shard: int | None = None

    def join(self, owner: object, index: int) -> None:
        self.owner, self.index = owner, index
        if self.whole is not None:
            _registry[id(self.whole)] = self

    @property
    def dtensor(self) -> DTensor:
        """`sharded`, for one that is known to have it."""
        assert self.sharded is not None
        return self.sharded

    def set_whole(self, whole: torch.Tensor) -> None:
        """The one before it is still recognised, for as long as something else keeps it alive."""
        if self.whole is not None:
            weakref.finalize(self.whole, _registry.pop, id(self.whole), None)
        _registry[id(whole)] = self
        self.whole = whole

    def add_place(self, parameters: dict[str, Any], key: str) -> None:
        if (id(parameters), key) not in _registry:
            self.places.append((parameters, key))
            _registry[id(parameters), key] = self
        parameters[key] = self.sharded

    def held_places(self) -> list[Place]:
        """Outside a pass, the places in which the user has put nothing else."""
        return [(parameters, key) for parameters, key in self.places if parameters.get(key, self) is self.sharded]

    def set_sharded(self, sharded: DTensor, *, for_good: bool = True) -> None:
        """Also in the places that hold the old one."""
        if for_good:
            self.own = sharded
        for parameters, key in self.held_places():
            parameters[key] = sharded
        if fsdp_param_of(self.sharded) is self:
            del _registry[id(self.sharded)]
        _registry[id(sharded)] = self
        _by_layout.setdefault(_layout(sharded), weakref.WeakSet()).add(self)
        self.sharded, self.owner.census = sharded, None

    def adopt(self, *, keep_ties: bool) -> None:
        """Takes on a DTensor that was put in the places, as `load_state_dict(assign=True)` does.

        Any other tensor stays where it is, and the module computes with it. With `keep_ties`, one new DTensor serves
        all places of a tied parameter.
        """
        for parameters, key in self.places:
            if self.whole is not None and parameters.get(key) is self.whole:
                parameters[key] = self.own
        values = [parameters.get(key) for parameters, key in self.places]
        new = next((value for value in values if _has_dtensor(value) and value is not self.sharded), None)
        if new is None:
            if self.sharded is not None and self.held_places():
                _registry[id(self.sharded)] = self  # Another parameter may have had it meanwhile.
            return
        self.check_fits(new)
        if (other := fsdp_param_of(new)) and other.held_places():
            raise RuntimeError(
                f"shoal: parameter {self.names[0]} was replaced by the sharded parameter {other.names[0]}. Tie "
                "parameters before sharding. To borrow the values, pass `.detach()`, or use load_state_dict."
            )
        if not keep_ties and any(value is not new for value in values):
            raise RuntimeError(
                f"shoal: parameter {self.names[0]} is tied, and was replaced under only some of its names "
                f"({', '.join(self.names)}). Replace all of them with one tensor, or untie them before sharding."
            )
        for (parameters, key), value in zip(self.places, values, strict=True):
            if isinstance(value, DTensor):
                parameters[key] = new
        self.set_sharded(new, for_good=False)

    def check_fits(self, value: object, what: str = "parameter") -> None:
        old = self.sharded
        if old is None or not isinstance(value, DTensor) or _layout(value) != _layout(old):
            raise RuntimeError(
                f"shoal: {what} {self.names[0]} was replaced by a tensor that cannot be its shard. That takes a "
                "DTensor with the same shape, mesh and placements, outside any torch.func transform. Tie, resize or "
                "wrap parameters before sharding, and load values with load_state_dict or inside summon_full_params."
            )

    @untraced
    def rewrap(self) -> None:
        """Gives a whole DTensor the dtype and the device of the tensor inside it."""
        if isinstance(whole := self.whole, DTensor) and not self.codec:
            fresh: Any = self.placing.wrap(private.local_tensor(whole))
            native.repoint(whole, fresh)
            private.spec.set(whole, private.spec(fresh))

    @untraced
    def wrap_gradient(self, local: torch.Tensor, is_whole: bool) -> torch.Tensor:
        return make_summand(self, local) if is_whole else make_dtensor(local, private.spec(self.sharded))

    @untraced
    def unwrap_gradient(self, gradient: Any, is_whole: bool) -> tuple[torch.Tensor, list[native.Placement] | None]:
        if is_whole:
            return local_and_placements(gradient)
        expected = private.spec(self.sharded).placements
        if not isinstance(gradient, DTensor) or private.spec(gradient).placements != expected:
            raise RuntimeError(
                f"shoal: the gradient of {self.names[0]} was replaced by a tensor that is not a DTensor "
                f"with placements {expected}. Make it with torch.zeros_like(parameter), or set it to None."
            )
        return private.local_tensor(gradient), None


def _layout(tensor: DTensor) -> object:
    """The mesh is only described, so that this keeps no group alive."""
    return tensor.shape, tensor.placements, hash(tensor.device_mesh)


def shards_like(tensor: DTensor) -> list[DTensor]:
    """Those with its shape, mesh and placements, and such summoned parts."""
    layout = _layout(tensor)
    shards = [each.sharded for each in _by_layout.get(layout, ()) if each.sharded is not None]
    return shards + [each for each in summoned_parts.values() if _layout(each) == layout]


def is_real(tensor: DTensor) -> bool:
    return type(private.local_tensor(tensor)) is torch.Tensor and not private.local_tensor(tensor).is_meta


def share_memory(one: DTensor, other: DTensor) -> bool:
    return (
        is_real(other) and private.local_tensor(one).untyped_storage() is private.local_tensor(other).untyped_storage()
    )


def _has_dtensor(value: Any) -> bool:
    while isinstance(value, torch.Tensor) and private.is_transformed(value):
        value = private.untransformed(value)
    return isinstance(value, DTensor)


def outside_units(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`module` and the modules in it, with their prefixes, except those that an inner unit or composable DDP has."""
    yield prefix, module
    for name, inner in private.children(module).items():
        if inner is not None and not is_claimed(inner):
            yield from outside_units(inner, f"{prefix}{name}.")


def keys_of(module: nn.Module) -> list[str]:
    """Of its own parameters. A TorchScript module keeps them in something that is not quite a dictionary."""
    return [key for key, _ in private.parameters(module).items()]


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its own parameters and buffers."""
    return {
        key: each
        for key, each in (*private.parameters(module).items(), *private.buffers(module).items())
        if each is not None
    }


def fsdp_param_in(parameters: dict[str, Any], key: str) -> FSDPParam | None:
    """What the place was sharded with, whatever it holds now."""
    return _registry.get((id(parameters), key))


def fsdp_param_at(parameters: dict[str, Any], key: str) -> FSDPParam | None:
    """What the place holds."""
    value, fsdp_param = parameters[key], fsdp_param_in(parameters, key)
    if value is None:
        return fsdp_param if fsdp_param is not None and fsdp_param.sharded is None else None
    return fsdp_param_of(value)


def fsdp_param_of(tensor: object) -> FSDPParam | None:
    return _registry.get(id(tensor))


def all_shards() -> Iterator[tuple[FSDPParam, DTensor]]:
    """What the places of all sharded models in the process hold, including DTensors that no pass has taken on yet."""
    for fsdp_param in dict.fromkeys(_registry.values()):
        for parameters, key in fsdp_param.places:
            if isinstance(value := parameters.get(key), DTensor):
                yield fsdp_param, value


def is_dense(parameter: torch.Tensor) -> bool:
    """Whether the parameter is an ordinary array of numbers, which can be cut into rows."""
    return parameter.layout == torch.strided and not (
        is_wrapper(parameter) or parameter.is_quantized or parameter.is_nested
    )
