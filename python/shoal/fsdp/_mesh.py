"""Turns a DeviceMesh into the groups that the engine uses."""

import functools
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.dtensors import device_of, engine_groups

# By a group of a mesh, so that all units use the same ones and they end with it, and then by their purpose.
_further_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, dist.ProcessGroup]]
_further_groups = weakref.WeakKeyDictionary()


def default_mesh() -> DeviceMesh:
    """All ranks, on the accelerator if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not dist.is_initialized():
        dist.init_process_group(None if accelerator else "shoal")
    return init_device_mesh(accelerator.type if accelerator else "cpu", (dist.get_world_size(),))


def _new_group(ranks: list[int], backend: str | None = None) -> dist.ProcessGroup:
    """Only its members take part in making it. They are numbered in the order of `ranks`."""
    order: dict[str, Any] = {} if ranks == sorted(ranks) else {"sort_ranks": False}
    group: Any = dist.new_group(ranks, backend=backend, use_local_synchronization=True, **order)
    return cast(dist.ProcessGroup, group)


def _regroup(mesh: DeviceMesh, size: int) -> dist.ProcessGroup:
    """This rank's group, when the mesh's ranks are taken `size` at a time."""
    ranks = mesh.mesh.reshape(-1, size)
    made, key = _further_groups.setdefault(mesh.get_group(mesh.ndim - 1), {}), str(ranks.tolist())
    if key not in made and mesh.size() == dist.get_world_size():
        made[key] = DeviceMesh(mesh.device_type, ranks).get_group(1)
    elif key not in made:
        mine = next(row for row in ranks.tolist() if dist.get_rank() in row)
        made[key] = _new_group(sorted(mine))
    return made[key]


def twin_of(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """A second group of the same ranks."""
    made = _further_groups.setdefault(group, {})
    if "twin" not in made:
        made["twin"] = _new_group(dist.get_process_group_ranks(group), dist.get_backend(group))
    return made["twin"]


def join(meshes: Sequence[DeviceMesh]) -> DeviceMesh:
    """The mesh whose dimensions are those of `meshes`, which are slices of one."""
    return meshes[0] if len(meshes) == 1 else private.concatenate_meshes(list(meshes))


def is_lined_up(mesh: DeviceMesh, cutting: dist.ProcessGroup, across: Sequence[dist.ProcessGroup]) -> bool:
    """Whether ranks that share one of the groups `across` all have the same number in their groups `cutting`.

    A rank's part of a tensor follows from that number, and torch numbers a group by its sorted ranks, not by their
    places in the mesh. A collective over `mesh`, unless its ranks ascend along every dimension.
    """
    ranks = mesh.mesh
    if not across or all((ranks.diff(dim=dim) > 0).all() for dim in range(mesh.ndim)):
        return True
    device = device_of(mesh)
    every = engine_groups(mesh.get_all_groups(), device)
    return native.is_lined_up(native.Group(cutting, device), engine_groups(across, device), every, device)


def out_of_order(mesh: DeviceMesh, consequence: str) -> ValueError:
    return ValueError(
        f"shoal: torch sorts the ranks of each group of the mesh {mesh.mesh.tolist()}, so {consequence}. List the "
        "ranks in ascending order, or make the mesh with preserve_rank_order=True."
    )


def _flatten(mesh: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    return mesh[names] if len(names) == 1 else private.flatten_mesh(mesh[names])("_".join(names))


class Groups:
    """The ranks that train the same parameters on different data.

    `mesh` has one dimension, or two. The last one shards, unless the parameters are replicated. With `dims`, a
    `DataParallelMeshDims`, those are picked from `full_mesh`, on which the parameters lie already.
    """

    def __init__(self, full_mesh: DeviceMesh, dims: Any, *, replicated: bool, reshard_size: int) -> None:
        self.full_mesh = mesh = full_mesh
        self.shard_names: tuple[str, ...] = tuple(dims.shard_names) if dims else ()
        self.replica_names: tuple[str, ...] = tuple(dims.replicate_names) if dims else ()
        if dims:
            names, known = (*self.replica_names, *self.shard_names), full_mesh.mesh_dim_names or ()
            if not set(names) <= set(known) or len(set(names)) != len(names):
                raise ValueError(f"shoal: dp_mesh_dims must name different dimensions among {known}, not {names}")
            if replicated and self.shard_names:
                raise ValueError(f"shoal: replicate cannot shard over {self.shard_names}. Use fully_shard.")
            mesh = join([_flatten(full_mesh, part) for part in (self.replica_names, self.shard_names) if part])
            replicated = not self.shard_names
        elif mesh.ndim > 2:
            raise ValueError(
                f"shoal: the mesh must have one dimension, or two for hybrid sharding, not {mesh.ndim}. "
                "Pass its data parallel part, or name that part in dp_mesh_dims."
            )
        if reshard_size and mesh.shape[-1] % reshard_size:
            raise ValueError(
                f"shoal: reshard_after_forward must be None, a bool or a group size that divides {mesh.shape[-1]}, "
                f"not {reshard_size}"
            )
        self.mesh = mesh
        self.device = device_of(mesh)
        self.shard = None if replicated else mesh.get_group(mesh.ndim - 1)
        self.replicas = None
        if replicated and mesh.ndim == 1:
            self.replicas = mesh.get_group()
        elif replicated:
            self.replicas = (
                private.flatten_mesh(mesh)().get_group() if mesh.mesh_dim_names else _regroup(mesh, mesh.size())
            )
        elif mesh.ndim == 2:
            self.replicas = mesh.get_group(0)
            if not is_lined_up(mesh, mesh.get_group(1), [self.replicas]):
                raise out_of_order(mesh, "replicas would hold different shards")
        self.reshard = None
        if self.shard is not None and native.needs_reshard_group(reshard_size, mesh.shape[-1]):
            self.reshard = _regroup(mesh, reshard_size)

    @property
    def shard_size(self) -> int:
        return self.shard.size() if self.shard else 1

    @functools.cached_property
    def last_mesh(self) -> DeviceMesh:
        """The dimension that shards, by itself."""
        mesh, names = self.mesh, self.mesh.mesh_dim_names
        if mesh.ndim == 1:
            return mesh
        return mesh[names[-1]] if names else DeviceMesh.from_group(mesh.get_group(1), mesh.device_type)

    @functools.cached_property
    def as_replicas(self) -> "Groups":
        """The same ranks, for a parameter that each keeps whole."""
        own = (*self.replica_names, *self.shard_names)
        names = [each for each in self.full_mesh.mesh_dim_names or () if each in own]
        dims = SimpleNamespace(shard_names=(), replicate_names=names) if names else None
        return Groups(self.full_mesh, dims, replicated=True, reshard_size=0)

    @functools.cached_property
    def core(self) -> native.UnitGroups:
        groups = self.shard, self.replicas, self.reshard
        return native.UnitGroups(*(None if each is None else native.Group(each, self.device) for each in groups))
