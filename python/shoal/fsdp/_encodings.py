"""How a parameter that is a tensor subclass is cut into shards, and travels as plain tensors: its payloads."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from shoal._C import fsdp as native
from shoal.fsdp._dtensors import cuts_of, local_of
from shoal.fsdp._placing import Placing
from shoal.fsdp._wrappers import Skeleton, compact_copy, inner_tensors, set_inner, skeleton_of


class Payload(NamedTuple):
    #: A matrix. The ranks' are joined along its columns, and the result is viewed with the shape `gathered`.
    rows: torch.Tensor
    gathered: tuple[int, ...]


class Encoding(NamedTuple):
    """A subclass with FSDP2's `fsdp_pre_all_gather` makes its own payloads. Another's are its inner tensors."""

    #: The whole parameter's, unless the subclass does not say what it is made of.
    skeleton: Skeleton | None
    #: For each inner tensor, the dimension on which the shards' are joined. None if all ranks hold all of it.
    dims: dict[str, int | None]
    whole_shapes: dict[str, torch.Size]
    extended: bool

    def encode(
        self, shard: Any, placing: Placing, module: nn.Module, policy: MixedPrecisionPolicy
    ) -> tuple[list[Payload], Any]:
        """Also returns what `decode` needs beside the gathered payloads."""
        ranks = placing.groups.shard_size
        if not self.extended:
            inner = inner_tensors(shard)
            return [_along(inner.pop(path), dim, ranks) for path, dim in self.dims.items() if dim is not None], inner
        mesh, shape = placing.groups.mesh, torch.Size(placing.whole_shape)
        mesh = mesh if mesh.ndim == 1 else mesh[(mesh.mesh_dim_names or ())[-1]]
        more = (shape, torch.empty(shape, device="meta").stride(), module, policy) if _takes_sizes(shard) else ()
        inputs, metadata = shard.fsdp_pre_all_gather(mesh, *more)
        leading = math.prod(shape[: placing.dim])
        return [
            Payload(each.detach().reshape(leading, -1), (-1, *each.shape[1:]))
            if isinstance(each, torch.Tensor)
            else _along(each.tensor, each.dim, ranks)
            for each in inputs
        ], metadata

    def decode(
        self, shard: Any, gathered: tuple[torch.Tensor, ...], metadata: Any, dtype: torch.dtype
    ) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        """The whole parameter, and the tensors that hold its values."""
        if self.extended:
            whole, inner = shard.fsdp_post_all_gather(gathered, metadata, dtype)
            return whole, inner
        assert self.skeleton is not None
        paths = [path for path, dim in self.dims.items() if dim is not None]
        return self.skeleton.fill(metadata | dict(zip(paths, gathered, strict=True))), gathered

    def refill(
        self, shard: Any, gathered: tuple[torch.Tensor, ...], metadata: Any, dtype: torch.dtype, whole: torch.Tensor
    ) -> None:
        """For a `whole` that was decoded from the same `gathered`, which has new values."""
        if self.extended:
            shard.fsdp_post_all_gather(gathered, metadata, dtype, out=whole)
        # The shard may be another tensor by now, which an extension does not expect.
        for path, part in self.shared_parts(shard).items() if type(local_of(whole)) is type(shard) else ():
            set_inner(local_of(whole), path, part.to(whole.device))

    def shared_parts(self, shard: torch.Tensor) -> dict[str, torch.Tensor]:
        """The inner tensors that serve all rows, such as a table of values."""
        return {path: each for path, each in inner_tensors(shard).items() if self.dims.get(path, 0) is None}


def _takes_sizes(tensor: Any) -> bool:
    return len(inspect.signature(tensor.fsdp_pre_all_gather).parameters) > 1


def _along(tensor: torch.Tensor, dim: int, ranks: int) -> Payload:
    shape = list(tensor.shape or (1,))
    leading = math.prod(shape[: dim % len(shape)])
    shape[dim] *= ranks
    return Payload(tensor.detach().reshape(leading, -1), tuple(shape))


def _rows(whole: torch.Tensor, dim: int, ranks: int, rank: int) -> torch.Tensor:
    """Some subclasses can only be split, and others only sliced."""
    try:
        chunks = whole.detach().chunk(ranks, dim)
        if rank < len(chunks):
            return chunks[rank]
    except NotImplementedError:
        pass
    first, count = native.owned_rows(whole.shape[dim], ranks, rank)
    return torch.ops.aten.slice.Tensor(whole.detach(), dim, first, first + count)  # type: ignore[no-any-return]


def cut_shard(whole: torch.Tensor, placing: Placing, *, is_full: bool = False) -> torch.Tensor:
    """With `is_full`, other kinds of parallelism have not cut the tensor yet."""
    for cut in cuts_of(placing.outer) if is_full and placing.outer else ():
        if cut and cut.stripes > 1:
            raise NotImplementedError(f"shoal: a {type(whole).__name__} cannot be cut in stripes. Pass a DTensor.")
        whole = _rows(whole, cut.dim, cut.ranks, cut.rank) if cut else whole
    group = placing.groups.shard
    shard: torch.Tensor = compact_copy(_rows(whole, placing.dim, group.size(), group.rank()) if group else whole)
    return shard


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


def find_encoding(name: str, whole: torch.Tensor, placing: Placing) -> Encoding | None:
    """None for a subclass that cannot be cut, unless it says that it can."""
    extended, ranks = hasattr(whole, "fsdp_pre_all_gather"), placing.groups.shard_size
    skeleton = skeleton_of(whole)
    if placing.groups.shard is None or not whole.dim() or not (extended or (skeleton and ranks > 1)):
        return None
    try:
        if whole.shape[placing.dim] % ranks and not (extended and _takes_sizes(whole)):
            raise ValueError(f"its {whole.shape[placing.dim]} rows do not divide among {ranks} ranks")
        shards = [inner_tensors(_rows(whole, placing.dim, ranks, rank)) for rank in range(ranks)]
        inner = inner_tensors(whole) if skeleton else {}
        dims = {path: _joining_dim(each, [shard[path] for shard in shards]) for path, each in inner.items()}
        if ranks == 1:
            dims = dict.fromkeys(dims, 0)  # Nothing tells the parts that serve all rows from the others.
    except Exception as error:  # A subclass refuses an op in its own way.
        if not extended:
            return None
        raise ValueError(f"shoal: parameter {name}, a {type(whole).__name__}, cannot be cut: {error}") from error
    shapes = {path: each.shape for path, each in inner.items()}
    return Encoding(skeleton, dims, shapes, extended) if extended or set(dims.values()) - {None} else None
