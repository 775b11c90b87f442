"""Has a write through a view of a shard, such as `weight[padding_idx]` or `weight.chunk(3)`, reach the shard.

DTensor answers a view into a dimension that is cut with a copy, so that such a write would do nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal._torch import patches, private
from shoal._torch.dtensors import as_plain_dtensors, keep_own_region, make_dtensor, region_of, whole_of
from shoal._torch.patches import handle, leave_to_dtensor
from shoal._torch.untraced import untraced
from shoal.fsdp._parameters import is_real, shards_like, share_memory

_GET_ITEM, _SET_ITEM = torch.Tensor.__getitem__, torch.Tensor.__setitem__
_BASIC_INDICES = (int, slice, type(None), type(...))

# Takes the same view of a plain tensor.
_View = Callable[[torch.Tensor], torch.Tensor]


@functools.cache
def install() -> None:
    aten = torch.ops.aten
    for op in (aten.select.int, aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default):
        handle(op, _take_views)
    patches.replace(patches.INDEXING, _get_item, _set_item)


@untraced
def _may_write_shard(tensor: DTensor) -> bool:
    """Whether it is an alias of a shard, and one process would allow a write through its views."""
    if type(tensor) is not DTensor or not is_real(tensor) or (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    base = origin if isinstance(origin := private.base(tensor), DTensor) else tensor
    return any(share_memory(tensor, shard) for shard in shards_like(base))


def _is_basic(index: Any) -> bool:
    return all(type(each) in _BASIC_INDICES for each in (index if type(index) is tuple else (index,)))


def _take_views(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, result = args[0], leave_to_dtensor(op, args, kwargs)

    def view(position: int, whole: torch.Tensor) -> torch.Tensor:
        return _listed(op(whole, *args[1:], **kwargs))[position]

    if _may_write_shard(tensor):
        for position, part in enumerate(_listed(result)):
            _connect(part, tensor, functools.partial(view, position))
    return result


def _listed(result: Any) -> list[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else list(result)


def _get_item(tensor: DTensor, index: Any) -> Any:
    part = _GET_ITEM(tensor, index)
    if _may_write_shard(tensor) and _is_basic(index):
        _connect(part, tensor, lambda whole: whole[index])
    return part


def _set_item(tensor: DTensor, index: Any, value: Any) -> None:
    if _may_write_shard(tensor) and _is_basic(index):
        _write_back(tensor, lambda whole: whole[index], value)
    else:
        _SET_ITEM(tensor, index, value)


def _connect(part: Any, shard: DTensor, view: _View) -> None:
    if not share_memory(part, shard):
        _Copy.make(
            part,
            functools.partial(_write_back, shard, view, make_dtensor(private.local_tensor(part), private.spec(part))),
        )


@untraced
def _write_back(shard: DTensor, view: _View, value: Any) -> None:
    whole = private.local_tensor(shard).new_empty(shard.shape)
    native.copy_into_region(whole, region_of(private.spec(shard)), private.local_tensor(shard).detach())
    view(whole)[...] = whole_of(value)
    keep_own_region(whole, shard)
    torch.autograd.graph.increment_version(shard)


class _Copy(DTensor):
    """A copy of some of a shard's rows, or a view of that, whose changes in place reach the shard."""

    __slots__ = ()

    @classmethod
    def make(cls, tensor: Any, write_back: Callable[[], None]) -> None:
        tensor.__dict__["_shoal_write_back"] = write_back
        tensor.__class__ = cls

    def __reduce_ex__(self, protocol: Any) -> Any:
        return make_dtensor(self._local_tensor, self._spec).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with as_plain_dtensors(cls, (args, kwargs)) as parts:
            before = [private.version(part) for part in parts]
            result = function(*args, **(kwargs or {}))
            views = [each for each in (result if type(result) is tuple else (result,)) if type(each) is DTensor]
            for part, version in zip(parts, before, strict=True):
                write_back = part.__dict__["_shoal_write_back"]
                if private.version(part) != version:
                    write_back()
                    continue
                for view in views:
                    if view is not part and share_memory(part, view):
                        cls.make(view, write_back)
        return result
