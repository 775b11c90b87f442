"""Has a random fill act on a shard as it does on the whole parameter.

On the CPU, DTensor lets each rank draw its part from its own generator, so with one seed all parts are the same.
"""

import functools
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shoal._torch import private
from shoal._torch.dtensors import keep_own_region, make_dtensor, region_of, take_region
from shoal._torch.patches import handle, leave_to_dtensor
from shoal._torch.private import tree_leaves
from shoal._torch.unfilled import RANDOM_FILLS
from shoal.fsdp._parameters import all_shards, is_real, shards_like, share_memory

_RANDOM_LIKES = ("rand_like", "randint_like", "randn_like")


@functools.cache
def install() -> None:
    for name in (*RANDOM_FILLS, *_RANDOM_LIKES):
        packet = getattr(torch.ops.aten, name)
        for overload in (getattr(packet, each) for each in packet.overloads() if "out" not in each):
            handle(overload, _draw)


def _draw(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    target, *rest = args
    is_alone = not any(isinstance(each, torch.Tensor) for each in tree_leaves((rest, kwargs)))
    if not (is_alone and is_real(target) and target.device_mesh.device_type == "cpu" and _stands_for_weight(target)):
        return leave_to_dtensor(op, args, kwargs)
    like = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype, device="meta")
    whole = op(torch.empty_like(like, device="cpu"), *rest, **kwargs)
    if not private.schema(op).is_mutable:
        return make_dtensor(take_region(whole, region_of(private.spec(target))), private.spec(target))
    keep_own_region(whole, target)
    return target


def _stands_for_weight(tensor: DTensor) -> bool:
    is_view = private.is_view(tensor)()
    return bool(shards_like(tensor)) or (is_view and any(share_memory(tensor, shard) for _, shard in all_shards()))
