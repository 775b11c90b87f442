"""Hands a unit's parameters to the engine, and makes DTensors of the shards that it cuts from them."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import nn

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.dtensors import local_of, make_dtensor
from shoal._torch.wrappers import is_wrapper
from shoal.fsdp._parameters import FSDPParam, Slice
from shoal.fsdp._placing import plain_placing
from shoal.fsdp._settings import Settings
from shoal.integrations.codecs.encodings import cut_shard, first_copy


def describe_parameter(fsdp_param: FSDPParam) -> native.Parameter:
    """Finds the plain tensor that the engine takes over."""
    original, placing = cast(Any, fsdp_param.whole), fsdp_param.placing
    plain, wrapper = original, None
    if fsdp_param.codec:
        plain = torch.empty(placing.whole_shape, dtype=original.dtype, device="meta")
        fsdp_param.set_whole(plain.requires_grad_(original.requires_grad))
    elif placing.wrapped:
        plain, wrapper = private.local_tensor(original).detach().requires_grad_(original.requires_grad), original
        private.local_tensor.set(original, plain)
    return native.Parameter(
        name=fsdp_param.names[0],
        tensor=plain,
        wrapper=wrapper,
        keep_dtype=fsdp_param.keeps_dtype,
        flat_shard=fsdp_param.flat_shard,
        dim=placing.dim,
        groups=placing.groups.core,
        outer=placing.describe_outer(),
        codec=fsdp_param.codec,
    )


def make_shards(
    core: native.Unit, originals: Mapping[torch.Tensor, FSDPParam], settings: Settings, top: nn.Module
) -> list[FSDPParam]:
    """Flat shards become parameters of `top`."""
    tensors, parameters, shards = list(originals), list(originals.values()), []
    for index, (local, described) in enumerate(core.shards()):
        slices = [Slice(parameters[parameter], *extent) for parameter, *extent in described]
        shard = slices[0].parameter
        original, attributes = tensors[shard.index], {}
        if not settings.use_orig_params:
            placing = plain_placing(shard.placing.groups, torch.Size([core.flat_numel(index)]), local.dtype)
            shard = FSDPParam(f"_flat_param_{index}", None, placing)
            shard.join(slices[0].parameter.owner, index)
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


def _cut_subclass(original: torch.Tensor, fsdp_param: FSDPParam, settings: Settings) -> torch.Tensor:
    whole, placing = local_of(original), fsdp_param.placing
    if not whole.is_meta:
        whole = whole.detach().to(placing.groups.device)
    shard = cut_shard(first_copy(fsdp_param.names[0], whole, placing), placing)
    return shard.to("cpu") if settings.offloads and not shard.is_meta else shard
