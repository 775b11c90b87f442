"""The Python side of one of the engine's units: its modules, and where they hold its parameters."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal.fsdp._assignments import give_data
from shoal.fsdp._census import Census
from shoal.fsdp._collectives import Collective
from shoal.fsdp._loans import Loan
from shoal.fsdp._mesh import make_dtensor
from shoal.fsdp._parameters import Managed, Slice, keys_of, managed_at
from shoal.fsdp._settings import Settings

_numbers = itertools.count()


def unit_of(module: nn.Module) -> Unit | None:
    return module.__dict__.get("_shoal_unit")


def units_in(module: nn.Module) -> list[Unit]:
    return list(dict.fromkeys(unit for inner in module.modules() if (unit := unit_of(inner))))


def owner_of(managed: Managed) -> Unit:
    return cast(Unit, managed.owner)


def outside_units(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`module` and the modules in it, with their prefixes, except those in a unit inside it."""
    yield prefix, module
    for name, inner in module._modules.items():
        if inner is not None and not unit_of(inner):
            yield from outside_units(inner, f"{prefix}{name}.")


class Template(NamedTuple):
    """For the copy of a unit: what to shard, with whether each keeps its dtype, and the flat shard that it lies in."""

    options: native.UnitOptions
    parameters: dict[nn.Parameter, tuple[bool, int | None]]


