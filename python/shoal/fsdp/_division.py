"""Decides what becomes of each parameter under some modules."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.tensor import Shard

from shoal._torch import private
from shoal._torch.dtensors import local_of
from shoal._torch.wrappers import is_wrapper
from shoal.fsdp._mesh import Groups
from shoal.fsdp._parameters import FSDPParam, fsdp_param_at, is_dense, outside_units
from shoal.fsdp._placing import Placing, place
from shoal.fsdp._settings import Settings
from shoal.integrations.codecs.encodings import find_encoding
from shoal.integrations.codecs.payloads import Codec


def divide(modules: Sequence[nn.Module], settings: Settings) -> tuple[Groups, dict[torch.Tensor, FSDPParam]]:
    """The groups of the mesh of `settings`, and the parameters that a unit of the modules would take."""
    meshes = {0: settings.groups(settings.mesh, settings.dp_mesh_dims)}
    decided: dict[torch.Tensor, FSDPParam | None] = {}
    for number, top in enumerate(modules):
        for prefix, module in outside_units(top, f"{number}." if len(modules) > 1 else ""):
            for key, parameter in (held := private.parameters(module)).items():
                if parameter is not None and parameter not in decided and not fsdp_param_at(held, key):
                    decided[parameter] = _decide(prefix + key, parameter, module, settings, meshes)
    return meshes[0], {parameter: fsdp_param for parameter, fsdp_param in decided.items() if fsdp_param}


def _decide(
    name: str, parameter: nn.Parameter, module: nn.Module, settings: Settings, meshes: dict[int, Groups]
) -> FSDPParam | None:
    """None if the parameter is left as it is. Raises if neither that nor sharding it is right."""
    if parameter in settings.ignored_params:
        return None
    if nn.parameter.is_lazy(parameter):
        raise ValueError(f"shoal: parameter {name} has no shape yet. Run one forward before sharding.")
    whole = local_of(parameter)
    is_plain = is_dense(whole)
    if is_plain or (is_wrapper(whole) and whole.layout == torch.strided and settings.use_orig_params):
        placing = _place(name, parameter, settings, meshes)
        encoding = None if is_plain else find_encoding(name, whole, placing, trainable=parameter.requires_grad)
        if is_plain or encoding:
            fsdp_param = FSDPParam(name, parameter, placing, keeps_dtype=settings.keeps_dtype(name, parameter))
            fsdp_param.codec = encoding and Codec(fsdp_param, encoding, module, settings.mp_policy, settings.offloads)
            return fsdp_param
    if parameter.requires_grad:
        raise NotImplementedError(
            f"shoal: parameter {name} is sparse, or a tensor subclass that is a scalar or lacks use_orig_params, so it "
            "cannot be cut into rows. Freeze it, or pass it in ignored_params and reduce its gradient yourself."
        )
    return None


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
