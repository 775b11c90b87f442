"""The objects that `protect` is given in `state`."""

import copy
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader

from shoal._C import checkpoint as native_checkpoint
from shoal._C import survive as native
from shoal.checkpoint import _model
from shoal.checkpoint._values import document


def fresh(value: Any, *, clones: bool = False) -> Any:
    """A copy of the containers, since a program may keep and change what it is given. `clones` copies tensors too."""
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = fresh(item, clones=clones)
        return result
    if type(value) in (list, tuple):
        return type(value)(fresh(item, clones=clones) for item in value)
    if isinstance(value, torch.Tensor):
        return value.detach().clone() if clones else value
    return copy.copy(value)


def assigned(present: Any, value: Any) -> Any:
    """`present` with the contents of `value` where it can take them, since the program may hold it, or else a copy."""
    if type(present) is not type(value):
        return fresh(value, clones=True)
    if isinstance(value, dict):
        items = {key: assigned(present.get(key), item) for key, item in value.items()}
        present.clear()
        present.update(items)
    elif isinstance(value, list):
        present[:] = [assigned(present[at] if at < len(present) else None, item) for at, item in enumerate(value)]
    elif isinstance(value, torch.Tensor) and (present.shape, present.dtype) == (value.shape, value.dtype):
        present.detach().copy_(value)
    else:
        return fresh(value, clones=True)
    return present


def is_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return issubclass(type(value), kinds) and type(value) is not random.SystemRandom


class _Access(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def access_to(name: str, value: Any) -> _Access:
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return _Access(value.state_dict, value.load_state_dict)
    if isinstance(value, random.Random):
        return _Access(value.getstate, value.setstate)
    if hasattr(value, "get_state") and hasattr(value, "set_state"):
        return _Access(value.get_state, value.set_state)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.random.Generator):
        bits = value.bit_generator
        return _Access(lambda: bits.state, lambda state: setattr(bits, "state", state))
    raise TypeError(
        f"state[{name!r}] is a {type(value).__name__}, which is no generator and lacks state_dict or load_state_dict. "
        "Keep plain values in run.extra"
    )


def _is_plain_loader(value: Any) -> bool:
    return isinstance(value, DataLoader) and not hasattr(value, "state_dict")


class Objects:
    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict of objects by name, not a {type(state).__name__}")
        for name in state:
            if not isinstance(name, str) or not name or "/" in name:
                raise ValueError(f"a name in state must be a string with no slash, not {name!r}")
        # A run keeps the position of a loader that has no state dict anyway.
        self._state = {name: value for name, value in state.items() if not _is_plain_loader(value)}
        self._access = {native.STATE_PREFIX + name: access_to(name, value) for name, value in self._state.items()}
        self._loaded: dict[str, Any] = {}
        # Of each object's state just after it was loaded.
        self._digests: dict[str, int] = {}

    @property
    def names(self) -> tuple[str, ...]:
        """Those of their documents."""
        return tuple(self._access)

    def generators(self) -> dict[str, Any]:
        return {native.STATE_PREFIX + name: value for name, value in self._state.items() if is_generator(value)}

    def documents(self) -> dict[str, native_checkpoint.Document]:
        return {name: self._document(name) for name in self._access}

    def check(self, loaded: native_checkpoint.Loaded) -> None:
        for name, value in self._state.items():
            # Like the model, a module takes rank 0's buffers.
            native.check_restorable(loaded, name, isinstance(value, nn.Module))

    def accept(self, values: Mapping[str, Any]) -> None:
        self._loaded = {name: values[name] for name in self._access}
        for module in self._state.values():
            if isinstance(module, nn.Module) and any(each.is_meta for each in module.parameters()):
                _model.allocate(module)

    def install(self) -> None:
        """A loader that is loaded again may lose the iterator that the program has made, so it is only if it must."""
        for name, value in self._loaded.items():
            if name not in self._digests or self._digests[name] != native.digest(self._document(name)):
                self.load({name: value})
                self._digests[name] = native.digest(self._document(name))

    def load(self, values: Mapping[str, Any]) -> None:
        for name in values.keys() & self._access.keys():
            self._access[name].set(fresh(values[name]))

    def forget_load(self) -> None:
        self._loaded = {}

    def _document(self, name: str) -> native_checkpoint.Document:
        return document(self._access[name].get(), f"state[{name.removeprefix(native.STATE_PREFIX)!r}]")
