"""The Python side of one of the engine's units: its modules, and where they hold its parameters."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

import torch
from torch import nn

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.dtensors import give_data, local_of, make_dtensor
from shoal._torch.untraced import untraced
from shoal._torch.wrappers import is_wrapper
from shoal.fsdp._census import Census, take_census
from shoal.fsdp._mesh import Groups
from shoal.fsdp._parameters import FSDPParam, fsdp_param_at, keys_of, outside_units
from shoal.fsdp._settings import Settings
from shoal.fsdp._shards import describe_parameter, make_shards
from shoal.integrations.codecs.encodings import Encoding, has_hooks
from shoal.integrations.codecs.payloads import Codec
from shoal.integrations.custom_comms import CustomComms

_numbers = itertools.count()


def unit_of(module: nn.Module) -> Unit | None:
    return module.__dict__.get("_shoal_unit")


def units_in(module: nn.Module) -> list[Unit]:
    return list(dict.fromkeys(unit for inner in module.modules() if (unit := unit_of(inner))))


def _outermost_units(module: nn.Module) -> Iterator[Unit]:
    for child in module.children():
        yield from [unit] if (unit := unit_of(child)) else _outermost_units(child)


def owner_of(fsdp_param: FSDPParam) -> Unit:
    return cast(Unit, fsdp_param.owner)


def unit_with(core: native.Unit) -> Unit:
    return cast(Unit, core.owner)


class Unit:
    """Making one is a collective, and shards the parameters that are `new`. `options` are given for a unit's copy."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        settings: Settings,
        groups: Groups,
        new: Mapping[torch.Tensor, FSDPParam],
        options: native.UnitOptions | None = None,
    ) -> None:
        self.modules, self.settings, self.groups, self.number = list(modules), settings, groups, next(_numbers)
        self.name = "+".join(type(module).__name__ for module in modules)
        self._prefixes = [""] * len(modules)
        self.parameters = list(new.values())
        self.shards = self.parameters
        # For each of `modules`, the parameters under it but in no child unit, own or borrowed, by their names there.
        self.named: dict[nn.Module, dict[str, FSDPParam]] = {module: {} for module in modules}
        self.ignored_places: set[tuple[nn.Module, str]] = set()
        self.casts_inputs = settings.mp_policy.param_dtype is not None or groups.device.type != "cpu"
        self.has_guests = False
        self.open_calls = 0
        self.model: object = None
        self.census: Census | None = None

        found = self._find_places(new)
        for index, fsdp_param in enumerate(self.parameters):
            fsdp_param.join(self, index)
        self.options = options or settings.core(groups.device, list(new), (each for _, each in self.own_modules()))
        self.core = native.Unit(self, self.name, [*map(describe_parameter, self.parameters)], groups.core, self.options)
        self.core.owner, self.core.controls.stands_in = self, settings.stands_in
        self.comms = CustomComms(self.core, [groups, *(each.placing.groups for each in self.parameters)])
        shards = make_shards(self.core, new, settings, self.modules[0])
        self.shards = self.parameters if settings.use_orig_params else shards
        for fsdp_param, module, key in found:
            fsdp_param.rewrap()
            fsdp_param.add_place(private.parameters(module), key)
        for child in dict.fromkeys(unit for top in modules for unit in _outermost_units(top)):
            self.core.contain(child.core)
        for lender in dict.fromkeys(map(owner_of, self.borrowed())):
            self.core.borrow(lender.core)

    def own_modules(self) -> Iterator[tuple[str, nn.Module]]:
        """With their prefixes in the model, once that is known."""
        for top, prefix in zip(self.modules, self._prefixes, strict=True):
            yield from outside_units(top, prefix)

    @staticmethod
    def held_by(module: nn.Module) -> Iterator[tuple[str, FSDPParam]]:
        return ((key, each) for key in keys_of(module) if (each := fsdp_param_at(private.parameters(module), key)))

    def _find_places(self, new: Mapping[torch.Tensor, FSDPParam]) -> list[tuple[FSDPParam, nn.Module, str]]:
        found = []
        for top, prefix, module in ((each, *entry) for each in self.modules for entry in outside_units(each)):
            for key, parameter in private.parameters(module).items():
                fsdp_param = fsdp_param_at(private.parameters(module), key)
                if fsdp_param and any(top in outer.modules() for outer in owner_of(fsdp_param).modules):
                    raise ValueError(f"shoal: shard {self.name} before {owner_of(fsdp_param).name}, which contains it")
                if fsdp_param := fsdp_param or new.get(parameter):
                    self.named[top][prefix + key] = fsdp_param
                    found.append((fsdp_param, module, key))
                elif parameter in self.settings.ignored_params:
                    self.ignored_places.add((module, key))
        return found

    def borrowed(self) -> list[FSDPParam]:
        return [each for named in self.named.values() for each in named.values() if each.owner is not self]

    def with_lenders(self) -> list[Unit]:
        """This unit, and those whose parameters its modules use too."""
        return [self, *map(unit_with, self.core.lenders())]

    def members(self) -> list[FSDPParam]:
        return list(dict.fromkeys([*self.parameters, *self.shards]))

    def rename(self, paths: list[str]) -> None:
        """Takes each module's path in the model, after the parameters have been given their full names."""
        self._prefixes = [path and f"{path}." for path in paths]
        self.name = "+".join(path or "root" for path in paths)
        self.core.rename(self.name, [fsdp_param.names for fsdp_param in self.parameters])

    def find_late_codecs(self) -> None:
        """A collective. A plain shard may get gather hooks, or give way to a tensor subclass, until the first pass."""
        self.settle()
        plain = ((each, local_of(each.dtensor)) for each in self.shards if not each.codec)
        if not (late := [each for each, local in plain if has_hooks(local) or is_wrapper(local)]):
            return
        if unfit := [each.names[0] for each in late if each.whole is None or not each.shape]:
            raise ValueError(f"shoal: {unfit[0]} is a flat shard or a scalar, so it takes no hooks and no subclass")
        for _, module in self.own_modules():
            for each in (each for _, each in self.held_by(module) if each in late and not each.codec):
                each.codec = Codec(
                    each, Encoding(None, {}, {}), module, self.settings.mp_policy, self.settings.offloads
                )
        self.core.set_codecs({each.index: each.codec for each in late if each.codec})

    @untraced
    def adopt(self, members: Iterable[FSDPParam], keep_ties: bool = False) -> None:
        try:
            for each in members:
                each.adopt(keep_ties=keep_ties)
        finally:
            self._note_guests()

    def _note_guests(self) -> None:
        self.has_guests = any(shard.sharded is not shard.own for shard in self.shards)

    @untraced
    def take_census(self) -> None:
        places = {(id(private.parameters(module)), key) for module, key in self.ignored_places}
        self.census = take_census(
            self.own_modules(),
            lambda parameters, key: (id(parameters), key) in places or parameters[key] in self.settings.ignored_params,
            allows_strays=self.settings.stands_in,
        )
        if self.census.strays:
            units_with_strays[self] = None

    def is_resting(self) -> bool:
        return not (self.core.is_summoned() or self.core.is_running())

    def put_shards_back(self) -> None:
        """Needs no other rank."""
        self.core.put_shards_back()
        if self.has_guests and self.is_resting():
            self.adopt(self.members())

    def settle(self, *, keep_ties: bool = False) -> None:
        """Makes sure that the modules hold the shards, and that `shards` knows of any that were replaced."""
        self.put_shards_back()
        if self.is_resting():
            self.adopt(self.members(), keep_ties)
            for shard in self.shards:
                shard.own = shard.sharded if isinstance(shard.sharded, nn.Parameter) else shard.own
            self._note_guests()

    def allocate_shards(self, *, in_place: bool = False) -> list[FSDPParam]:
        """Gives memory to the shards on the meta device, which keep their identity. Returns what they hold.

        With `in_place` it is the engine's own, where that fits.
        """
        self.settle()
        device, held = "cpu" if self.settings.offloads else self.groups.device, []
        for shard in self.shards:
            if (dtensor := shard.dtensor).is_meta:
                like = private.local_tensor(dtensor)
                own = self.core.blank_shard(shard.index) if in_place else None
                if own is None or (own.dtype, own.shape) != (like.dtype, like.shape):
                    own = (torch.empty_like if shard.codec else torch.zeros_like)(like, device=device)
                give_data(dtensor, make_dtensor(own, private.spec(dtensor)))
                held += [shard, *(part.parameter for part in shard.slices)]
        return held


# Those whose modules may have parameters that no unit has.
units_with_strays: weakref.WeakKeyDictionary[Unit, None] = weakref.WeakKeyDictionary()
