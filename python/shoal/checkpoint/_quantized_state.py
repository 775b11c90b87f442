"""The state of torchao's low-bit optimizers, which each rank quantizes in blocks of its own elements.

It is stored as float32, which loads into any layout. Quantizing that again need not give the same bits, so each rank
also stores its codes, and takes them back if it holds the same elements as it did.
"""

from typing import Any

import torch
from torch.optim import Optimizer

from shoal._torch.dtensors import local_of
from shoal._torch.wrappers import inner_tensors, is_wrapper
from shoal.checkpoint._model import ModelTensor

DOCUMENT = "quantized_state"
_IS_SIGNED = {"exp_avg": True, "exp_avg_sq": False, "max_exp_avg_sq": False}


def quantizer_in(optimizer: Optimizer) -> Any:
    """The optimizer of torchao's that this is or wraps, if any."""
    for each in (optimizer, *vars(optimizer).values()):
        if any(kind.__module__.startswith("torchao.optim") for kind in type(each).__mro__):
            return each if hasattr(each, "_new_buffer") else None
    return None


def dequantized(value: torch.Tensor) -> torch.Tensor:
    """One rank may have quantized a state that is too small for that on another, so all give one dtype."""
    own: Any = local_of(value)
    values: torch.Tensor = own.dequantize() if is_wrapper(own) else own.detach()
    return values.to("cpu", torch.float32)


def _place(item: ModelTensor) -> Any:
    return [[part.first, part.count, [[list(run) for run in runs] for runs in part.region]] for part in item.slices]


def codes(optimizers: list[Optimizer], items: list[ModelTensor]) -> dict[str, Any]:
    return {
        f"{number}/{item.name}/{key}": {"place": _place(item), "inner": inner_tensors(local_of(value))}
        for number, optimizer in enumerate(optimizers)
        if (quantizer := quantizer_in(optimizer))
        for item in items
        for key, value in quantizer.state.get(item.tensor, {}).items()
        if key in _IS_SIGNED and is_wrapper(local_of(value))
    }


def quantized(quantizer: Any, item: ModelTensor, key: str, values: torch.Tensor, saved: Any) -> torch.Tensor:
    """`saved` is this state's entry among the codes, or None."""
    state: torch.Tensor = quantizer._new_buffer(item.tensor, _IS_SIGNED[key]).detach()
    inner = inner_tensors(own := local_of(state))
    shapes = [
        {path: each.shape for path, each in tensors.items()} for tensors in (inner, saved["inner"] if saved else {})
    ]
    if shapes[0] == shapes[1] and saved["place"] == _place(item):
        for path, tensor in inner.items():
            tensor.copy_(saved["inner"][path])
    else:
        own.copy_(values.float())
    return state


def is_moment(key: object) -> bool:
    return key in _IS_SIGNED
