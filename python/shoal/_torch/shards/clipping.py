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
from shoal.fsdp._dtensors import cutting_groups, local_of, make_dtensor, make_spec
from shoal.fsdp._mesh import all_reduce_max, device_of
from shoal.fsdp._parameters import all_shards, managed_of
from shoal.fsdp._wrappers import plain_values

_Tensors = torch.Tensor | Iterable[torch.Tensor]
# Local tensors, with the groups whose ranks hold the other elements.
_Set = tuple[list[Any], list[torch.Tensor]]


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
    return any(map(managed_of, dtensors)) or any(shard.is_leaf and id(shard.grad) in ids for _, shard in all_shards())


def _total_norm(
    stock: Callable[..., Any], tensors: _Tensors, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> torch.Tensor:
    tensors = _listed(tensors)
    if not (_are_ours(tensors) and float(norm_type) > 0):
        return stock(tensors, norm_type, *args, **kwargs)  # type: ignore[no-any-return]
    meshes = list(dict.fromkeys(each.device_mesh for each in tensors if isinstance(each, DTensor)))
    mesh, sets = meshes[0], _by_cutting_groups(tensors)
    _check_copies(tensors, meshes)
    norm = native.gradient_norm(sets, float(norm_type), device_of(mesh))
    dtype = functools.reduce(torch.promote_types, {each.dtype.to_real() for each in tensors})
    # The norm of that one number is itself. This applies the other arguments.
    norm = stock([norm.to(tensors[0].device, kwargs.get("dtype") or dtype)], torch.inf, *args, **kwargs)
    return make_dtensor(norm, make_spec(mesh, [Replicate()] * mesh.ndim, (), norm.dtype))


def _by_cutting_groups(tensors: list[torch.Tensor]) -> list[_Set]:
    sets: dict[object, _Set] = {None: ([], [])}
    for each in tensors:
        key = (each.device_mesh, each.placements) if isinstance(each, DTensor) else None
        if key not in sets:
            groups = cutting_groups(private.spec(each))
            sets[key] = next((same for same in sets.values() if same[0] == groups), (groups, []))
        sets[key][1].append(local_of(each))
    return list({id(each): each for each in sets.values()}.values())


def _check_copies(tensors: list[torch.Tensor], meshes: list[DeviceMesh]) -> None:
    """A plain tensor, or one on a part of the ranks, is counted once. So the other ranks must have the same bits.

    A rank without such a tensor takes part too, as its expert may have gone unused.
    """
    spanning, device = _spanning(meshes), device_of(meshes[0])
    total = torch.zeros((), dtype=torch.int64, device=device)
    rest = [each for each in tensors if not (isinstance(each, DTensor) and each.device_mesh in spanning)]
    for groups, parts in _by_cutting_groups(rest):
        if parts:
            total += native.spread_digest(groups, [plain_values(each) for each in parts], device)
    bounds = torch.stack([total, -total])
    for mesh in spanning[:1] or meshes:
        all_reduce_max(bounds, mesh, "compare the gradients that count as copies")
    private.assert_async(
        bounds.sum() == 0,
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
