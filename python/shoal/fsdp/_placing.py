"""Where a parameter lies: how other kinds of parallelism have cut it, and how Shoal cuts what they left a rank."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shoal._C import fsdp as native
from shoal._torch.dtensors import (
    cut_dim,
    cutting_groups,
    engine_placement,
    engine_spec,
    local_of,
    make_dtensor,
    make_spec,
    region_of,
    take_region,
)
from shoal._torch.private import DTensorSpec, StridedShard
from shoal.fsdp._mesh import Groups, is_lined_up, join, out_of_order
from shoal.integrations.spmd_types import annotated_placements

# A shard's mesh, its placements before Shoal's cut, and the dimension of the mesh that makes that.
_Uncut = tuple[DeviceMesh, list[Placement], int]


@dataclass(frozen=True)
class Placing:
    """The engine sees only the *whole* parameter, which is the part that other kinds of parallelism left this rank."""

    groups: Groups
    #: The dimension that Shoal cuts.
    dim: int
    #: The shard's.
    spec: DTensorSpec
    #: The whole parameter's, if it is a part of something larger, and whether the module takes it as a DTensor.
    outer: DTensorSpec | None = None
    wrapped: bool = False
    #: For a whole parameter that is a plain tensor, how its gradient lies, if that is not as it does itself.
    gradient: tuple[Placement, ...] | None = None

    @property
    def whole_shape(self) -> list[int]:
        if self.outer is None:
            return list(self.spec.shape)
        return [sum(length for _, length in runs) for runs in region_of(self.outer)]

    def cut(self, full: torch.Tensor) -> DTensor:
        """A copy of this rank's region of `full`, without communication."""
        return make_dtensor(take_region(full, region_of(self.spec)), self.spec)

    def wrap(self, whole: torch.Tensor) -> torch.Tensor:
        """As the module takes it."""
        return make_dtensor(whole, self.outer) if self.outer is not None and self.wrapped else whole

    def describe_outer(self) -> native.OuterSpec | None:
        if self.outer is None:
            return None
        own, mesh = (*self.groups.replica_names, *self.groups.shard_names), self.outer.mesh
        others = [index for index, name in enumerate(mesh.mesh_dim_names or [""] * mesh.ndim) if name not in own]
        gradient = None if self.gradient is None else [*map(engine_placement, self.gradient)]
        return native.OuterSpec(engine_spec(self.outer), others, gradient)


def plain_placing(groups: Groups, shape: torch.Size, dtype: torch.dtype, dim: int = 0) -> Placing:
    last = Shard(dim) if groups.shard is not None and shape else Replicate()
    return Placing(groups, dim, make_spec(groups.mesh, [*[Replicate()] * (groups.mesh.ndim - 1), last], shape, dtype))


def place(name: str, parameter: nn.Parameter, groups: Groups, dim: int) -> Placing:
    """Gives the shard the mesh and the placements that FSDP2 would.

    Where those would misstate which elements a rank has, another dimension is cut, or failing that none.
    """
    on_full_mesh = bool(groups.shard_names or groups.replica_names)
    gradient = None
    if isinstance(parameter, DTensor):
        outer = make_spec(parameter.device_mesh, parameter.placements, parameter.shape, parameter.dtype)
    elif annotated := annotated_placements(name, parameter, groups):
        placements, gradient = annotated
        shape = list(parameter.shape)
        for index, placement in enumerate(placements):
            if (cut := cut_dim(placement)) is not None:
                shape[cut] *= groups.full_mesh.size(index)
        outer = make_spec(groups.full_mesh, placements, shape, parameter.dtype)
    elif on_full_mesh:
        raise ValueError(f"shoal: with dp_mesh_dims, parameter {name} must be a DTensor on the mesh, and it is not")
    else:
        return plain_placing(groups, parameter.shape, parameter.dtype, dim)

    if any(each.is_partial() for each in outer.placements):
        raise ValueError(f"shoal: parameter {name} is placed as {outer.placements}, so no rank has its values")

    def placed(ranks: Groups, mesh: DeviceMesh, placements: list[Placement], cut: int) -> Placing:
        spec = make_spec(mesh, placements, outer.shape, parameter.dtype)
        return Placing(ranks, cut, spec, outer, isinstance(parameter, DTensor), gradient)

    combine = _within_full_mesh if on_full_mesh else _beside_other_mesh
    mesh, combined, axis = combine(name, outer, groups)
    if groups.shard is None or not outer.shape:
        placing = placed(groups, mesh, combined, dim)
    elif last := _shard_last(outer.shape, mesh, combined, axis, dim):
        placing = placed(groups, mesh, [*combined[:axis], last, *combined[axis + 1 :]], last.dim)
    else:
        placing = placed(groups.as_replicas, *combine(name, outer, groups.as_replicas)[:2], 0)
    for cutting in cutting_groups(outer):
        if not is_lined_up(placing.spec.mesh, cutting, groups.mesh.get_all_groups()):
            raise out_of_order(placing.spec.mesh, f"data parallel ranks hold different parts of parameter {name}")
    if list(local_of(parameter).shape) != placing.whole_shape:
        raise ValueError(
            f"shoal: parameter {name} has a local tensor of shape {tuple(local_of(parameter).shape)}, but its "
            f"placements {outer.placements} give this rank {tuple(placing.whole_shape)}"
        )
    return placing


def _shard_last(shape: torch.Size, mesh: DeviceMesh, placements: list[Placement], axis: int, first: int) -> Any:
    for dim in (first, *range(len(shape))):
        if found := native.shard_last(shape, [*map(engine_placement, placements)], mesh.shape, axis, dim):
            return StridedShard(dim, split_factor=found.split_factor()) if found.split_factor() > 1 else Shard(dim)
    return None


def _beside_other_mesh(name: str, outer: DTensorSpec, groups: Groups) -> _Uncut:
    try:
        mesh = join([groups.mesh, outer.mesh])
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"shoal: parameter {name} is a DTensor on {outer.mesh}, which does not combine with {groups.mesh}. Slice "
            "both from one mesh by different names, or pass dp_mesh_dims if it lies on the whole mesh. If it is "
            "sharded already, list it in ignored_params."
        ) from error
    return mesh, [*[Replicate()] * groups.mesh.ndim, *outer.placements], groups.mesh.ndim - 1


def _within_full_mesh(name: str, outer: DTensorSpec, groups: Groups) -> _Uncut:
    mesh, own = groups.full_mesh, (*groups.replica_names, *groups.shard_names)
    placed = dict(zip(mesh.mesh_dim_names or (), outer.placements, strict=False))
    if outer.mesh != mesh or not all(placed[each].is_replicate() for each in own):
        raise ValueError(
            f"shoal: with dp_mesh_dims, parameter {name} must lie on {mesh} and be replicated on {own}, but it is "
            f"placed as {outer.placements} on {outer.mesh}"
        )
    first = next((each for each in placed if each in groups.shard_names), own[0])
    if len(groups.shard_names) <= 1:
        return mesh, list(outer.placements), list(placed).index(first)
    # Several dimensions shard as one, which takes their place.
    kept = [each for each in placed if each == first or each not in own]
    placements = [[Replicate()] * groups.mesh.ndim if each == first else [placed[each]] for each in kept]
    joined = join([groups.mesh if each == first else mesh[each] for each in kept])
    return joined, [*itertools.chain(*placements)], kept.index(first) + groups.mesh.ndim - 1
