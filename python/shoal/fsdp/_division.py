"""Decides what becomes of each parameter under some modules, and which of them the engine can move together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import Shard

from shoal._torch import private
from shoal.fsdp._dtensors import local_of
from shoal.fsdp._encodings import Encoding, find_encoding
from shoal.fsdp._mesh import Groups
from shoal.fsdp._parameters import is_dense, managed_at, outside_units
from shoal.fsdp._placing import Placing, place
from shoal.fsdp._settings import Settings
from shoal.fsdp._wrappers import is_wrapper


class Entry(NamedTuple):
    placing: Placing
    keeps_dtype: bool
    #: For a tensor subclass, or a shard with gather hooks.
    encoding: Encoding | None = None
    #: For the copy of a unit with flat shards: the shard that the original lies in.
    flat_shard: int | None = None


class Share(NamedTuple):
    """The parameters of one unit."""

    groups: Groups
    entries: dict[nn.Parameter, Entry]


def divide(modules: Sequence[nn.Module], settings: Settings) -> list[Share]:
    """The last share has the plain parameters on the mesh of `settings`, if any. The others are its companions'."""
    meshes = {0: settings.groups(settings.mesh, settings.dp_mesh_dims)}
    entries: dict[nn.Parameter, Entry | None] = {}
    for name, parameter in _new_parameters(modules):
        if parameter not in entries:
            entries[parameter] = _decide(name, parameter, settings, meshes)
    return share_out({parameter: entry for parameter, entry in entries.items() if entry}, meshes[0])


def share_out(entries: dict[nn.Parameter, Entry], groups: Groups) -> list[Share]:
    main = Share(groups, {})
    shares = {(groups.shard, groups.replicas, False): main}
    for parameter, entry in entries.items():
        own = entry.placing.groups
        key = own.shard, own.replicas, entry.encoding is not None
        shares.setdefault(key, Share(own, {})).entries[parameter] = entry
    return [*(share for share in shares.values() if share is not main), main]


def _new_parameters(modules: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Parameter]]:
    for prefix, module in (entry for top in modules for entry in outside_units(top)):
        for key, parameter in private.parameters(module).items():
            if parameter is not None and not managed_at(private.parameters(module), key):
                yield prefix + key, parameter


def _decide(name: str, parameter: nn.Parameter, settings: Settings, meshes: dict[int, Groups]) -> Entry | None:
    """None if the parameter is left as it is. Raises if neither that nor sharding it is right."""
    if parameter in settings.ignored_params:
        return None
    if nn.parameter.is_lazy(parameter):
        raise ValueError(f"shoal: parameter {name} has no shape yet. Run one forward before sharding.")
    whole, entry = local_of(parameter), None
    is_plain = is_dense(whole)
    if is_plain or (is_wrapper(whole) and whole.layout == torch.strided and settings.use_orig_params):
        placing = _place(name, parameter, settings, meshes)
        encoding = None if is_plain else find_encoding(name, whole, placing, trainable=parameter.requires_grad)
        if is_plain or encoding:
            entry = Entry(placing, settings.keeps_dtype(name, parameter), encoding)
    if entry is None and parameter.requires_grad:
        raise NotImplementedError(
            f"shoal: parameter {name} is sparse, or a tensor subclass that is a scalar or lacks use_orig_params, so it "
            "cannot be cut into rows. Freeze it, or pass it in ignored_params and reduce its gradient yourself."
        )
    return entry


def _place(name: str, parameter: nn.Parameter, settings: Settings, meshes: dict[int, Groups]) -> Placing:
    """`meshes` remembers the groups of each mesh that the placement function has named."""
    answer = placement = settings.shard_placement_fn(parameter) if settings.shard_placement_fn else None
    groups = meshes[0]
    if (info := getattr(answer, "mesh_info", None)) is not None:
        placement, dims = answer.placement, getattr(info, "dp_mesh_dims", None)  # type: ignore[union-attr]
        mesh = info.spmd_mesh if dims else info.mesh
        if (key := hash((mesh, repr(dims)))) not in meshes:
            meshes[key] = settings.groups(mesh, dims)
        groups = meshes[key]
    dims = max(parameter.dim(), 1)
    if placement is not None and not (type(placement) is Shard and -dims <= placement.dim < dims):
        raise ValueError(
            f"shoal: shard_placement_fn returned {answer} for {name}, of shape {tuple(parameter.shape)}. It must "
            "return None, Shard on one of those dimensions, or a ShardPlacementResult with either."
        )
    placing = place(name, parameter, groups, placement.dim % dims if placement else 0)
    if not settings.use_orig_params and (placing.dim or placing.outer is not None or groups is not meshes[0]):
        raise ValueError(f"shoal: parameter {name} has a placement of its own, which needs use_orig_params=True")
    return placing
