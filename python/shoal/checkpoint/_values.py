"""Python's values as the tagged JSON of docs/checkpoint-format.md. Nothing is pickled, so loading runs no code."""

import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shoal._C import checkpoint as native

_MAX_DEPTH = 20
_INLINE_DTYPES = {torch.float32: "float32", torch.float64: "float64", torch.int64: "int64"}


def encode(value: Any, tensors: list[torch.Tensor], where: str, *, live: bool = False) -> str:
    """Appends the tensors that the text refers to, and with `live` scalars too. `where` names the value in errors."""
    return json.dumps(_encode(value, tensors, where, 0, live), allow_nan=False)


def document(value: Any, where: str) -> native.Document:
    tensors: list[torch.Tensor] = []
    text = encode(value, tensors, where)
    return native.Document(text, tensors)


def decode(text: str, tensors: Sequence[torch.Tensor]) -> Any:
    decoders: dict[str, Callable[[Any], Any]] = {
        "$tuple": tuple,
        "$set": set,
        "$dict": dict,
        "$counter": lambda pairs: Counter(dict(pairs)),
        "$bytes": bytes.fromhex,
        "$float": float,
        "$int": int,
        "$scalar": lambda pair: torch.tensor(pair[1], dtype=_dtype_called(pair[0]), device="cpu"),
        "$dtype": _dtype_called,
        "$device": torch.device,
        "$quantized": _quantized,
        "$tensor": lambda number: tensors[number],
        "$array": lambda number: tensors[number].numpy(),
    }

    def untag(items: dict[str, Any]) -> Any:
        tag = next(iter(items), "")
        if len(items) != 1 or not tag.startswith("$"):
            return items
        if tag not in decoders:
            raise ValueError(f"a saved value has the tag {tag}, which this Shoal does not know; upgrade Shoal")
        return decoders[tag](items[tag])

    return json.loads(text, object_hook=untag)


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
        return torch._make_per_tensor_quantized_tensor(*fields)
    return torch._make_per_channel_quantized_tensor(*fields)


def _encode(value: Any, tensors: list[torch.Tensor], where: str, depth: int, live: bool) -> Any:
    def inner(key: Any, item: Any) -> Any:
        return _encode(item, tensors, f"{where}[{key!r}]", depth + 1, live)

    def attach(tensor: torch.Tensor) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    if depth > _MAX_DEPTH:
        raise ValueError(f"{where} nests over {_MAX_DEPTH} levels deep, or contains itself")
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic):
        value = value.item()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else {"$int": str(value)}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": str(value)}
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"$device": str(value)}
    if isinstance(value, list | tuple | set):
        items = [inner(index, item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$set" if isinstance(value, set) else "$tuple": items}
    if isinstance(value, dict):
        if not isinstance(value, Counter) and all(isinstance(key, str) and key[:1] != "$" for key in value):
            return {key: inner(key, item) for key, item in value.items()}
        pairs = [[inner(key, key), inner(key, item)] for key, item in value.items()]
        return {"$counter" if isinstance(value, Counter) else "$dict": pairs}
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        if value.is_quantized:
            return {"$quantized": inner("", _quantized_fields(value, where))}
        if value.dim() == 0 and value.dtype in _INLINE_DTYPES and not live:
            return {"$scalar": [_INLINE_DTYPES[value.dtype], inner(0, value.item())]}
        return {"$tensor": attach(value)}
    if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        return {"$array": attach(torch.from_numpy(value.copy()))}
    raise TypeError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. It holds None, numbers, strings, bytes, "
        "plain tensors and arrays, and lists, tuples, sets and dicts of them: pass a state_dict() instead of an object"
    )
