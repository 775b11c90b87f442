"""Python's values as the tagged JSON of docs/checkpoint-format.md. Nothing is pickled, so loading runs no code."""

import json
import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shoal._C import checkpoint as native
from shoal._torch import private
from shoal.checkpoint import _sharded
from shoal.checkpoint._model import ModelTensor

_MAX_DEPTH = 20
_INLINE_DTYPES = {torch.float32: "float32", torch.float64: "float64", torch.int64: "int64"}
# A subclass is stored as one of these, so it must compare as they do.
_CONTAINERS = (list, tuple, set, dict, OrderedDict, Counter, torch.Size)
_EQUALITIES: set[object] = {kind.__eq__ for kind in (int, float, str, bytes, *_CONTAINERS)}


@dataclass
class Attachments:
    """The tensors that a text refers to: whole ones by number, and sharded ones by name."""

    tensors: list[torch.Tensor] = field(default_factory=list)
    shards: list[native.LocalTensor] = field(default_factory=list)


def encode(
    value: Any, attached: Attachments, where: str, *, live: bool = False, item: ModelTensor | None = None
) -> Any:
    """Returns what json.dumps takes. `where` names the value, and it may be the optimizer's state for `item`.

    With `live`, tensors without dimensions are attached too, instead of being written into the text.
    """
    return _Encoder(attached, live, item).encode(value, where, 0)


def document(value: Any, where: str, *, live: bool = False) -> native.Document:
    attached = Attachments()
    described = native.Document(json.dumps(encode(value, attached, where, live=live)), attached.tensors)
    described.shards = attached.shards
    return described


def decoder(tensors: Sequence[torch.Tensor], **more: Callable[[Any], Any]) -> Callable[[str], Any]:
    """Reads texts that refer to `tensors`. `more` has the tags that need to know the job, without their $."""
    decoders: dict[str, Callable[[Any], Any]] = {
        "$tuple": tuple,
        "$set": set,
        "$dict": dict,
        "$counter": lambda pairs: Counter(dict(pairs)),
        "$bytes": bytes.fromhex,
        "$float": float,
        "$int": int,
        "$scalar": lambda pair: torch.scalar_tensor(pair[1], dtype=_dtype_called(pair[0]), device="cpu"),
        "$dtype": _dtype_called,
        "$device": torch.device,
        "$quantized": _quantized,
        "$tensor": lambda number: tensors[number],
        "$array": lambda number: tensors[number].numpy(),
        "$masked": _masked,
        "$str": lambda digits: bytes.fromhex(digits).decode(errors="surrogatepass"),
        **{f"${tag}": each for tag, each in more.items()},
    }

    def untag(items: dict[str, Any]) -> Any:
        tag = next(iter(items), "")
        if len(items) != 1 or not tag.startswith("$"):
            return items
        if tag not in decoders:
            raise ValueError(f"a saved value has the tag {tag}, which this Shoal does not know; upgrade Shoal")
        return decoders[tag](items[tag])

    return json.JSONDecoder(object_hook=untag).decode


def _dtype_called(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise ValueError(f"a saved value has the dtype {name}, which this torch does not know")
    return dtype


def _quantized_fields(tensor: torch.Tensor, where: str) -> list[Any]:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise TypeError(f"{where} has the dtype {tensor.dtype}, which a checkpoint cannot hold")
    if tensor.qscheme() == torch.per_tensor_affine:
        return [tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()]
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return [tensor.int_repr(), scales, zero_points, tensor.q_per_channel_axis()]


def _quantized(fields: list[Any]) -> torch.Tensor:
    if len(fields) == 3:
        return private.make_per_tensor_quantized(*fields)  # type: ignore[no-any-return]
    return private.make_per_channel_quantized(*fields)  # type: ignore[no-any-return]


def _masked(fields: list[Any]) -> Any:
    import numpy

    data, mask, fill_value, is_hard = fields
    return numpy.ma.MaskedArray(
        data, numpy.ma.nomask if mask is None else mask, fill_value=fill_value, hard_mask=is_hard
    )


def _is_text(value: str) -> bool:
    """JSON would join two halves of a surrogate pair, and C++ takes neither."""
    return value.isascii() or not any("\ud800" <= character <= "\udfff" for character in value)


@dataclass
class _Encoder:
    attached: Attachments
    live: bool
    item: ModelTensor | None

    def encode(self, value: Any, where: str, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError(f"{where} nests over {_MAX_DEPTH} levels deep, or contains itself")
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, where)
        if type(value).__eq__ in _EQUALITIES and isinstance(value, _CONTAINERS):
            return self._encode_container(value, where, depth + 1)
        if type(value).__eq__ in _EQUALITIES:
            return _encode_scalar(value)
        if isinstance(value, torch.dtype):
            return {"$dtype": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"$device": str(value)}
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic | numpy.ndarray):
            return self._encode_array(numpy, value, where)
        raise _refusal(value, where)

    def _attach(self, tensor: torch.Tensor) -> int:
        self.attached.tensors.append(tensor)
        return len(self.attached.tensors) - 1

    def _encode_container(self, value: Any, where: str, depth: int) -> Any:
        def inner(key: Any, item: Any) -> Any:
            return self.encode(item, f"{where}[{key!r}]", depth)

        if not isinstance(value, dict):
            items = [inner(index, item) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"$set" if isinstance(value, set) else "$tuple": items}
        if not isinstance(value, Counter) and all(type(k) is str and k[:1] != "$" and _is_text(k) for k in value):
            return {key: inner(key, item) for key, item in value.items()}
        pairs = [[inner(key, key), inner(key, item)] for key, item in value.items()]
        return {"$counter" if isinstance(value, Counter) else "$dict": pairs}

    def _encode_tensor(self, value: torch.Tensor, where: str) -> Any:
        if _sharded.is_sharded(value):
            entry, shards = _sharded.describe(value, where, self.item)
            self.attached.shards += shards
            return {"$sharded": entry}
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise _refusal(value, where)
        if value.is_quantized:
            return {"$quantized": self.encode(_quantized_fields(value, where), where, 0)}
        if value.dim() == 0 and value.dtype in _INLINE_DTYPES and not self.live:
            return {"$scalar": [_INLINE_DTYPES[value.dtype], _encode_scalar(value.item())]}
        return {"$tensor": self._attach(value)}

    def _encode_array(self, numpy: Any, value: Any, where: str) -> Any:
        if isinstance(value, numpy.generic):
            # Dates, records and long doubles would turn into something else.
            if value.dtype.kind in "biufSU" and not isinstance(item := value.item(), numpy.generic):
                return self.encode(item, where, 0)
        elif type(value) in (numpy.ndarray, numpy.memmap) and value.dtype.kind in "biufc":
            return {"$array": self._attach(torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C")))}
        elif type(value) is numpy.ma.MaskedArray:
            mask = None if value.mask is numpy.ma.nomask else numpy.asarray(value.mask)
            fields = [value.data, mask, numpy.asarray(value.fill_value), bool(value.hardmask)]
            return {"$masked": [self.encode(each, where, 0) for each in fields]}
        raise _refusal(value, where)


def _encode_scalar(value: Any) -> Any:
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else {"$int": int.__repr__(value)}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": float.__repr__(value)}
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    return value if _is_text(value) else {"$str": value.encode(errors="surrogatepass").hex()}


def _refusal(value: Any, where: str) -> TypeError:
    return TypeError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. It holds None, int, float, str, bytes, "
        "tensors and arrays of numbers, and lists, tuples, sets and dicts of them. Convert it to those, as with an "
        "object's state_dict()"
    )
