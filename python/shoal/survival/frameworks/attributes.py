"""Keeps the state that frameworks and their callbacks hold in plain attributes, and in state dicts of any content.

It is pickled, which is safe here: only this job's memory ever has it.
"""

import io
import pickle
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy
import torch

# An attribute that is larger as the training begins is taken for its data, and left alone.
_LARGEST = 1 << 20
_PLAIN = (Counter, OrderedDict, defaultdict, deque, range, complex, Enum, numpy.ndarray, numpy.generic, numpy.dtype)
# What every module has. The run keeps the tensors among it.
_MODULE_TABLES = frozenset(vars(torch.nn.Module()))
_CODE = (type, types.FunctionType, types.BuiltinFunctionType)


class _Unfit(Exception):
    pass


class _Pickler(pickle.Pickler):
    """Leaves tensors out, in `tensors`, since the run can keep sharded ones."""

    def __init__(self, *, is_plain: bool, limit: float) -> None:
        self.parts: list[bytes] = []
        self.tensors: list[torch.Tensor] = []
        self._is_plain, self._room = is_plain, limit
        super().__init__(self, protocol=4)

    def write(self, data: bytes) -> None:
        self.parts.append(data)
        self._take(len(data))

    def _take(self, count: int) -> None:
        self._room -= count
        if self._room < 0:
            raise _Unfit

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not (self._is_plain and isinstance(value, torch.nn.Parameter)):
            self._take(value.numel() * value.element_size())
            self.tensors.append(value.detach())
            return _tensor_at, (len(self.tensors) - 1,)
        if self._is_plain and not isinstance(value, _PLAIN + _CODE):
            raise _Unfit
        return NotImplemented


def _tensor_at(index: int) -> None:
    """A name in the pickle, which the unpickler replaces."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        is_ours = (module, name) == (__name__, _tensor_at.__name__)
        return (lambda index: self._tensors[index].clone()) if is_ours else super().find_class(module, name)


def _pickled(value: Any, *, is_plain: bool = False, limit: float = float("inf")) -> tuple[bytes, list[torch.Tensor]]:
    (pickler := _Pickler(is_plain=is_plain, limit=limit)).dump(value)
    return b"".join(pickler.parts), pickler.tensors


def pack(value: Any) -> list[torch.Tensor]:
    data, tensors = _pickled(value)
    return [torch.frombuffer(bytearray(data), dtype=torch.uint8), *tensors]


def unpack(packed: list[torch.Tensor]) -> Any:
    return _Unpickler(packed[0].numpy().tobytes(), packed[1:]).load()


def _plain(value: Any, limit: float = float("inf")) -> tuple[bytes, list[torch.Tensor]] | None:
    try:
        return _pickled(value, is_plain=True, limit=limit)
    except (_Unfit, pickle.PicklingError, AttributeError, TypeError):  # The last two are for local functions and views.
        return None


class Attributes:
    """The attributes of one object that hold plain values, and have changed since the training began.

    The others may depend on the try, as a process id does.
    """

    def __init__(self, owner: object, *, is_whole: bool = False) -> None:
        self._names = getattr(owner, "__dict__", {})
        first = {name: _plain(value, float("inf") if is_whole else _LARGEST) for name, value in self._names.items()}
        # Lightning's checkpoints would move to a folder with a new number in each try.
        self._first = {name: found[0] for name, found in first.items() if found and not is_whole and name != "dirpath"}
        self._skipped = {name for name, found in first.items() if not found or "dataset" in name}
        self._skipped |= _MODULE_TABLES if isinstance(owner, torch.nn.Module) else set()

    def changed(self) -> dict[str, Any]:
        found = {}
        for name, value in self._names.items():
            if name in self._skipped:
                continue
            if (now := _plain(value)) and (now[1] or now[0] != self._first.get(name)):
                found[name] = value
        return found

    def restore(self, values: Mapping[str, Any]) -> None:
        """In place where it can, since the program may hold the same list."""
        for name, value in values.items():
            present = self._names.get(name)
            if type(present) is type(value) and isinstance(value, list):
                present[:] = value  # type: ignore[index]
            elif type(present) is type(value) and isinstance(value, dict):
                present.clear()  # type: ignore[union-attr]
                present.update(value)  # type: ignore[union-attr]
            else:
                is_moved = isinstance(present, torch.Tensor) and isinstance(value, torch.Tensor)
                self._names[name] = value.to(present.device) if is_moved else value  # type: ignore[union-attr]
