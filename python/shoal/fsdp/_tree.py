"""The units that share one root in the engine."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import nn

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.untraced import untraced
from shoal.fsdp._late_hooks import divide_again, needs_division_again
from shoal.fsdp._other_dims import Usage
from shoal.fsdp._parameters import Managed, keys_of, managed_in
from shoal.fsdp._shared_memory import check_tied_alike
from shoal.fsdp._uninitialised import Uninitialised
from shoal.fsdp._unit import Unit


class Tree:
    """`top`, and every unit that it contains or shares a parameter with. Their earlier trees end."""

    def __init__(self, top: Unit) -> None:
        earlier = list(dict.fromkeys(tree_of(unit) for unit in (*top.children, *top.lenders, *top.companions)))
        self.units: list[Unit] = [top, *(unit for tree in earlier for unit in tree.units)]
        self.core: native.Root | None = None
        # The same as `core`, unless something must be checked before the next pass.
        self.ready: native.Root | None = None
        # The trees that are deep copies of this one.
        self.copies: weakref.WeakSet[Tree] = weakref.WeakSet()
        self._usage = Usage(())
        self.uninitialised = Uninitialised()
        for tree in earlier:
            self.uninitialised.absorb(tree.uninitialised)
        for unit in self.units:
            unit.put_shards_back()
            unit.tree = self
        self._name_parameters()

    def start(self) -> native.Root:
        if self.ready is None:
            if self.core is None:
                self._name_units()
            with torch.inference_mode(False):
                if self.core is None:
                    check_tied_alike([each for unit in self.units for each in unit.overlaps], self.units[0].groups.mesh)
                # Before the first pass, only some ranks may have called to_empty().
                if self.core is None or self.uninitialised:
                    self.uninitialised.finish(self.named_modules(), self.units)
                if self.core is None and needs_division_again(self.units):
                    self.units = divide_again(self.units)
                    self._name_parameters()
                    self._name_units()
                self._usage = Usage([shard for unit in self.units for shard in unit.shards])
                for unit in self.units:
                    unit.start_companions()
            self.core = self.ready = self.core or native.Root([core for unit in self.units for core in unit.cores()])
        return self.ready

    @untraced
    def end_backward(self) -> None:
        if self._usage and any(unit.core.controls.requires_gradient_sync for unit in self.units):
            self._usage.share()

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        inner = {child for unit in self.units for child in (*unit.children, *unit.companions)}
        tops = [module for unit in self.units if unit not in inner for module in unit.modules]
        for index, top in enumerate(tops):
            yield from top.named_modules(prefix=str(index) if len(tops) > 1 else "", remove_duplicate=False)

    def _name_parameters(self) -> None:
        names: dict[Managed, list[str]] = {}
        for path, module in self.named_modules():
            for key in keys_of(module):
                if managed := managed_in(private.parameters(module), key):
                    names.setdefault(managed, []).append(f"{path}.{key}".removeprefix("."))
        for managed in (each for unit in self.units for each in unit.managed()):
            managed.names = names.get(managed, managed.names)

    def _name_units(self) -> None:
        paths: dict[nn.Module, str] = {}
        for path, module in self.named_modules():
            paths.setdefault(module, path)
        for unit in self.units:
            unit.rename([paths.get(module, unit.name) for module in unit.modules])


def tree_of(unit: Unit) -> Tree:
    return cast(Tree, unit.tree)


def before_writes(units: Sequence[Unit]) -> None:
    """A collective, if they have kept shared weights, which other ranks may still be reading.

    The deep copies of their models get their shards back too, since an average is updated from the new values next.
    """
    for tree in dict.fromkeys(map(tree_of, units)):
        if tree.core is not None:
            tree.core.before_writes([core for unit in units if unit.tree is tree for core in unit.cores()])
        for unit in (each for copy in tree.copies for each in copy.units):
            unit.put_shards_back()
