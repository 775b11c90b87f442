"""Makes torch's gradient norm, and so its clipping, cover shards on any meshes at once, in one collective for each."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.utils import clip_grad

from shoal._C import fsdp as native
from shoal._imports import rebind
from shoal.fsdp._dtensors import cutting_groups, local_of, make_dtensor, make_spec
from shoal.fsdp._mesh import all_reduce_max, device_of
from shoal.fsdp._parameters import all_shards, managed_of

_Tensors = torch.Tensor | Iterable[torch.Tensor]
_TOLERANCE = 1e-2


@functools.cache
def install() -> None:
    for name, ours in (("get_total_norm", _total_norm), ("clip_grads_with_norm_", _clip)):
        stock = getattr(clip_grad, f"_{name}")
        replacement = functools.update_wrapper(functools.partial(ours, stock), stock)
        setattr(clip_grad, f"_{name}", replacement)
        rebind(name, stock, replacement)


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
    mesh, widest, power = meshes[0], max(meshes, key=DeviceMesh.size), float(norm_type)
    narrow = {each for each in meshes if each.size() < widest.size()}
    parts: tuple[list[torch.Tensor], ...] = [], []
    for each in tensors:
        parts[getattr(each, "device_mesh", None) in narrow].append(each)
    norm = _norm_of(parts[0], power, mesh)
    if narrow:
        rest = _agree_on(_norm_of(parts[1], power, mesh), widest)
        norm = torch.linalg.vector_norm(torch.stack([norm, rest]), power)
    dtype = functools.reduce(torch.promote_types, {each.dtype.to_real() for each in tensors})
    # The norm of that one number is itself. This applies the other arguments.
    norm = stock([norm.to(tensors[0].device, kwargs.get("dtype") or dtype)], torch.inf, *args, **kwargs)
    return make_dtensor(norm, make_spec(mesh, [Replicate()] * mesh.ndim, (), norm.dtype))


def _norm_of(tensors: list[torch.Tensor], power: float, mesh: DeviceMesh) -> torch.Tensor:
    sets: dict[object, tuple[list[Any], list[torch.Tensor]]] = {None: ([], [])}
    for each in tensors:
        key = (each.device_mesh, each.placements) if isinstance(each, DTensor) else None
        if key not in sets:
            groups = cutting_groups(each._spec)  # type: ignore[attr-defined]
            sets[key] = next((same for same in sets.values() if same[0] == groups), (groups, []))
        sets[key][1].append(local_of(each))
    return native.gradient_norm(list({id(each): each for each in sets.values()}.values()), power, device_of(mesh))


def _agree_on(norm: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """A tensor on a part of the mesh is counted once, as if the other parts held copies. That had better be so."""
    bounds = torch.stack([norm, -norm])
    all_reduce_max(bounds, mesh, "compare the norm of the gradients")
    torch._assert_async(
        ~(bounds.sum() > _TOLERANCE * bounds[0]),
        "shoal: ranks got different norms of the gradients, because a parameter that lies on a part of the mesh "
        "differs between its parts. Make experts parts of one DTensor before sharding, and start copies from one seed.",
    )
    return bounds[0]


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
