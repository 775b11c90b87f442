"""The Python side of one of the engine's units: its modules, and where they hold its parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal.fsdp._collectives import Collective
from shoal.fsdp._mesh import make_dtensor
from shoal.fsdp._parameters import Managed, Slice, managed_at
from shoal.fsdp._settings import Settings
from shoal.fsdp._tree import Tree


def unit_of(module: nn.Module) -> Unit | None:
    return module.__dict__.get("_shoal_unit")


def units_in(module: nn.Module) -> list[Unit]:
    return list(dict.fromkeys(unit for inner in module.modules() if (unit := unit_of(inner))))


class Unit:
    """Making one is a collective, and shards the parameters of `modules` that no unit has yet."""

    def __init__(self, modules: Sequence[nn.Module], settings: Settings) -> None:
        self.modules, self.settings = list(modules), settings
        self.name = "+".join(type(module).__name__ for module in modules)
        self.groups = settings.groups()
        self.parameters: list[Managed] = []
        self.shards: list[Managed] = []
        self.children: list[Unit] = []
        self.lenders: list[Unit] = []
        # For each of `modules`, the parameters under it but in no child unit, own or borrowed, by their names there.
        self.named: dict[nn.Module, dict[str, Managed]] = {module: {} for module in modules}
        self.casts_inputs = settings.mp_policy.param_dtype is not None or self.groups.device.type != "cpu"
        self.summoned = False
        self.unsharded = False
        # The engine holds these weakly.
        self.collectives: dict[str, Collective | None] = {}
        self.all_reduce_hook: Callable[[torch.Tensor], None] | None = None
        # ModuleFront reads these.
        self.places: list[tuple[dict[str, Any], str, torch.Tensor | None, torch.Tensor | None]] = []
        self.dtensors: list[DTensor] = []

        inner = [(top, prefix, module) for top in modules for prefix, module in self._walk(top, "")]
        found = list(self._find_parameters(inner))
        self.core = self._make_core([module for _, _, module in inner])
        self._make_shards()
        for managed, parameters, key in found:
            managed.add_place(parameters, key)
        for unit in (self, *self.lenders):
            unit.install()
        for child in self.children:
            self.core.contain(child.core)
        for lender in self.lenders:
            self.core.borrow(lender.core)
        self._prepare_modules([module for _, _, module in inner])
        self.tree = Tree(self)

    def _walk(self, module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        if child := unit_of(module):
            if child not in self.children:
                self.children.append(child)
            return
        yield prefix, module
        for name, inner in module._modules.items():
            if inner is not None:
                yield from self._walk(inner, f"{prefix}{name}.")

    def _find_parameters(
        self, inner: list[tuple[nn.Module, str, nn.Module]]
    ) -> Iterator[tuple[Managed, dict[str, Any], str]]:
        # Nothing is registered until every parameter has been accepted.
        accepted = []
        for top, prefix, module in inner:
            for key, parameter in module._parameters.items():
                if managed := managed_at(module._parameters, key):
                    if any(top is each for outer in managed.unit.modules for each in outer.modules()):
                        raise ValueError(f"shoal: shard {self.name} before {managed.unit.name}, which contains it")
                elif parameter is None or not self.settings.shards(prefix + key, parameter):
                    continue
                else:
                    self.settings.keeps_dtype(prefix + key, parameter)
                accepted.append((top, prefix + key, module._parameters, key))

        for top, name, parameters, key in accepted:
            managed = managed_at(parameters, key)
            if managed is None:
                unique = name if len(self.modules) == 1 else f"{self.modules.index(top)}.{name}"
                managed = Managed(self, unique, parameters[key])
                self.parameters.append(managed)
            elif managed.unit not in (self, *self.lenders):
                self.lenders.append(managed.unit)
            self.named[top][name] = managed
            yield managed, parameters, key

    def _make_core(self, inner: list[nn.Module]) -> native.Unit:
        wholes = {managed.names[0]: managed.whole for managed in self.parameters if managed.whole is not None}
        options = self.settings.core(self.groups.device, list(wholes.values()))
        options.writes_weights = self.settings.writes_weights or any(
            isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None for module in inner
        )
        described = [(name, whole, self.settings.keeps_dtype(name, whole)) for name, whole in wholes.items()]
        return native.Unit(self, self.name, described, self.groups.core(), options)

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
        for module in dict.fromkeys(inner):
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

    def managed(self) -> list[Managed]:
        return list(dict.fromkeys([*self.parameters, *self.shards]))

    def install(self) -> None:
        """Puts the shards in their places, and tells the engine what to swap them with."""
        self.places = [(*place, each.whole, each.sharded) for each in self.managed() for place in each.places]
        self.dtensors = [shard.sharded for shard in self.shards if shard.sharded is not None]
        for each in self.managed():
            each.put(each.sharded)

    def adopt(self) -> None:
        for each in self.managed():
            each.adopt()
        self.install()

    def settle(self) -> None:
        """Makes sure that the modules hold the shards, and that `shards` knows of any that were replaced."""
        if self.unsharded:
            self.reshard()
        if not self.summoned:
            self.adopt()

    def allocate_shards(self) -> list[Managed]:
        """Gives memory to the shards on the meta device, which keep their identity. Returns what they hold."""
        self.settle()
        device, held = "cpu" if self.settings.offloads else self.groups.device, []
        for shard, dtensor in zip(self.shards, self.dtensors, strict=True):
            if dtensor.is_meta:
                real = make_dtensor(torch.zeros_like(dtensor._local_tensor, device=device), dtensor._spec)
                real.__dict__.update(dtensor.__dict__)
                torch.utils.swap_tensors(dtensor, real.requires_grad_(dtensor.requires_grad))
                held += [shard, *(part.parameter for part in shard.slices)]
        return held

    def reshard(self) -> None:
        self.unsharded = False
        if self.tree.core is not None:
            self.tree.core.reshard(self.core)

    def wrap_gradient(self, index: int, local: torch.Tensor) -> DTensor:
        return make_dtensor(local, self.dtensors[index]._spec)

    def unwrap_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        expected = self.groups.spec(gradient.shape, gradient.dtype).placements
        if not isinstance(gradient, DTensor) or gradient.placements != expected:
            raise RuntimeError(
                f"shoal: a gradient in {self.name} was replaced by a tensor that is not a DTensor with placements "
                f"{expected}. Make it with torch.zeros_like(parameter), or set it to None."
            )
        return gradient._local_tensor
