"""Steps shards for Hugging Face's Adafactor, which Trainer uses. Its rule and its state differ from torch's."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.dtensors import Region, local_of, placed_like, region_of, take_region
from shoal._torch.shards.matrix_optimizers import describe

_Group = dict[str, Any]


def is_hugging_faces_adafactor(optimizer: torch.optim.Optimizer) -> bool:
    """Or a subclass with the same step."""
    kind = getattr(sys.modules.get("transformers.optimization"), "Adafactor", None)
    return kind is not None and inspect.unwrap(type(optimizer).step) is inspect.unwrap(kind.step)


def without_shards(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """What Hugging Face's Adafactor gets as `self` for one step. It has no `_init_group`, but reads its groups once."""

    def rest_of(group: _Group) -> _Group:
        shards = [each for each in group["params"] if isinstance(each, DTensor) and each.grad is not None]
        _step(optimizer, group, shards)
        torch.autograd.graph.increment_version(shards)
        return group | {"params": [each for each in group["params"] if not isinstance(each, DTensor)]}

    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), param_groups=map(rest_of, optimizer.param_groups))
    return stand_in


def _collapsed(region: Region, dim: int) -> Region:
    return [[(0, 1)] if index == dim % len(region) else runs for index, runs in enumerate(region)]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _direction(shard: DTensor, state: dict[str, Any]) -> torch.Tensor:
    gradient = _widened(placed_like(shard.grad, shard))
    if shard.dim() < 2:
        return local_of(state["exp_avg_sq"]).rsqrt().mul_(gradient)
    rows, columns = state["exp_avg_sq_row"].unsqueeze(-1), state["exp_avg_sq_col"].unsqueeze(-2)
    # Each factor may be as small as 1e-30, so their roots are multiplied, and not they.
    region, shares = region_of(private.spec(shard)), rows / rows.mean(-2, keepdim=True)
    by_rows = take_region(shares.rsqrt_(), _collapsed(region, -1))
    return (by_rows * take_region(columns.rsqrt(), _collapsed(region, -2))).mul_(gradient)


def _step(optimizer: Any, group: _Group, shards: Sequence[DTensor]) -> None:
    """With an optional momentum, and a floor that is added to each square."""
    states, floor, described = [optimizer.state[each] for each in shards], group["eps"][0], describe(shards)
    for shard, state, (own_size, *factors) in zip(shards, states, native.sums_of_squares(described), strict=True):
        state["step"] = state.get("step", 0) + 1
        state["RMS"] = own_size.div_(shard.numel()).sqrt_()
        weight, dtype = state["step"] ** group["decay_rate"], own_size.dtype
        for key, dim, factor in zip(("exp_avg_sq_row", "exp_avg_sq_col"), (-1, -2), factors, strict=False):
            mean = factor.squeeze(dim).div_(shard.shape[dim]).add_(floor)
            state[key] = state[key].to(mean).lerp_(mean, weight) if key in state else mean.mul_(weight)
        for key in ["exp_avg_sq"] * (not factors) + ["exp_avg"] * (group["beta1"] is not None):
            # A load casts the state to the dtype of its parameter.
            state[key] = state[key].to(dtype) if key in state else torch.zeros_like(shard, dtype=dtype)
        if not factors:
            local_of(state["exp_avg_sq"]).lerp_(placed_like(shard.grad, shard).to(dtype).square().add_(floor), weight)

    directions = map(_direction, shards, states)
    native.sum_over_shards(described, sizes := [[torch.linalg.vector_norm(each).square_()] for each in directions])
    for shard, state, (size,) in zip(shards, states, sizes, strict=True):
        rate, excess = optimizer._get_lr(group, state), size.div_(shard.numel()).sqrt_() / group["clip_threshold"]
        update = _direction(shard, state).mul_(rate / excess.clamp_(min=1))
        if group["beta1"] is not None:
            update = local_of(state["exp_avg"]).lerp_(update, 1 - group["beta1"])
        own = local_of(shard)
        own.copy_(_widened(own).mul_(1 - rate * group["weight_decay"]).sub_(update))
