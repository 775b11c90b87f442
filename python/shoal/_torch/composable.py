"""How torch's composable APIs tell each other of a module: by its class, a registry in it, and a global mapping."""

import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, cast

from torch import nn

from shoal._torch import patches, private

_classes: dict[tuple[type, bool], type] = {}


def stock_function(*, replicated: bool) -> Callable[..., Any]:
    """Torch's own `replicate` or `fully_shard`, also where Shoal stands in for it."""
    named = patches.stock(patches.REPLICATE if replicated else patches.FULLY_SHARD)
    bare = inspect.unwrap(named)
    return cast(Callable[..., Any], inspect.unwrap(named, stop=lambda each: vars(each)["__wrapped__"] is bare))


def is_claimed(module: nn.Module) -> bool:
    """Whether a unit, composable DDP or FSDP2 itself looks after the module's parameters."""
    registry = vars(module).get(private.REGISTRY_KEY, ())
    return "replicate" in registry or "fully_shard" in registry


def register(module: nn.Module, state: Any, *, replicated: bool) -> None:
    vars(module).setdefault(private.STATE_KEY, {})[inspect.unwrap(stock_function(replicated=replicated))] = state
    # Composable DDP leaves a module alone only if it finds the first of these names.
    names = ("fully_shard", "replicate") if replicated else ("fully_shard",)
    vars(module).setdefault(private.REGISTRY_KEY, {}).update(dict.fromkeys(names, private.RegistryItem()))
    private.module_states[module] = weakref.ref(state)


def state_of(module: nn.Module) -> Any:
    return private.module_states[module]()


def is_shoals(module: nn.Module) -> bool:
    return "_shoal_unit" in vars(module)


def give_class(module: nn.Module, methods: dict[str, Any], *, replicated: bool) -> None:
    """As on FSDP2, the new class has two bases: torch's class, and then the module's own."""
    original = type(module)
    if (original, replicated) in _classes:
        module.__class__ = _classes[original, replicated]
        return
    # verl puts a class of its own under this name for a while.
    torchs = private.ReplicateModule if replicated else private.fsdp2_home.FSDPModule
    try:
        module.__class__ = _derive(original, (torchs, original), methods)
    except TypeError:
        # Python lets an object change its class only if both lay it out alike. They do not if the module's first base
        # has __slots__, as ABC and Generic do, unless it stays the first.
        module.__class__ = _derive(original, (original, torchs), methods | {"__new__": _make_original})
    _classes[original, replicated] = type(module)


def _make_original(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A container makes a slice of itself by calling its class. The slice is no unit."""
    return cls._shoal_original_class(*args, **kwargs)


def _derive(original: type, bases: tuple[type, ...], methods: dict[str, Any]) -> Any:
    # Hugging Face knows this prefix, and looks for a model's source in the module of its class.
    members = methods | {"_shoal_original_class": original, "__module__": original.__module__}
    derived: Any = types.new_class(f"FSDP{original.__name__}", bases, exec_body=lambda space: space.update(members))
    derived._shoal_class = derived
    return derived
