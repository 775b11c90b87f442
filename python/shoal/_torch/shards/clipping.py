"""Makes torch's gradient norm, and so its clipping, cover shards on any meshes at once."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from shoal._C import fsdp as native
from shoal._torch import patches, private
from shoal._torch.dtensors import cutting_groups, device_of, engine_groups, local_of, make_dtensor, make_spec
from shoal._torch.wrappers import plain_values
from shoal.fsdp._parameters import all_shards, fsdp_param_of

_Tensors = torch.Tensor | Iterable[torch.Tensor]


@functools.cache
def install() -> None:
    patches.wrap(patches.CLIPPING, _total_norm, _clip)


def _listed(tensors: _Tensors) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _are_ours(tensors: list[torch.Tensor]) -> bool:
    """Whether some are shards or their gradients, and each has values of its own."""
    if torch.compiler.is_compiling() or not (dtensors := [each for each in tensors if isinstance(each, DTensor)]):
        return False
    if any(placement.is_partial() for placements in {each.placements for each in dtensors} for placement in placements):
        return False
    ids = set(map(id, dtensors))
    return any(map(fsdp_param_of, dtensors)) or any(
        shard.is_leaf and id(shard.grad) in ids for _, shard in all_shards()
    )


def _total_norm(
    stock: Callable[..., Any], tensors: _Tensors, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> torch.Tensor:
    tensors = _listed(tensors)
    if not ((_are_ours(tensors) or _need_exact_norm(tensors)) and float(norm_type) > 0):
        return stock(tensors, norm_type, *args, **kwargs)  # type: ignore[no-any-return]
    meshes = list(dict.fromkeys(each.device_mesh for each in tensors if isinstance(each, DTensor)))
    device = device_of(meshes[0]) if meshes else tensors[0].device
    if meshes:
        _check_copies(tensors, meshes, device)
    norm = native.gradient_norm(_describe(tensors, device), float(norm_type), device)
    dtype = functools.reduce(torch.promote_types, {each.dtype.to_real() for each in tensors})
    # The norm of that one number is itself. This applies the other arguments.
    norm = stock([norm.to(tensors[0].device, kwargs.get("dtype") or dtype)], torch.inf, *args, **kwargs)
    return make_dtensor(norm, make_spec(meshes[0], [Replicate()] * meshes[0].ndim, (), norm.dtype)) if meshes else norm


def _need_exact_norm(tensors: list[torch.Tensor]) -> bool:
    """With microbatches, one process that shards nothing has the same bits too."""
    if torch.compiler.is_compiling() or not tensors or not native.takes_norms_exactly():
        return False
    return all(type(each) is torch.Tensor and each.is_cpu and not each.requires_grad for each in tensors)


def _describe(tensors: list[torch.Tensor], device: torch.device) -> list[native.SpreadGradients]:
    alike: dict[object, list[torch.Tensor]] = {}
    for each in tensors:
        alike.setdefault((each.device_mesh, each.placements) if isinstance(each, DTensor) else None, []).append(each)
    return [
        native.SpreadGradients(
            engine_groups(cutting_groups(private.spec(same[0])), device) if key else [],
            [plain_values(local_of(each)) for each in same],
        )
        for key, same in alike.items()
    ]


def _check_copies(tensors: list[torch.Tensor], meshes: list[DeviceMesh], device: torch.device) -> None:
    """A plain tensor, or one on a part of the ranks, is counted once. So the other ranks must have the same bits.

    A rank without such a tensor takes part too, as its expert may have gone unused.
    """
    spanning = _spanning(meshes)
    rest = [each for each in tensors if not (isinstance(each, DTensor) and each.device_mesh in spanning)]
    native.check_copies(
        _describe(rest, device),
        engine_groups((group for mesh in spanning[:1] or meshes for group in mesh.get_all_groups()), device),
        device,
        "shoal: the norm of the gradients is not known, because a plain tensor, or one on a part of the mesh, differs "
        "between ranks. Before sharding, make experts parts of one DTensor, and copies a DTensor with Replicate().",
    )


def _spanning(meshes: list[DeviceMesh]) -> list[DeviceMesh]:
    """Those that have all the ranks that any has."""
    if len(meshes) == 1:
        return meshes
    everyone = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
    return [mesh for mesh in meshes if mesh.size() == len(everyone)]


def _clip(
    stock: Callable[..., Any],
    parameters: _Tensors,
    max_norm: float,
    total_norm: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> None:
    parameters = _listed(parameters)
    gradients = [each.grad for each in parameters if each.grad is not None]
    if not _are_ours(gradients):
        stock(parameters, max_norm, total_norm, *args, **kwargs)
        return
    if isinstance(total_norm, DTensor):
        settled = all(each.is_replicate() for each in total_norm.placements)
        total_norm = local_of(total_norm) if settled else total_norm.full_tensor()
    stock([types.SimpleNamespace(grad=local_of(each)) for each in gradients], max_norm, total_norm, *args, **kwargs)
