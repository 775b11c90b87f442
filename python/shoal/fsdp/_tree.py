"""The units that share one root in the engine."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import nn

from shoal._C import fsdp as native
from shoal.fsdp._parameters import Managed, managed_at
from shoal.fsdp._uninitialised import Uninitialised

if TYPE_CHECKING:
    from shoal.fsdp._unit import Unit


class Tree:
    """`top`, and every unit that it contains or shares a parameter with. Their earlier trees end."""

    def __init__(self, top: Unit) -> None:
        earlier = list(dict.fromkeys(unit.tree for unit in (*top.children, *top.lenders)))
        self.units: list[Unit] = [top, *(unit for tree in earlier for unit in tree.units)]
        self.core: native.Root | None = None
        # The same as `core`, unless something must be checked before the next pass.
        self.ready: native.Root | None = None
        self.uninitialised = Uninitialised()
        for tree in earlier:
            self.uninitialised.absorb(tree.uninitialised)
        for unit in self.units[1:]:
            if unit.unsharded:
                unit.reshard()
        for unit in self.units:
            unit.tree = self

    def start(self) -> native.Root:
        if self.ready is None:
            if self.core is None:
                self._name_all()
            self.uninitialised.finish(self.named_modules(), self.units[0].groups.mesh)
            self.core = self.ready = self.core or native.Root([unit.core for unit in self.units])
        return self.ready

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        inner = {child for unit in self.units for child in unit.children}
        tops = [module for unit in self.units if unit not in inner for module in unit.modules]
        for index, top in enumerate(tops):
            yield from top.named_modules(prefix=str(index) if len(tops) > 1 else "", remove_duplicate=False)

    def _name_all(self) -> None:
        paths: dict[nn.Module, str] = {}
        names: dict[Managed, list[str]] = {}
        ignored = {parameter for unit in self.units for parameter in unit.settings.ignored_params}
        for path, module in self.named_modules():
            paths.setdefault(module, path or "root")
            for key, parameter in module._parameters.items():
                name = f"{path}.{key}".removeprefix(".")
                if managed := managed_at(module._parameters, key):
                    names.setdefault(managed, []).append(name)
                    if not any(place is module._parameters and key == other for place, other in managed.places):
                        raise RuntimeError(f"shoal: parameter {name} was tied after fully_shard. Tie it before.")
                elif parameter is not None and parameter.requires_grad and parameter not in ignored:
                    raise RuntimeError(
                        f"shoal: parameter {name} was added after fully_shard, so its gradient would not be reduced. "
                        "Add it before sharding."
                    )
        for managed, found in names.items():
            managed.names = found
        for unit in self.units:
            unit.name = "+".join(paths.get(module, unit.name) for module in unit.modules)
            unit.core.rename(unit.name, [managed.names for managed in unit.parameters])
