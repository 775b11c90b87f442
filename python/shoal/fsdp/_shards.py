"""Hands a unit's parameters to the engine, and makes DTensors of the shards that it cuts from them."""

from typing import Any, cast

import torch
from torch import nn

from shoal._C import fsdp as native
from shoal._torch import private
from shoal.fsdp._division import Entry
from shoal.fsdp._dtensors import local_of, make_dtensor
from shoal.fsdp._encodings import cut_shard
from shoal.fsdp._parameters import Managed, Slice
from shoal.fsdp._placing import plain_placing
from shoal.fsdp._settings import Settings
from shoal.fsdp._wrappers import inner_tensors, is_wrapper, skeleton_of


def describe_parameter(managed: Managed, entry: Entry) -> native.Parameter:
    """Finds the plain tensor that the engine takes over."""
    original, placing = cast(Any, managed.whole), entry.placing
    plain = original
    if entry.encoding:
        plain = torch.empty(placing.whole_shape, dtype=original.dtype, device="meta")
        managed.set_whole(plain.requires_grad_(original.requires_grad))
    elif placing.wrapped:
        plain = private.local_tensor(original).detach().requires_grad_(original.requires_grad)
        private.local_tensor.set(original, plain)
    return native.Parameter(
        managed.names[0],
        plain,
        keep_dtype=entry.keeps_dtype,
        flat_shard=entry.flat_shard,
        dim=placing.dim,
        adapts_gradient=placing.outer is not None,
        has_values=entry.encoding is None,
    )


def make_shards(
    owner: object, core: native.Unit, originals: dict[Managed, torch.Tensor], settings: Settings, top: nn.Module
) -> list[Managed]:
    """Flat shards become parameters of `top`."""
    by_name, shards = {managed.names[0]: managed for managed in originals}, []
    for index, (local, described) in enumerate(core.shards()):
        slices = [Slice(by_name[name], *extent) for name, *extent in described]
        shard = slices[0].parameter
        original, attributes = originals[shard], {}
        if not settings.use_orig_params:
            placing = plain_placing(shard.placing.groups, torch.Size([core.flat_numel(index)]), local.dtype)
            shard = Managed(owner, f"_flat_param_{index}", None, placing)
            shard.add_place(private.parameters(top), shard.names[0])
        elif original is shard.whole:
            attributes = original.__dict__
        own = _cut_subclass(original, shard, settings) if is_wrapper(local_of(original)) else local
        sharded = make_dtensor(own, shard.placing.spec)
        sharded.requires_grad_(original.requires_grad)
        if original.requires_grad and original.grad_dtype not in (original.dtype, local.dtype):
            sharded.grad_dtype = original.grad_dtype
        sharded.__dict__.update(attributes | private.PARAMETER_MARK)
        shard.set_sharded(sharded)
        shard.slices = slices
        shards.append(shard)
    return shards


def _cut_subclass(original: torch.Tensor, managed: Managed, settings: Settings) -> torch.Tensor:
    whole, placing = local_of(original), managed.placing
    if not whole.is_meta:
        whole = whole.detach().to(placing.groups.device)
    if (skeleton := skeleton_of(whole)) is not None:
        inner = inner_tensors(whole)
        own = {path: each.detach() for path, each in inner.items() if not is_wrapper(each)}
        names = [managed.names[0] + path for path in own]
        first = placing.groups.core().agree_on_copies(placing.groups.device, names, [*own.values()], True)
        if any(new is not old for new, old in zip(first, own.values(), strict=True)):
            whole = skeleton.fill(inner | dict(zip(own, first, strict=True)))
    shard = cut_shard(whole, placing)
    return shard.to("cpu") if settings.offloads and not shard.is_meta else shard
