"""How a tensor subclass, or a shard with gather hooks, is cut, and travels as plain tensors: its payloads."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from shoal._C import fsdp as native
from shoal._torch.dtensors import cut_dim, local_of
from shoal._torch.wrappers import Skeleton, compact_copy, copy_as, inner_tensors, is_wrapper, plain_values, skeleton_of
from shoal.fsdp._placing import Placing


class Payload(NamedTuple):
    #: A matrix. The ranks' are joined along its columns, and the result is viewed with the shape `gathered`.
    rows: torch.Tensor
    gathered: tuple[int, ...]


def has_hooks(tensor: torch.Tensor) -> bool:
    """FSDP2's, which may be set on a class or on one tensor."""
    return hasattr(tensor, "fsdp_pre_all_gather")


class Encoding(NamedTuple):
    """A shard with hooks makes its own payloads. Others send their inner tensors, given a `skeleton`, or values."""

    #: The whole parameter's, for one that is frozen.
    skeleton: Skeleton | None
    #: For each inner tensor, the dimension on which the shards' are joined. None if all ranks hold all of it. Empty if
    #: the shards' inner tensors do not make up the whole one's.
    dims: dict[str, int | None]
    whole_shapes: dict[str, torch.Size]

    def encode(
        self, shard: Any, placing: Placing, module: nn.Module, policy: MixedPrecisionPolicy, dtype: torch.dtype
    ) -> tuple[list[Payload], Any]:
        """Also returns what `decode` needs beside the gathered payloads."""
        ranks = placing.groups.shard_size
        if has_hooks(shard):
            return _call_first_hook(shard, placing, module, policy)
        if self.skeleton is not None:
            inner = inner_tensors(shard)
            return [_along(inner.pop(path), dim, ranks) for path, dim in self.dims.items() if dim is not None], inner
        shape = list(shard.shape)
        shape[placing.dim] = -(-placing.whole_shape[placing.dim] // ranks)
        padded = torch.zeros(shape, dtype=dtype, device=shard.device)
        padded.narrow(placing.dim, 0, shard.shape[placing.dim]).copy_(shard)
        return [_along(padded, placing.dim, ranks)], tuple(map(slice, placing.whole_shape))

    def decode(
        self, shard: Any, gathered: tuple[torch.Tensor, ...], metadata: Any, dtype: torch.dtype
    ) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        """The whole parameter, and the tensors whose memory `refill` writes all of."""
        if has_hooks(shard):
            whole, inner = shard.fsdp_post_all_gather(gathered, metadata, dtype)
            return whole, inner
        if self.skeleton is not None:
            paths = [path for path, dim in self.dims.items() if dim is not None]
            return self.skeleton.fill(metadata | dict(zip(paths, gathered, strict=True))), gathered
        whole = copy_as(shard, gathered[0][metadata])
        return whole, [each for each in inner_tensors(whole).values() if each.shape == whole.shape]

    def refill(
        self, shard: Any, gathered: tuple[torch.Tensor, ...], metadata: Any, dtype: torch.dtype, whole: torch.Tensor
    ) -> None:
        """For a `whole` that was decoded from the same memory as `gathered`, which has new values."""
        if has_hooks(shard):
            shard.fsdp_post_all_gather(gathered, metadata, dtype, out=whole)
        elif self.skeleton is None:
            local_of(whole).copy_(gathered[0][metadata])

    def shared_parts(self, shard: torch.Tensor) -> dict[str, torch.Tensor]:
        """The inner tensors that served all rows when it was cut, such as a table of values."""
        return {path: each for path, each in inner_tensors(shard).items() if self.dims.get(path, 0) is None}


def _call_first_hook(
    shard: Any, placing: Placing, module: nn.Module, policy: MixedPrecisionPolicy
) -> tuple[list[Payload], Any]:
    ranks, shape = placing.groups.shard_size, torch.Size(placing.whole_shape)
    takes_sizes = len(inspect.signature(shard.fsdp_pre_all_gather).parameters) > 1
    more = (shape, torch.empty(shape, device="meta").stride(), module, policy) if takes_sizes else ()
    inputs, metadata = shard.fsdp_pre_all_gather(placing.groups.last_mesh, *more)
    leading = math.prod(shape[: placing.dim]) if ranks > 1 else 1
    # What is no tensor is an AllGatherInput.
    return [
        _as_rows(each, leading, ranks) if isinstance(each, torch.Tensor) else _along(each.tensor, each.dim, ranks)
        for each in inputs
    ], metadata


def _matrix(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    return plain_values(tensor).detach().reshape(rows if tensor.numel() else 1, -1)


def _as_rows(tensor: torch.Tensor, leading: int, ranks: int) -> Payload:
    trailing = tensor.shape[1:]
    return Payload(_matrix(tensor, leading), (len(tensor) * ranks if 0 in trailing else -1, *trailing))


def _along(tensor: torch.Tensor, dim: int, ranks: int) -> Payload:
    shape = list(tensor.shape or (1,))
    leading = math.prod(shape[: dim % len(shape)])
    shape[dim] *= ranks
    return Payload(_matrix(tensor, leading), tuple(shape))


def _rows(whole: torch.Tensor, dim: int, ranks: int, rank: int) -> torch.Tensor:
    """Some subclasses can only be split, and others only sliced."""
    try:
        chunks = whole.detach().chunk(ranks, dim)
        if rank < len(chunks):
            return chunks[rank]
    except NotImplementedError:
        pass
    (runs,) = native.region_of([whole.shape[dim]], [native.Placement.strided_shard(0, 1)], [ranks], [rank])
    first, count = runs[0] if runs else (whole.shape[dim], 0)
    return torch.ops.aten.slice.Tensor(whole.detach(), dim, first, first + count)  # type: ignore[no-any-return]


def cut_shard(whole: torch.Tensor, placing: Placing, *, is_full: bool = False) -> torch.Tensor:
    """With `is_full`, other kinds of parallelism have not cut the tensor yet."""
    outer = placing.outer if is_full else None
    for index, placement in enumerate(outer.placements if outer else ()):
        if getattr(placement, "split_factor", 1) > 1:
            raise NotImplementedError(f"shoal: a {type(whole).__name__} cannot be cut in stripes. Pass a DTensor.")
        if outer and (dim := cut_dim(placement)) is not None:
            whole = _rows(whole, dim, outer.mesh.size(index), outer.mesh.get_local_rank(index))
    group = placing.groups.shard
    shard: torch.Tensor = compact_copy(_rows(whole, placing.dim, group.size(), group.rank()) if group else whole)
    return shard


def first_copy(name: str, whole: torch.Tensor, placing: Placing) -> torch.Tensor:
    """A collective. With the inner tensors of the first rank that has values."""
    if (skeleton := skeleton_of(whole)) is None:
        return whole
    inner, groups = inner_tensors(whole), placing.groups
    own = {path: each.detach() for path, each in inner.items() if not is_wrapper(each)}
    first = native.agree_on_copies(
        [*own.values()], [name + path for path in own], groups.core, groups.device, True, None
    )
    is_same = all(new is old for new, old in zip(first, own.values(), strict=True))
    return whole if is_same else skeleton.fill(inner | dict(zip(own, first, strict=True)))


def _joining_dim(whole: torch.Tensor, parts: list[torch.Tensor]) -> int | None:
    """Raises unless the parts are all the whole, or make it up along one dimension."""
    dims = [dim for dim, size in enumerate(whole.shape) if any(part.shape[dim] != size for part in parts)]
    if len(dims) > 1:
        raise ValueError("an inner tensor is cut on several dimensions")
    joined = [torch.cat(parts, dims[0])] if dims else parts
    for each in joined:
        if each.shape != whole.shape or not (whole.is_meta or torch.equal(_bits(each), _bits(whole))):
            raise ValueError("the shards' inner tensors do not make up the whole one's")
    return dims[0] if dims else None


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def find_encoding(name: str, whole: torch.Tensor, placing: Placing, *, trainable: bool) -> Encoding | None:
    """None for a frozen subclass without hooks whose inner tensors cannot be cut. It can stay whole."""
    needed, ranks = trainable or has_hooks(whole), placing.groups.shard_size
    skeleton = skeleton_of(whole)
    if not whole.dim() or not (needed or (skeleton and ranks > 1 and whole.shape[placing.dim] % ranks == 0)):
        return None
    try:
        shards = [inner_tensors(_rows(whole, placing.dim, ranks, rank)) for rank in range(ranks)]
    except Exception as error:  # A subclass refuses an op in its own way.
        if not needed:
            return None
        raise ValueError(f"shoal: parameter {name}, a {type(whole).__name__}, cannot be cut: {error}") from error
    inner = inner_tensors(whole) if skeleton else {}
    try:
        dims = {path: _joining_dim(each, [shard[path] for shard in shards]) for path, each in inner.items()}
    except (IndexError, KeyError, RuntimeError, ValueError):
        dims, inner = {}, {}
    if ranks == 1:
        dims = dict.fromkeys(dims, 0)  # Nothing tells the parts that serve all rows from the others.
    shapes = {path: each.shape for path, each in inner.items()}
    if needed:
        return Encoding(None, dims, shapes)
    return Encoding(skeleton, dims, shapes) if set(dims.values()) - {None} else None
