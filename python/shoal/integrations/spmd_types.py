"""Reads how a plain parameter lies on a mesh from its annotations by the spmd_types package, which torchtitan uses."""

import sys
from typing import Any

from torch import nn
from torch.distributed.tensor import Placement

from shoal.fsdp._mesh import Groups

_Placements = tuple[Placement, ...]


def annotated_placements(name: str, parameter: nn.Parameter, groups: Groups) -> tuple[_Placements, _Placements] | None:
    """Those of the parameter and of its gradient on `groups.full_mesh`, if it has annotations."""
    spmd: Any = sys.modules.get("spmd_types")
    if spmd is None or not (types := dict(spmd.get_local_type(parameter))):
        return None
    mesh, own = groups.full_mesh, (*groups.replica_names, *groups.shard_names)
    if not own:
        raise ValueError(f"shoal: parameter {name} has spmd_types annotations, so pass its mesh and dp_mesh_dims")
    if (partition := spmd.runtime.get_partition_spec(parameter)) is not None:
        types |= spmd.types.partition_spec_to_shard_types(partition)

    axes = {each: spmd.MeshAxis.of(mesh.get_group(each)) for each in mesh.mesh_dim_names or ()}
    others = {each: axis for each, axis in axes.items() if each not in own and axis.size() > 1}
    if missing := [each for each, axis in others.items() if axis not in types]:
        raise ValueError(f"shoal: parameter {name} has no spmd_types annotation for the dimensions {missing}")
    if wrong := {axis: kind for axis, kind in types.items() if axis not in others.values() and kind is not spmd.R}:
        raise ValueError(f"shoal: parameter {name} must have the type R on data parallel dimensions, not {wrong}")
    kinds = [types[axis] if each in others else spmd.I for each, axis in axes.items()]
    convert = spmd.spmd_type_to_dtensor_placement
    return tuple(map(convert, kinds)), tuple(convert(kind.backward_type()) for kind in kinds)
