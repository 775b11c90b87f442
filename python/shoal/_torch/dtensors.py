"""DTensors, and the region of the whole tensor that a rank holds."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.private import DTensorSpec, StridedShard, tree_leaves

# For each dimension, the first index and the length of each run of indices.
Region = list[list[tuple[int, int]]]


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return private.local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def whole_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def placed_like(gradient: Any, parameter: torch.Tensor) -> torch.Tensor:
    """This rank's part of a gradient that the user may have placed otherwise than its parameter."""
    wanted = getattr(parameter, "placements", None)
    return local_of(
        gradient if getattr(gradient, "placements", None) == wanted else gradient.redistribute(placements=wanted)
    )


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


@functools.cache
def engine_placement(placement: Placement) -> native.Placement:
    if (dim := cut_dim(placement)) is not None:
        return native.Placement.strided_shard(dim, getattr(placement, "split_factor", 1))
    if placement.is_replicate():
        return native.Placement.replicate()
    if placement != Partial():
        raise ValueError(f"shoal: the placement {placement!r} is not supported")
    return native.Placement.partial()


def local_and_placements(gradient: torch.Tensor) -> tuple[torch.Tensor, list[native.Placement] | None]:
    """The result of a collective is waited for, and a partial mean becomes a partial sum."""
    if not isinstance(gradient := _awaited(gradient), DTensor):
        return gradient, None
    local, placements = _awaited(private.local_tensor(gradient)), list(gradient.placements)
    for index, placement in enumerate(placements):
        if placement.is_partial("avg"):
            local, placements[index] = local / gradient.device_mesh.size(index), Partial()
    return local, [*map(engine_placement, placements)]


def _awaited(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())


def engine_groups(groups: Iterable[dist.ProcessGroup], device: torch.device) -> list[native.Group]:
    return [native.Group(group, device) for group in groups]


def engine_spec(spec: DTensorSpec) -> native.TensorSpec:
    groups = engine_groups(spec.mesh.get_all_groups(), device_of(spec.mesh))
    return native.TensorSpec(groups, [*map(engine_placement, spec.placements)], spec.shape)


def cutting_groups(spec: DTensorSpec) -> list[dist.ProcessGroup]:
    """Those over which a sum of the local tensors' elements is a sum of the whole tensor's."""
    return [spec.mesh.get_group(index) for index, each in enumerate(spec.placements) if cut_dim(each) is not None]


def region_of(spec: DTensorSpec) -> Region:
    if any(each.is_partial() for each in spec.placements):
        raise ValueError(f"shoal: a tensor that is placed as {spec.placements} has no values of its own on a rank")
    mesh = spec.mesh
    coordinate = [mesh.get_local_rank(index) for index in range(mesh.ndim)]
    return native.region_of(spec.shape, [*map(engine_placement, spec.placements)], mesh.shape, coordinate)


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


@contextmanager
def as_plain_dtensors(kind: type[DTensor], operands: Any) -> Iterator[list[Any]]:
    """DTensor's dispatcher knows only its exact class. Yields the operands that have the class `kind`."""
    found = [value for value in tree_leaves(operands) if type(value) is kind]
    for value in found:
        value.__class__ = DTensor
    try:
        yield found
    finally:
        for value in found:
            value.__class__ = kind