class Unit:
    """Making one is a collective, and shards the parameters of `modules` that no unit has yet."""

    def __init__(self, modules: Sequence[nn.Module], settings: Settings, template: Template | None = None) -> None:
        self.modules, self.settings, self.number = list(modules), settings, next(_numbers)
        self.name = "+".join(type(module).__name__ for module in modules)
        self._prefixes = [""] * len(modules)
        self.groups = settings.groups()
        self.parameters: list[Managed] = []
        self.shards: list[Managed] = []
        self.lenders: list[Unit] = []
        # For each of `modules`, the parameters under it but in no child unit, own or borrowed, by their names there.
        self.named: dict[nn.Module, dict[str, Managed]] = {module: {} for module in modules}
        self.ignored_places: set[tuple[nn.Module, str]] = set()
        self.casts_inputs = settings.mp_policy.param_dtype is not None or self.groups.device.type != "cpu"
        self.summoned = False
        self.tree: object = None
        self.prefetches: dict[str, list[Unit]] = {}
        # The engine holds these weakly.
        self.collectives: dict[str, Collective | None] = {}
        self.all_reduce_hook: Callable[[torch.Tensor], None] | None = None
        # PythonAdapter reads these.
        self.places: list[tuple[dict[str, Any], str, torch.Tensor | None, torch.Tensor | None]] = []
        self.dtensors: list[DTensor] = []
        self.census: Census | None = None

        inner = list(dict.fromkeys(module for _, module in self.own_modules()))
        self.children = list(dict.fromkeys(unit for each in inner for sub in each.children() if (unit := unit_of(sub))))
        found = self._find_parameters(template)
        self._make_core(inner, template)
        self._make_shards()
        for managed, parameters, key in found:
            managed.add_place(parameters, key)
        for unit in (self, *self.lenders):
            unit.list_places()
        for child in self.children:
            self.core.contain(child.core)
        for lender in self.lenders:
            self.core.borrow(lender.core)
        if template is None:
            self._prepare_modules(inner)
        users = [each for each in inner if any(any(self.held_by(sub)) for _, sub in outside_units(each))]
        self.loan = Loan(
            [unit.core for unit in (self, *self.lenders)],
            list(dict.fromkeys(managed for managed, _, _ in found)),
            [module for module in users if module not in self.modules],
        )

    def own_modules(self) -> Iterator[tuple[str, nn.Module]]:
        """With their prefixes in the model, once that is known."""
        for top, prefix in zip(self.modules, self._prefixes, strict=True):
            yield from outside_units(top, prefix)

    @staticmethod
    def held_by(module: nn.Module) -> Iterator[tuple[str, Managed]]:
        return ((key, each) for key in keys_of(module) if (each := managed_at(module._parameters, key)))

    def _find_parameters(self, template: Template | None) -> list[tuple[Managed, dict[str, Any], str]]:
        # Nothing is registered until every parameter has been accepted.
        accepted = []
        for top, prefix, module in ((each, *entry) for each in self.modules for entry in outside_units(each)):
            for key, parameter in module._parameters.items():
                keeps_dtype = False
                if managed := managed_at(module._parameters, key):
                    owner = owner_of(managed)
                    if any(top is each for outer in owner.modules for each in outer.modules()):
                        raise ValueError(f"shoal: shard {self.name} before {owner.name}, which contains it")
                elif parameter is None:
                    continue
                elif template is not None and parameter in template.parameters:
                    keeps_dtype = template.parameters[parameter][0]
                elif template is None and self.settings.shards(prefix + key, parameter):
                    keeps_dtype = self.settings.keeps_dtype(prefix + key, parameter)
                else:
                    if parameter in self.settings.ignored_params:
                        self.ignored_places.add((module, key))
                    continue
                accepted.append((top, prefix + key, module._parameters, key, keeps_dtype))

        found = []
        for top, name, parameters, key, keeps_dtype in accepted:
            managed = managed_at(parameters, key)
            if managed is None:
                unique = name if len(self.modules) == 1 else f"{self.modules.index(top)}.{name}"
                managed = Managed(self, unique, parameters[key], keeps_dtype=keeps_dtype)
                self.parameters.append(managed)
            elif managed.owner not in (self, *self.lenders):
                self.lenders.append(owner_of(managed))
            self.named[top][name] = managed
            found.append((managed, parameters, key))
        return found

    def _make_core(self, inner: list[nn.Module], template: Template | None) -> None:
        wholes = {managed: managed.whole for managed in self.parameters if managed.whole is not None}
        if template is None:
            self.options = self.settings.core(self.groups.device, list(wholes.values()))
            self.options.writes_weights = self.settings.writes_weights or any(
                isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None for module in inner
            )
        else:
            self.options = template.options
        described = [
            (managed.names[0], whole, managed.keeps_dtype, template.parameters[whole][1] if template else None)
            for managed, whole in wholes.items()
        ]
        self.core = native.Unit(self, self.name, described, self.groups.core(), self.options)

    def _make_shards(self) -> None:
        by_name = {managed.names[0]: managed for managed in self.parameters}
        for index, (local, described) in enumerate(self.core.shards()):
            slices = [Slice(by_name[name], *extent) for name, *extent in described]
            first = slices[0].parameter
            assert first.whole is not None
            shard = first
            if not self.settings.use_orig_params:
                shard = Managed(self, f"_flat_param_{index}", None)
                shard.shape = torch.Size([self.core.flat_numel(index)])
                shard.add_place(self.modules[0]._parameters, shard.names[0])
            sharded = make_dtensor(local, self.groups.spec(shard.shape, local.dtype))
            sharded.requires_grad_(first.whole.requires_grad)
            sharded.__dict__.update(first.whole.__dict__ if shard is first else {}, _is_param=True)
            shard.set_sharded(sharded)
            shard.slices = slices
            self.shards.append(shard)

    def _prepare_modules(self, inner: list[nn.Module]) -> None:
        mesh, dtype, moved = self.groups.core(), self.settings.buffer_dtype, {}
        for module in inner:
            # Dynamo reads these, and so does Hugging Face, to keep all ranks generating until the last has finished.
            module.__dict__.update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)
            for key, buffer in module._buffers.items():
                if buffer is None or isinstance(buffer, DTensor):
                    continue
                if buffer not in moved:
                    device = None if buffer.is_meta else self.groups.device
                    moved[buffer] = buffer.to(device, dtype if buffer.is_floating_point() else None)
                    if device is not None and buffer.layout == torch.strided:
                        mesh.broadcast_from_first(moved[buffer].detach())
                module._buffers[key] = moved[buffer]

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

    def adopt(self, keep_ties: bool = False) -> None:
        try:
            for each in self.managed():
                each.adopt(keep_ties=keep_ties)
        finally:
            self.list_places()

    def recount(self) -> None:
        places = {(id(module._parameters), key) for module, key in self.ignored_places}
        self.census = Census(
            self.own_modules(),
            lambda parameters, key: (id(parameters), key) in places or parameters[key] in self.settings.ignored_params,
        )

    def put_shards_back(self) -> None:
        """Ends a loan or an unshard."""
        self.loan.recall()
        if self.core.is_unsharded():
            self.core.reshard()

    def settle(self, *, keep_ties: bool = False) -> None:
        """Makes sure that the modules hold the shards, and that `shards` knows of any that were replaced."""
        self.put_shards_back()
        if not (self.summoned or self.core.is_running()):
            self.adopt(keep_ties)

    def allocate_shards(self) -> list[Managed]:
        """Gives memory to the shards on the meta device, which keep their identity. Returns what they hold."""
        self.settle()
        device, held = "cpu" if self.settings.offloads else self.groups.device, []
        for shard, dtensor in zip(self.shards, self.dtensors, strict=True):
            if dtensor.is_meta:
                real = make_dtensor(torch.zeros_like(dtensor._local_tensor, device=device), dtensor._spec)
                give_data(dtensor, real)
                held += [shard, *(part.parameter for part in shard.slices)]
        return held

    def set_custom(self, kind: str, comm: Any) -> None:
        if (self.groups.replicas if kind == "all_reduce" else self.groups.shard) is None:
            raise ValueError(f"shoal: set_custom_{kind} has nothing to replace, because {self.name} runs no {kind}")
        collective = None if comm is None else Collective(kind, comm, self.groups, self.collectives)
        getattr(self.core.controls, f"set_custom_{kind}")(collective)
        self.collectives[kind] = collective

    def set_all_reduce_hook(self, hook: Callable[[torch.Tensor], None]) -> None:
        self.all_reduce_hook = hook
        self.core.controls.set_all_reduce_hook(self)

    def set_prefetch(self, direction: str, following: list[Unit]) -> None:
        getattr(self.core, f"set_{direction}_prefetch")([unit.core for unit in following])
        self.prefetches[direction] = following

    def wrap_gradient(self, index: int, local: torch.Tensor) -> DTensor:
        return make_dtensor(local, self.dtensors[index]._spec)

    def unwrap_gradient(self, index: int, gradient: torch.Tensor) -> torch.Tensor:
        expected = self.dtensors[index]._spec.placements
        if not isinstance(gradient, DTensor) or gradient._spec.placements != expected:
            raise RuntimeError(
                f"shoal: the gradient of {self.shards[index].names[0]} was replaced by a tensor that is not a DTensor "
                f"with placements {expected}. Make it with torch.zeros_like(parameter), or set it to None."
            )
        return gradient._local_tensor
