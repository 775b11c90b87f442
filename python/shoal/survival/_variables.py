"""Finds the objects with state that a function can name, and tells when one has changed."""

import gc
import inspect
import itertools
import sys
import traceback
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from shoal._C import checkpoint as native_checkpoint
from shoal._C import survive as native
from shoal._torch import private
from shoal._torch.dtensors import local_of
from shoal.survival._objects import access_to, is_generator
from shoal.survival._position import generators_in

_DEPTH = 4
# A longer container holds data.
_MOST_ITEMS = 200
_NUMBERS = (int, float, bool)
_CLOSED = (*_NUMBERS, str, bytes, type, type(None), ModuleType, MethodType, torch.Tensor)


class Caller:
    """The function that has called the one that makes this. Holding its frame would keep its variables alive."""

    def __init__(self) -> None:
        frame = sys._getframe(2)
        self._identity = id(frame), frame.f_code

    def _frames(self) -> list[FrameType]:
        """From the program's innermost function out to this one, or if that has returned to the first with no yield."""
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        frames = [each for each in stack if not each.f_globals.get("__name__", "").startswith("shoal.")]
        own = (index for index, each in enumerate(frames) if (id(each), each.f_code) == self._identity)
        plain = (index for index, each in enumerate(frames) if not each.f_code.co_flags & inspect.CO_GENERATOR)
        return frames[: next(itertools.chain(own, plain)) + 1]

    def uses(self, name: str) -> bool:
        return any(name in frame.f_code.co_names for frame in self._frames())

    def variables(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        frames = self._frames()[::-1]
        for frame in frames:
            own = frame.f_locals
            found |= {f"{name} of {frame.f_code.co_name}" if name in found else name: own[name] for name in list(own)}
            # Before Python 3.13 this is a copy, which would keep the values alive.
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(own, dict):
                own.clear()
        found |= {name: value for name, value in frames[0].f_globals.items() if name not in found}
        return {name: value for name, value in found.items() if not name.startswith("__")}


def _parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    """Runs none of the value's own code."""
    kind = type(value)
    if kind in (dict, list, tuple):
        items = () if len(value) > _MOST_ITEMS else value.items() if kind is dict else enumerate(value)
        yield from ((f"[{key!r}]", part) for key, part in list(items) if type(key) in (str, int))
    elif issubclass(kind, nn.Module):
        yield from ((f".{name}", part) for name, part in private.children(value).items())
    elif kind is FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield from ((f".{name}", part) for part in gc.get_referents(cell))
    elif not issubclass(kind, _CLOSED) and kind.__dictoffset__:
        yield from ((f".{name}", part) for name, part in list(object.__getattribute__(value, "__dict__").items()))


class Finder:
    def __init__(self, model: nn.Module, given: Iterable[Any]) -> None:
        self._model = model
        # They are kept alive, so that no other object gets one of their ids.
        self._kept = {id(each): each for each in (torch.default_generator, *model.modules())}
        level = list(given)
        for _ in range(_DEPTH - 1):
            self._kept |= {id(each): each for each in level if self._has_state(each)}
            level = [part for each in level for _, part in _parts_of(each)]

    def find(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Those that the run does not keep already, by their shortest names."""
        found, seen, level = {}, set(self._kept), list(variables.items())
        for _ in range(_DEPTH):
            deeper = []
            for name, value in level:
                if id(value) in seen or issubclass(type(value), _CLOSED):
                    continue
                seen.add(id(value))
                if (self._has_state(value) and not self._is_holder(value)) or self._has_weights(value):
                    found[name] = value
                elif issubclass(type(value), DataLoader):
                    deeper += [
                        (f"{name}.generator{index or ''}", each) for index, each in enumerate(generators_in(value))
                    ]
                elif not type(value).__module__.startswith("shoal."):
                    deeper += [(name + step, part) for step, part in _parts_of(value)]
            level = deeper
        return found

    @staticmethod
    def _has_state(value: Any) -> bool:
        kind = type(value)
        has_state_dict = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
        return has_state_dict or is_generator(value) or issubclass(kind, private.find(private.LOADER_ITERATOR))

    def _has_weights(self, value: Any) -> bool:
        """Whether it is a list or dict with a tensor for each parameter that is trained, as an average is."""
        if type(value) not in (list, dict, OrderedDict) or not value:
            return False
        items = value if isinstance(value, list) else value.values()
        if not all(issubclass(type(each), torch.Tensor) and not isinstance(each, nn.Parameter) for each in items):
            return False
        trained = Counter(each.shape for each in self._model.parameters() if each.requires_grad)
        return bool(trained) and trained <= Counter(each.shape for each in items)

    def _is_holder(self, value: Any) -> bool:
        """Whether its state dict would have the run's own state."""
        if isinstance(value, nn.Module):
            return any(each is self._model for each in value.modules()) or any(
                id(each) in self._kept for each in value.children()
            )
        is_scheduler = callable(getattr(type(value), "step", None)) and not isinstance(value, Optimizer)
        return not is_scheduler and any(
            issubclass(type(part), Optimizer) and id(part) in self._kept for _, part in _parts_of(value)
        )

    def fingerprint(self, value: Any, depth: int = 6) -> object:
        """It differs once the value has changed. A state dict may cost far more, or need all ranks."""
        if issubclass(type(value), torch.Tensor):
            return None if isinstance(value, nn.Parameter) else _fingerprint_of_tensor(value)
        if type(value) in _NUMBERS:
            return repr(value)
        if id(value) in self._kept or depth == 0 or type(value) is FunctionType:
            return None
        if issubclass(type(value), nn.Module):
            return [_fingerprint_of_tensor(each) for each in (*value.parameters(), *value.buffers())]
        if is_generator(value):
            state = access_to("", value).get()
            return _fingerprint_of_tensor(state) if torch.is_tensor(state) else repr(state)
        if self._has_weights(value) and type(value) is list:
            return list(map(_fingerprint_of_tensor, value))
        parts = list(value.values()) if issubclass(type(value), dict) else [part for _, part in _parts_of(value)]
        return len(value) if type(value) is list else 0, [self.fingerprint(part, depth - 1) for part in parts]


def _fingerprint_of_tensor(tensor: torch.Tensor) -> object:
    """A write through `data` leaves the version as it is."""
    own = local_of(tensor).detach()
    version = 0 if tensor.is_inference() else private.version(tensor)
    if type(own) is not torch.Tensor or own.layout != torch.strided or own.is_meta or own.is_quantized:
        return version
    if own.is_cpu:
        return version, native.digest(native_checkpoint.Document("", [own]))
    return version, int(own.reshape(-1).view(torch.uint8).sum())
