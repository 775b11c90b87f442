"""The Python side of one of the engine's units: its modules, and where they hold its parameters."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.untraced import untraced
from shoal.fsdp._buffers import prepare_modules
from shoal.fsdp._census import Census
from shoal.fsdp._collectives import Collective, through_input_function
from shoal.fsdp._division import Entry, Share
from shoal.fsdp._dtensors import give_data, make_dtensor
from shoal.fsdp._mesh import twin_of
from shoal.fsdp._other_dims import settle_gradient
from shoal.fsdp._parameters import Managed, keys_of, managed_at, outside_units
from shoal.fsdp._payloads import Payloads
from shoal.fsdp._settings import Settings
from shoal.fsdp._shards import describe_parameter, make_shards
from shoal.fsdp._shared_memory import Overlap, find_overlaps, keep_tied
from shoal.fsdp._strays import note_strays
from shoal.fsdp._summands import make_summand

_numbers = itertools.count()


def unit_of(module: nn.Module) -> Unit | None:
    return module.__dict__.get("_shoal_unit")


def units_in(module: nn.Module) -> list[Unit]:
    leaders = dict.fromkeys(unit for inner in module.modules() if (unit := unit_of(inner)))
    return [unit for leader in leaders for unit in (leader, *leader.companions)]


def _outermost_units(module: nn.Module) -> Iterator[Unit]:
    for child in module.children():
        yield from [unit] if (unit := unit_of(child)) else _outermost_units(child)


def owner_of(managed: Managed) -> Unit:
    return cast(Unit, managed.owner)


class Unit:
    """Making one is a collective, and shards the parameters of `share`.

    The modules of one call of `fully_shard` may need several, one for each mesh and one for tensor subclasses. They
    are made in a row, each with the earlier ones as its `siblings`. The last `leads`, and the others are then its
    companions. `options` are given for the copy of a unit.
    """

    core: native.Unit

    def __init__(
        self,
        modules: Sequence[nn.Module],
        settings: Settings,
        share: Share,
        siblings: Sequence[Unit],
        *,
        leads: bool,
        options: native.UnitOptions | None = None,
    ) -> None:
        self.modules, self.settings, self.number = list(modules), settings, next(_numbers)
        self.name = "+".join(type(module).__name__ for module in modules)
        self._prefixes = [""] * len(modules)
        self.groups, self.leads = share.groups, leads
        self.companions = list(siblings) if leads else []
        self.entries: dict[Managed, Entry] = {}
        self.payloads: Payloads | None = None
        self.parameters: list[Managed] = []
        self.shards: list[Managed] = []
        self.lenders: list[Unit] = []
        # For each of `modules`, the parameters under it but in no child unit, own or borrowed, by their names there.
        self.named: dict[nn.Module, dict[str, Managed]] = {module: {} for module in modules}
        self.ignored_places: set[tuple[nn.Module, str]] = set()
        self.casts_inputs = settings.mp_policy.param_dtype is not None or self.groups.device.type != "cpu"
        self.summoned = self.has_guests = False
        self.open_calls = 0
        self.tree: object = None
        self.prefetches: dict[str, list[Unit]] = {}
        self.has_separate_group = self.may_be_unused = False
        self.input_function: Any = None
        # The engine holds these weakly.
        self.collectives: dict[str, Collective | None] = {}
        self.all_reduce_hook: Callable[[torch.Tensor], None] | None = None
        # PythonAdapter reads these.
        self.places: list[tuple[dict[str, Any], str, torch.Tensor | None, torch.Tensor | None]] = []
        self.dtensors: list[DTensor] = []
        self.census: Census | None = None

        inner = list(dict.fromkeys(module for _, module in self.own_modules()))
        self.children = list(dict.fromkeys(unit for top in modules if leads for unit in _outermost_units(top)))
        found = self._find_parameters(share, siblings)
        self.options = options or self._choose_options(inner, list(share.entries))
        overlaps = find_overlaps(self.parameters)
        self._make_core(siblings, [module for _, module, _ in found], [managed for managed, _, _ in found])
        for managed, module, key in found:
            managed.add_place(private.parameters(module), key)
        self.overlaps: list[Overlap] = overlaps
        model = dict.fromkeys([*(unit for top in modules for unit in units_in(top)), *siblings, self])
        keep_tied([each for unit in model for each in unit.overlaps], model)
        for unit in (self, *self.lenders):
            unit.list_places()
        self._link_cores()
        if leads and options is None:
            prepare_modules(inner, self.groups.device, settings)

    def own_modules(self) -> Iterator[tuple[str, nn.Module]]:
        """With their prefixes in the model, once that is known."""
        for top, prefix in zip(self.modules, self._prefixes, strict=True):
            yield from outside_units(top, prefix)

    @staticmethod
    def held_by(module: nn.Module) -> Iterator[tuple[str, Managed]]:
        return ((key, each) for key in keys_of(module) if (each := managed_at(private.parameters(module), key)))

    def _find_parameters(self, share: Share, siblings: Sequence[Unit]) -> list[tuple[Managed, nn.Module, str]]:
        # Nothing is registered until every parameter has been accepted.
        accepted = []
        for top, prefix, module in ((each, *entry) for each in self.modules for entry in outside_units(each)):
            for key, parameter in private.parameters(module).items():
                managed = managed_at(private.parameters(module), key)
                owner = owner_of(managed) if managed else None
                if owner and owner not in siblings and any(top in outer.modules() for outer in owner.modules):
                    raise ValueError(f"shoal: shard {self.name} before {owner.name}, which contains it")
                if (managed and self.leads) or parameter in share.entries:
                    accepted.append((top, prefix + key, module, key))
                elif parameter in self.settings.ignored_params:
                    self.ignored_places.add((module, key))

        found = []
        for top, name, module, key in accepted:
            managed = managed_at(private.parameters(module), key)
            if managed is None:
                unique = name if len(self.modules) == 1 else f"{self.modules.index(top)}.{name}"
                entry = share.entries[new := cast(nn.Parameter, private.parameters(module)[key])]
                managed = Managed(self, unique, new, entry.placing, keeps_dtype=entry.keeps_dtype)
                managed.index = len(self.parameters)
                self.parameters.append(managed)
                self.entries[managed] = entry
            elif managed.owner not in (self, *self.lenders):
                self.lenders.append(owner_of(managed))
            self.named[top][name] = managed
            found.append((managed, module, key))
        return found

    def _choose_options(self, inner: list[nn.Module], parameters: list[nn.Parameter]) -> native.UnitOptions:
        options = self.settings.core(self.groups.device, parameters)
        renorms = any(isinstance(each, (nn.Embedding, nn.EmbeddingBag)) and each.max_norm is not None for each in inner)
        has_values = not any(entry.encoding for entry in self.entries.values())
        options.writes_weights = has_values and (self.settings.writes_weights or renorms)
        return options

    def _make_core(self, siblings: Sequence[Unit], holders: list[nn.Module], held: list[Managed]) -> None:
        originals = [cast(torch.Tensor, managed.whole) for managed in self.parameters]
        described = [describe_parameter(managed, entry) for managed, entry in self.entries.items()]
        sibling = siblings[0].core if siblings else None
        self.core = native.Unit(self, self.name, described, self.groups.core(), self.options, sibling)
        self.core.set_stands_in(self.settings.stands_in)
        for index, entry in enumerate(self.entries.values()):
            if entry.placing.wrapped and not entry.encoding:
                self.core.set_wrapper(index, originals[index])
        self.rewrap()
        by_parameter = dict(zip(self.parameters, originals, strict=True))
        self.shards = make_shards(self, self.core, by_parameter, self.settings, self.modules[0])
        encoded = [
            (each, entry.encoding, holders[held.index(each)]) for each, entry in self.entries.items() if entry.encoding
        ]
        self.payloads = Payloads(encoded, self.groups, self.settings.mp_policy) if encoded else None

    def _link_cores(self) -> None:
        for child in self.children:
            self.core.contain(child.core)
        for companion in self.companions:
            self.core.accompany(companion.core)
        for lender in self.lenders:
            if lender not in self.companions:
                self.core.borrow(lender.core)

    def start_companions(self) -> None:
        """A collective, before the first pass. Tensor subclasses get their whole parameters."""
        for unit in self.companions:
            if unit.payloads is not None and unit.payloads.core is None:
                unit.settle()
                for index, whole in enumerate(unit.payloads.start(self.core, self.name, unit.options)):
                    unit.core.set_wrapper(index, whole)
                    unit.parameters[index].set_whole(whole)
                unit.list_places()
                self.core.accompany(unit.cores()[-1])

    def cores(self) -> list[native.Unit]:
        return [self.core, *([self.payloads.core] if self.payloads and self.payloads.core else [])]

    @untraced
    def rewrap(self) -> None:
        """Gives each whole DTensor the dtype and the device of the tensor inside it."""
        for managed, entry in self.entries.items():
            if isinstance(whole := managed.whole, DTensor) and not entry.encoding:
                fresh: Any = entry.placing.wrap(private.local_tensor(whole))
                native.repoint(whole, fresh)
                private.spec.set(whole, private.spec(fresh))

    def rename(self, paths: list[str]) -> None:
        """Takes each module's path in the model, after the parameters have been given their full names."""
        self._prefixes = [path and f"{path}." for path in paths]
        self.name = "+".join(path or "root" for path in paths)
        self.core.rename(self.name, [managed.names for managed in self.parameters])

    def managed(self) -> list[Managed]:
        return list(dict.fromkeys([*self.parameters, *self.shards]))

    def borrowed(self) -> list[Managed]:
        return [each for named in self.named.values() for each in named.values() if each.owner is not self]

    def list_places(self) -> None:
        """Tells the engine what to swap the shards with."""
        self.places = [(*place, each.whole, each.sharded) for each in self.managed() for place in each.places]
        dtensors = [shard.sharded for shard in self.shards if shard.sharded is not None]
        if list(map(id, dtensors)) != list(map(id, self.dtensors)):
            self.dtensors, self.census = dtensors, None
        self.has_guests = any(shard.sharded is not shard.own for shard in self.shards)

    @untraced
    def adopt(self, keep_ties: bool = False) -> None:
        try:
            for each in self.managed():
                each.adopt(keep_ties=keep_ties)
        finally:
            self.list_places()

    @untraced
    def recount(self) -> None:
        places = {(id(private.parameters(module)), key) for module, key in self.ignored_places}
        self.census = Census(
            self.own_modules() if self.leads else (),
            lambda parameters, key: (id(parameters), key) in places or parameters[key] in self.settings.ignored_params,
            self.overlaps,
            allows_strays=self.settings.stands_in,
        )
        note_strays(self.census, self.groups)

    def put_shards_back(self) -> None:
        """Needs no other rank."""
        for core in self.cores():
            core.put_shards_back()
        if self.has_guests and not (self.summoned or self.core.is_running()):
            self.adopt()

    def settle(self, *, keep_ties: bool = False) -> None:
        """Makes sure that the modules hold the shards, and that `shards` knows of any that were replaced."""
        self.put_shards_back()
        if not (self.summoned or self.core.is_running()):
            self.adopt(keep_ties)
            for shard in self.shards:
                shard.own = shard.sharded if isinstance(shard.sharded, nn.Parameter) else shard.own
            self.list_places()

    def allocate_shards(self, *, in_place: bool = False) -> list[Managed]:
        """Gives memory to the shards on the meta device, which keep their identity. Returns what they hold.

        With `in_place` it is the engine's own, where that fits.
        """
        self.settle()
        device, held = "cpu" if self.settings.offloads else self.groups.device, []
        for index, (shard, dtensor) in enumerate(zip(self.shards, self.dtensors, strict=True)):
            if dtensor.is_meta:
                like = private.local_tensor(dtensor)
                own = self.core.blank_shard(index) if in_place and not self.payloads else None
                if own is None or (own.dtype, own.shape) != (like.dtype, like.shape):
                    own = (torch.empty_like if self.payloads else torch.zeros_like)(like, device=device)
                give_data(dtensor, make_dtensor(own, private.spec(dtensor)))
                held += [shard, *(part.parameter for part in shard.slices)]
        return held

    def require_one_mesh(self, method: str) -> None:
        own = self.groups.shard, self.groups.replicas
        if any((unit.groups.shard, unit.groups.replicas) != own for unit in self.companions):
            raise ValueError(f"shoal: {method} serves one mesh, and the parameters of {self.name} lie on several")

    def set_custom(self, kind: str, comm: Any) -> None:
        self.require_one_mesh(f"set_custom_{kind}")
        if (self.groups.replicas if kind == "all_reduce" else self.groups.shard) is None:
            raise ValueError(f"shoal: set_custom_{kind} has nothing to replace, because {self.name} runs no {kind}")
        collective = None if comm is None else Collective(kind, comm, self.groups, self.collectives)
        if collective is not None:
            collective.scatters_apart = self.has_separate_group
        getattr(self.core.controls, f"set_custom_{kind}")(collective)
        self.collectives[kind] = collective

    def set_all_reduce_hook(self, hook: Callable[[torch.Tensor], None]) -> None:
        self.require_one_mesh("set_all_reduce_hook")
        self.all_reduce_hook = hook
        self.core.controls.set_all_reduce_hook(self)

    def set_separate_group(self, enable: bool) -> None:
        self.has_separate_group = enable
        group = twin_of(self.groups.shard) if enable and self.groups.shard else None
        self.core.set_scatter_group(group, self.groups.device)
        if collective := self.collectives.get("reduce_scatter"):
            collective.scatters_apart = enable

    def set_input_function(self, function: Any) -> None:
        self.input_function = function
        self.core.set_reworks_gradients(function is not None)

    @untraced
    def rework_gradients(self, gradients: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        placings = [self.parameters[index].placing for index in gradients]
        dtype = self.settings.mp_policy.reduce_dtype
        reworked = through_input_function(self.input_function, list(gradients.values()), placings, dtype)
        return dict(zip(gradients, reworked, strict=True))

    def set_prefetch(self, direction: str, following: list[Unit]) -> None:
        setter = self.core.set_forward_prefetch if direction == "forward" else self.core.set_backward_prefetch
        setter([unit.core for unit in following])
        self.prefetches[direction] = following

    @untraced
    def unwrap_whole_gradient(self, index: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
        dtype = self.settings.mp_policy.reduce_dtype
        return settle_gradient(self.parameters[index], gradient, dtype, may_be_unused=self.may_be_unused)

    @untraced
    def make_summand(self, index: int, decoy: torch.Tensor) -> torch.Tensor:
        return make_summand(self.parameters[index], decoy)

    @untraced
    def wrap_gradient(self, index: int, local: torch.Tensor) -> DTensor:
        return make_dtensor(local, private.spec(self.dtensors[index]))

    @untraced
    def unwrap_gradient(self, index: int, gradient: torch.Tensor) -> torch.Tensor:
        expected = private.spec(self.dtensors[index]).placements
        if not isinstance(gradient, DTensor) or private.spec(gradient).placements != expected:
            raise RuntimeError(
                f"shoal: the gradient of {self.shards[index].names[0]} was replaced by a tensor that is not a DTensor "
                f"with placements {expected}. Make it with torch.zeros_like(parameter), or set it to None."
            )
        return private.local_tensor(gradient)
