"""Takes apart tensor subclasses that wrap other tensors, as quantized weights do, and puts them together again."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import torch


def is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def plain_values(tensor: torch.Tensor) -> torch.Tensor:
    """A wrapper's values are what it copies into a plain tensor, as in FSDP2."""
    if not is_wrapper(tensor):
        return tensor
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    values.copy_(tensor.detach())
    return values


class Skeleton(NamedTuple):
    """All of a wrapper but its inner tensors."""

    kind: Any
    context: Any
    shape: torch.Size
    strides: tuple[int, ...]
    #: For each member that is a tensor, its own skeleton if it has one.
    tensors: dict[str, Skeleton | None]
    others: dict[str, Any]

    def fill(self, tensors: dict[str, torch.Tensor], path: str = "") -> Any:
        members = {
            name: member.fill(tensors, f"{path}.{name}") if member else tensors[f"{path}.{name}"]
            for name, member in self.tensors.items()
        }
        return self.kind.__tensor_unflatten__(members | self.others, self.context, self.shape, self.strides)


def _members(tensor: Any) -> tuple[dict[str, torch.Tensor], dict[str, Any], Any] | None:
    """Its tensors, its other members and its context, unless it does not say what it is made of."""
    if not (is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__")):
        return None
    names, context = tensor.__tensor_flatten__()
    others = {name: getattr(tensor, name) for name in names}
    return {name: others.pop(name) for name in names if isinstance(others[name], torch.Tensor)}, others, context


def skeleton_of(tensor: torch.Tensor) -> Skeleton | None:
    if (members := _members(tensor)) is None:
        return None
    tensors, others, context = members
    inner = {name: skeleton_of(each) for name, each in tensors.items()}
    return Skeleton(type(tensor), context, tensor.shape, tensor.stride(), inner, others)


def inner_tensors(tensor: torch.Tensor, path: str = "") -> dict[str, torch.Tensor]:
    """By their paths, such as ".scale". A tensor that does not say what it is made of is its own, with the path ""."""
    if (members := _members(tensor)) is None:
        return {path: tensor}
    return {
        key: each for name, inner in members[0].items() for key, each in inner_tensors(inner, f"{path}.{name}").items()
    }


def set_inner(tensor: torch.Tensor, path: str, value: torch.Tensor) -> None:
    *parents, name = path.split(".")[1:]
    setattr(functools.reduce(getattr, parents, tensor), name, value)


def copy_as(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A copy of `values` in the class of `like`, made with the ops that FSDP2 asks of a subclass."""
    copy = like.new_zeros(values.shape, dtype=values.dtype)
    copy.copy_(values)
    return copy


def compact_copy(tensor: torch.Tensor) -> Any:
    """Of the inner tensors, if it can be put together from them. A subclass's own ops may quantize again."""
    tensor = tensor.detach()
    if (skeleton := skeleton_of(tensor)) is not None:
        inner = inner_tensors(tensor).items()
        copies = {path: each.detach().clone(memory_format=torch.contiguous_format) for path, each in inner}
        with contextlib.suppress(AttributeError, TypeError):  # It has no __tensor_unflatten__, or an older one.
            return skeleton.fill(copies)
    return copy_as(tensor, tensor)
