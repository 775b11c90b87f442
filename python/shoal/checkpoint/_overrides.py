"""Modules whose state dict is more than their parameters and buffers, through an override or a hook.

A *foreign* entry of a state dict is one that is neither a parameter, a buffer, a copy of one, nor extra state. A
checkpoint carries these beside the tensors, and a load hands them back to the module's own load_state_dict.
"""

import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._torch import private
from shoal._torch.dtensors import local_of
from shoal._torch.private import tree_leaves
from shoal.checkpoint._engine import clean
from shoal.checkpoint._errors import CheckpointError
from shoal.checkpoint._model import ModelTensor, by_name, named_modules, stateful_modules

# Their overrides and hooks deal with sharding, wrappers' names and old files, none of which a checkpoint needs.
_UNDERSTOOD = ("shoal.", "torch.nn.modules.", *private.WRAPPER_HOMES)


def foreign_entries(model: nn.Module, items: list[ModelTensor]) -> dict[str, Any]:
    entries = {}
    for prefix, module, known in _customised(model, items, private.SAVING):
        for key, value in _state_dict(module).items():
            if not known.holds(name := clean(prefix + key), value):
                entries[name] = value
    return entries


def renamed_entries(model: nn.Module, items: list[ModelTensor]) -> list[str]:
    """The keys under which the state dict has the model's tensors, but which are none of their names."""
    keys = [clean(prefix + key) for prefix, module in _outermost(model, private.SAVING) for key in _state_dict(module)]
    names = {name for item in items if keys for name in (*item.names(), *item.subclass_names)}
    return [key for key in keys if key not in names and not key.endswith(private.EXTRA_STATE)]


def customises_saving(model: nn.Module) -> bool:
    return any(_outermost(model, private.SAVING))


def resizable_buffers(model: nn.Module) -> set[str]:
    """Observers and the like give their buffers the shape that they are loaded with."""
    return {
        prefix + key
        for prefix, module in named_modules(model)
        if private.buffers(module) and _customises(module, private.LOADING[1:3])
        for key, buffer in private.buffers(module).items()
        if not isinstance(buffer, DTensor)
    }


def check_places(model: nn.Module, entries: Mapping[str, Any]) -> None:
    prefixes = (
        tuple(clean(prefix) for prefix, _ in _outermost(model, private.SAVING + private.LOADING)) if entries else ()
    )
    if homeless := [name for name in entries if not name.startswith(prefixes)]:
        raise CheckpointError(f"the checkpoint does not fit the model: {homeless[0]} is there but not in the model")


def replay(model: nn.Module, items: list[ModelTensor], entries: Mapping[str, Any]) -> None:
    """Loads each such module's state dict into it, with the saved `entries`, once its tensors are in place."""
    for prefix, module, known in _customised(model, items, private.SAVING + private.LOADING):
        state, start = _state_dict(module), clean(prefix)
        before = dict(state)
        saved = {name.removeprefix(start): value for name, value in entries.items() if name.startswith(start)}
        for key, value in before.items():
            name = start + clean(key)
            if clean(key) in saved:
                state[key] = saved.pop(clean(key))
            elif (original := known.original_of(name, value)) is not None:
                state[key] = original
            elif not known.holds(name, value):
                warnings.warn(f"the checkpoint does not hold {name}, so the model keeps its own", stacklevel=2)
        state.update(saved)
        # A state dict may leave out tensors on purpose, such as frozen ones.
        lenient = {"strict", "kwargs"} & set(inspect.signature(module.load_state_dict).parameters)
        outcome = module.load_state_dict(state, strict=False) if lenient else module.load_state_dict(state)
        for key in getattr(outcome, "unexpected_keys", ()):
            if key in state and not _has_same_tensors(state[key], before.get(key)):
                raise CheckpointError(
                    f"{type(module).__name__} saves {start}{key}, but its load_state_dict does not take it back, so "
                    "the model is only partly loaded"
                )


class _Known:
    """What a checkpoint holds of a model in any case."""

    def __init__(self, model: nn.Module, items: list[ModelTensor]) -> None:
        self._named = by_name(items)
        self._addresses = {_address(item.tensor) for item in items}
        self._flat = tuple(f".{name}" for name, item in self._named.items() if item.is_flat)
        self._subclasses = {name for item in items for name in item.subclass_names}
        self._extra = {f"{name}._extra_state".removeprefix(".") for name in stateful_modules(model)}

    def holds(self, name: str, value: Any) -> bool:
        if name in self._extra or name in self._subclasses:
            return True
        # The engine cuts these anew from a flat shard, so only the name tells them, perhaps under another prefix.
        if isinstance(value, DTensor) and f".{name}".endswith(self._flat):
            return True
        return _is_dense(value) and (_address(value) in self._addresses or self.original_of(name, value) is not None)

    def original_of(self, name: str, value: Any) -> torch.Tensor | None:
        """The tensor of that name, if `value` is the same or a copy in some dtype."""
        item = self._named.get(name)
        if item is None or item.is_flat or item.inner is not None or not _is_dense(value):
            return None
        ours, theirs = local_of(item.tensor), local_of(value)
        if _address(ours) == _address(theirs):
            return item.tensor.detach()
        if isinstance(value, DTensor) != isinstance(item.tensor, DTensor) or ours.is_meta or theirs.is_meta:
            return None
        return item.tensor.detach() if torch.equal(ours.to(theirs), theirs) else None


def _state_dict(module: nn.Module) -> dict[str, Any]:
    state = module.state_dict()
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise TypeError(f"the state_dict() of {type(module).__name__} is not a dict with strings for keys")
    return state


def _customised(
    model: nn.Module, items: list[ModelTensor], places: tuple[str, ...]
) -> list[tuple[str, nn.Module, _Known]]:
    """Most models have none, and are spared the work of _Known."""
    found = list(_outermost(model, places))
    if not found:
        return []
    known = _Known(model, items)
    return [(prefix, module, known) for prefix, module in found]


def _outermost(module: nn.Module, places: tuple[str, ...], prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    if _customises(module, places):
        yield prefix, module
        return
    for name, child in private.children(module).items():
        if child is not None:
            yield from _outermost(child, places, f"{prefix}{name}.")


def _customises(module: nn.Module, places: tuple[str, ...]) -> bool:
    for place in places:
        found = getattr(module, place)
        if not found or getattr(found, "__func__", None) is getattr(nn.Module, place, False):
            continue
        for function in found.values() if isinstance(found, dict) else [found]:
            function = getattr(function, "hook", function)
            while isinstance(function, functools.partial):
                function = function.func
            if not (getattr(function, "__module__", None) or "").startswith(_UNDERSTOOD):
                return True
    return False


def _is_dense(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    plain = type(local_of(value)).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return plain and value.layout == torch.strided and not value.is_quantized and not value.is_nested


def _address(tensor: torch.Tensor) -> object:
    if not _is_dense(tensor):
        return id(tensor)
    inner = local_of(tensor)
    return private.storage_id(inner.untyped_storage()), inner.storage_offset(), inner.shape, inner.stride(), inner.dtype


def _has_same_tensors(first: Any, second: Any) -> bool:
    ours, theirs = ([leaf for leaf in tree_leaves(each) if torch.is_tensor(leaf)] for each in (first, second))
    pairs = zip(map(local_of, ours), map(local_of, theirs), strict=False)
    return len(ours) == len(theirs) and all(torch.equal(a.cpu(), b.cpu()) for a, b in pairs)
