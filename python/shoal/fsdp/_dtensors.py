"""DTensors, and the region of the whole tensor that a rank holds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.private import DTensorSpec, StridedShard

# For each dimension, the first index and the length of each run of indices.
Region = list[list[tuple[int, int]]]


class Cut(NamedTuple):
    """What one dimension of a mesh does to a tensor. See `Cut` in the engine."""

    dim: int
    ranks: int
    rank: int
    stripes: int


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return private.local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def make_spec(
    mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], dtype: torch.dtype
) -> DTensorSpec:
    meta = private.TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), dtype)
    return DTensorSpec(mesh, tuple(placements), meta)


def make_dtensor(local: torch.Tensor, spec: DTensorSpec) -> DTensor:
    """Unlike DTensor.from_local, holds `local` itself, whose storage the engine moves. The dtype is that of `local`."""
    if spec.tensor_meta is not None and spec.tensor_meta.dtype != local.dtype:
        spec = make_spec(spec.mesh, spec.placements, spec.shape, local.dtype)
    return DTensor(local, spec, requires_grad=False)


def cut_dim(placement: Any) -> int | None:
    return placement.dim if isinstance(placement, (Shard, StridedShard)) else None


def cuts_of(spec: DTensorSpec) -> list[Cut | None]:
    """For each dimension of the mesh. None where its ranks hold the same elements."""
    cuts: list[Cut | None] = []
    for index, placement in enumerate(spec.placements):
        if (dim := cut_dim(placement)) is None and not placement.is_replicate():
            raise ValueError(f"shoal: a tensor that is placed as {spec.placements} has no values of its own on a rank")
        place = spec.mesh.size(index), spec.mesh.get_local_rank(index), getattr(placement, "split_factor", 1)
        cuts.append(None if dim is None else Cut(dim % len(spec.shape), *place))
    return cuts


def cutting_groups(spec: DTensorSpec) -> list[dist.ProcessGroup]:
    """Those over which a sum of the local tensors' elements is a sum of the whole tensor's."""
    return [spec.mesh.get_group(index) for index, each in enumerate(spec.placements) if cut_dim(each) is not None]


def region_of(spec: DTensorSpec) -> Region:
    region: Region = native.region_of(spec.shape, [cut for cut in cuts_of(spec) if cut])
    return region


def keep_own_region(whole: torch.Tensor, sharded: DTensor) -> None:
    native.copy_from_region(private.local_tensor(sharded).detach(), whole.detach(), region_of(private.spec(sharded)))


def take_region(whole: torch.Tensor, region: Region) -> torch.Tensor:
    part = whole.new_empty([sum(length for _, length in runs) for runs in region])
    native.copy_from_region(part, whole.detach(), region)
    return part


def give_data(tensor: DTensor, value: Any) -> None:
    if value is not tensor:
        native.repoint(tensor, value)
        private.local_tensor.set(tensor, private.local_tensor(value).data)
        private.spec.set(tensor, private.spec(value))
