"""Makes `generate` of Hugging Face's models a pass, as it calls encoders and embeddings past the unit's forward."""

import functools
import sys
import weakref
from typing import Any

from torch import nn

from shoal._torch import patches
from shoal.fsdp._forward import run_forward
from shoal.fsdp._unit import Unit

_units: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Unit]] = weakref.WeakKeyDictionary()


def prepare_generation(unit: Unit) -> None:
    """The model may lie below the unit's module, as it does in PEFT and Lightning."""
    if (generation := sys.modules.get("transformers.generation.utils")) is None:
        return
    for _, module in unit.own_modules():
        if not isinstance(module, generation.GenerationMixin):
            continue
        _units[module] = weakref.ref(unit)
        if "generate" not in vars(module):
            # Unlike a closure, a partial follows the module into a copy.
            method = functools.update_wrapper(functools.partial(_generate, module), module.generate)
            patches.set_on(module, patches.GENERATE, method)


def _generate(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    stock = functools.partial(type(module).generate, module)
    unit = _units[module]() if module in _units else None
    return stock(*args, **kwargs) if unit is None else run_forward(unit, stock, args, kwargs)
