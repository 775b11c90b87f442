"""Where a parameter lies: how other kinds of parallelism have cut it, and how Shoal cuts what they left a rank."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shoal._C import fsdp as native
from shoal._torch.private import DTensorSpec, StridedShard
from shoal.fsdp._dtensors import (
    Cut,
    cut_dim,
    cuts_of,
    cutting_groups,
    local_of,
    make_dtensor,
    make_spec,
    region_of,
    take_region,
)
from shoal.fsdp._mesh import Groups, is_lined_up, join, out_of_order
from shoal.fsdp._spmd_types import annotated_placements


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

    @functools.cached_property
    def other_dims(self) -> list[int]:
        """The dimensions of the outer mesh that other kinds of parallelism use."""
        if self.outer is None:
            return []
        own, mesh = (*self.groups.replica_names, *self.groups.shard_names), self.outer.mesh
        names = mesh.mesh_dim_names or [""] * mesh.ndim
        return [index for index, name in enumerate(names) if name not in own]


def plain_placing(groups: Groups, shape: torch.Size, dtype: torch.dtype, dim: int = 0) -> Placing:
    return Placing(groups, dim, make_spec(groups.mesh, _own_placements(groups, shape, dim, 1), shape, dtype))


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

    def cut_on(ranks: Groups, cut: int) -> Placing:
        mesh, combined = (_within_full_mesh if on_full_mesh else _beside_other_mesh)(name, outer, ranks, cut)
        spec = make_spec(mesh, combined, outer.shape, parameter.dtype)
        return Placing(ranks, cut, spec, outer, isinstance(parameter, DTensor), gradient)

    candidates = (cut_on(groups, each) for each in (dim, *range(parameter.dim())))
    placing = next(filter(_describes_shards, candidates), None) or cut_on(groups.as_replicas, 0)
    for cutting in cutting_groups(outer):
        if not is_lined_up(placing.spec.mesh, cutting, groups.mesh.get_all_groups()):
            raise out_of_order(placing.spec.mesh, f"data parallel ranks hold different parts of parameter {name}")
    if list(local_of(parameter).shape) != placing.whole_shape:
        raise ValueError(
            f"shoal: parameter {name} has a local tensor of shape {tuple(local_of(parameter).shape)}, but its "
            f"placements {outer.placements} give this rank {tuple(placing.whole_shape)}"
        )
    return placing


def _own_placements(groups: Groups, shape: torch.Size, dim: int, stripes: int) -> list[Placement]:
    """On `groups.mesh`. `stripes` counts the parts that later dimensions of a mesh cut `dim` into."""
    last: Placement = Replicate()
    if groups.shard is not None and shape:
        last = StridedShard(dim, split_factor=stripes) if stripes > 1 else Shard(dim)
    return [*[Replicate()] * (groups.mesh.ndim - 1), last]


def _parts_from(first: int, outer: DTensorSpec, dim: int) -> int:
    later = range(first, outer.mesh.ndim)
    return math.prod(outer.mesh.size(index) for index in later if cut_dim(outer.placements[index]) == dim)


def _beside_other_mesh(name: str, outer: DTensorSpec, groups: Groups, dim: int) -> tuple[DeviceMesh, list[Placement]]:
    try:
        mesh = join([groups.mesh, outer.mesh])
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"shoal: parameter {name} is a DTensor on {outer.mesh}, which does not combine with {groups.mesh}. Slice "
            "both from one mesh by different names, or pass dp_mesh_dims if it lies on the whole mesh. If it is "
            "sharded already, list it in ignored_params."
        ) from error
    return mesh, [*_own_placements(groups, outer.shape, dim, _parts_from(0, outer, dim)), *outer.placements]


def _within_full_mesh(name: str, outer: DTensorSpec, groups: Groups, dim: int) -> tuple[DeviceMesh, list[Placement]]:
    mesh, own = groups.full_mesh, (*groups.replica_names, *groups.shard_names)
    placed = dict(zip(mesh.mesh_dim_names or (), outer.placements, strict=False))
    if outer.mesh != mesh or not all(placed[each].is_replicate() for each in own):
        raise ValueError(
            f"shoal: with dp_mesh_dims, parameter {name} must lie on {mesh} and be replicated on {own}, but it is "
            f"placed as {outer.placements} on {outer.mesh}"
        )
    if not groups.shard_names:
        return mesh, list(outer.placements)
    first = next(each for each in placed if each in groups.shard_names)
    ours = _own_placements(groups, outer.shape, dim, _parts_from(list(placed).index(first), outer, dim))
    if len(groups.shard_names) == 1:
        return mesh, list((placed | {first: ours[-1]}).values())
    # Several dimensions shard as one, which takes their place.
    kept = [each for each in placed if each == first or each not in own]
    placements = [ours if each == first else [placed[each]] for each in kept]
    return join([groups.mesh if each == first else mesh[each] for each in kept]), [*itertools.chain(*placements)]


def _describes_shards(placing: Placing) -> bool:
    """Shoal cuts last, and DTensor cuts in the order of the mesh. Stripes cannot always make up for that."""
    if placing.groups.shard is None or not placing.spec.shape:
        return True
    declared = tuple(cut._replace(dim=0, rank=0) for cut in cuts_of(placing.spec) if cut and cut.dim == placing.dim)
    pairs = zip(placing.spec.mesh.mesh_dim_names or (), placing.spec.placements, strict=True)
    cutting = [each for each, placement in pairs if cut_dim(placement) == placing.dim]
    position = cutting.index((placing.groups.mesh.mesh_dim_names or ())[-1])
    return len(declared) == 1 or _agree(placing.spec.shape[placing.dim], declared, position)


@functools.cache
def _agree(size: int, declared: tuple[Cut, ...], position: int) -> bool:
    for ranks in itertools.product(*(range(cut.ranks) for cut in declared)):
        said = [cut._replace(rank=rank) for cut, rank in zip(declared, ranks, strict=True)]
        done = [*said[:position], *said[position + 1 :], said[position]._replace(stripes=1)]
        if native.region_of([size], said) != native.region_of([size], done):
            return False
    return True
