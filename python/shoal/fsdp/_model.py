"""The Python side of the engine's model: the names of its modules, and what must happen before its first pass."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import nn

from shoal._C import fsdp as native
from shoal._torch import private
from shoal.fsdp._parameters import FSDPParam, fsdp_param_in, keys_of
from shoal.fsdp._uninitialised import Uninitialised
from shoal.fsdp._unit import Unit, unit_with


class Model:
    """`root`, and every unit that it contains or shares a parameter with. Their earlier models end."""

    def __init__(self, root: Unit) -> None:
        self.core = native.Model(root.core)
        self.units = [*map(unit_with, self.core.units())]
        # False while something must be checked before the next pass.
        self.is_ready = False
        # The models that are deep copies of this one.
        self.copies: weakref.WeakSet[Model] = weakref.WeakSet()
        self.uninitialised = Uninitialised()
        for earlier in dict.fromkeys(map(model_of, self.units[1:])):
            self.uninitialised.absorb(earlier.uninitialised)
        for unit in self.units:
            unit.put_shards_back()
            unit.model = self
        self._name_parameters()

    def start(self) -> native.Model:
        if self.is_ready:
            return self.core
        with torch.inference_mode(False):
            if is_first := not self.core.is_started():
                self.name_units()
                for unit in self.units:
                    unit.find_late_codecs()
            # Before the first pass, only some ranks may have called to_empty().
            if is_first or self.uninitialised:
                self.uninitialised.finish(list(self.named_modules()), self.units)
            self.core.start()
        self.is_ready = True
        return self.core

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        tops = [module for unit in self.units if unit.core.is_outermost() for module in unit.modules]
        for index, top in enumerate(tops):
            yield from top.named_modules(prefix=str(index) if len(tops) > 1 else "", remove_duplicate=False)

    def _name_parameters(self) -> None:
        names: dict[FSDPParam, list[str]] = {}
        for path, module in self.named_modules():
            for key in keys_of(module):
                if fsdp_param := fsdp_param_in(private.parameters(module), key):
                    names.setdefault(fsdp_param, []).append(f"{path}.{key}".removeprefix("."))
        for fsdp_param in (each for unit in self.units for each in unit.members()):
            fsdp_param.names = names.get(fsdp_param, fsdp_param.names)

    def name_units(self) -> None:
        paths: dict[nn.Module, str] = {}
        for path, module in self.named_modules():
            paths.setdefault(module, path)
        for unit in self.units:
            unit.rename([paths.get(module, unit.name) for module in unit.modules])


def model_of(unit: Unit) -> Model:
    return cast(Model, unit.model)


def before_writes(units: Sequence[Unit]) -> None:
    """A collective, if they have kept shared weights, which other ranks may still be reading.

    The deep copies of their models get their shards back too, since an average is updated from the new values next.
    """
    for model in dict.fromkeys(map(model_of, units)):
        model.core.before_writes([unit.core for unit in units if unit.model is model])
        for unit in (each for copy in model.copies for each in copy.units):
            unit.put_shards_back()
