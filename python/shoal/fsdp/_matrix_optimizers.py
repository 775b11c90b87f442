"""Hands shards to the engine's Muon and Adafactor, which need more of a matrix than one element at a time.

Each steps a group's DTensors just before the optimizer's own step comes to that group, which then finds only the rest.
"""

import contextvars
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal._torch import private
from shoal.fsdp._dtensors import Region, cuts_of, cutting_groups, local_of, region_of, take_region
from shoal.fsdp._mesh import device_of, is_lined_up, out_of_order

_Group = dict[str, Any]
_in_stock_step = contextvars.ContextVar("in_stock_step", default=False)


def stock_step(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Goes around the steps of torch's two classes, which a subclass's step may call."""
    if torch.compiler.is_compiling():
        return stock(*args, **kwargs)
    token = _in_stock_step.set(True)
    try:
        return stock(*args, **kwargs)
    finally:
        _in_stock_step.reset(token)


def step_shards(kind: Any, reference: Callable[[], Any], group: _Group, *lists: list[Any]) -> Any:
    optimizer = reference()
    # A subclass that lists its tensors in a step of its own has a rule of its own.
    if not (_in_stock_step.get() or inspect.unwrap(type(optimizer).step) is inspect.unwrap(kind.step)):
        return private.init_group(type(optimizer))(optimizer, group, *lists)
    step = muon if kind is torch.optim.Muon else adafactor
    shards = [each for each in group["params"] if isinstance(each, DTensor) and each.grad is not None]
    if any(each.is_complex() for each in shards):
        raise RuntimeError(f"shoal: {type(optimizer).__name__} does not step complex parameters")
    step(optimizer, group, shards)
    torch.autograd.graph.increment_version(shards)
    rest = [each for each in group["params"] if not isinstance(each, DTensor)]
    return private.init_group(type(optimizer))(optimizer, group | {"params": rest}, *lists)


def is_hugging_faces_adafactor(optimizer: torch.optim.Optimizer) -> bool:
    """Or a subclass with the same step."""
    kind = getattr(sys.modules.get("transformers.optimization"), "Adafactor", None)
    return kind is not None and inspect.unwrap(type(optimizer).step) is inspect.unwrap(kind.step)


def without_shards(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """What Hugging Face's Adafactor gets as `self` for one step. It has no `_init_group`, but reads its groups once."""

    def rest_of(group: _Group) -> _Group:
        shards = [each for each in group["params"] if isinstance(each, DTensor) and each.grad is not None]
        hugging_faces_adafactor(optimizer, group, shards)
        torch.autograd.graph.increment_version(shards)
        return group | {"params": [each for each in group["params"] if not isinstance(each, DTensor)]}

    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), param_groups=map(rest_of, optimizer.param_groups))
    return stand_in


def _gradient(shard: Any) -> torch.Tensor:
    if shard.grad.placements != shard.placements:
        return local_of(shard.grad.redistribute(placements=shard.placements))
    return local_of(shard.grad)


def _described(shards: Sequence[DTensor]) -> list[native.SteppedShard]:
    meshes = {mesh: (mesh.get_all_groups(), device_of(mesh)) for mesh in {each.device_mesh for each in shards}}
    return [
        native.SteppedShard(
            *meshes[each.device_mesh], each.shape, cuts_of(private.spec(each)), local_of(each), _gradient(each)
        )
        for each in shards
    ]


def _shard_state(state: dict[str, Any], key: str, shard: Any) -> torch.Tensor:
    if key not in state:
        state[key] = torch.zeros_like(shard, dtype=shard.grad.dtype)
    return local_of(state[key])


def muon(optimizer: Any, group: _Group, shards: Sequence[DTensor]) -> None:
    for mesh, cutting in dict.fromkeys(
        (each.device_mesh, cut) for each in shards for cut in cutting_groups(private.spec(each))
    ):
        if not is_lined_up(mesh, cutting, [each for each in mesh.get_all_groups() if each is not cutting]):
            raise out_of_order(mesh, "Muon cannot put a matrix together")
    momenta = [_shard_state(optimizer.state[each], "momentum_buffer", each) for each in shards]
    native.step_muon(_described(shards), momenta, group)


def _factor(state: dict[str, Any], key: str, shard: Any, dim: int) -> torch.Tensor:
    if isinstance(state.get(key), DTensor):  # A load shards a factor that has the shape of its matrix.
        state[key] = state[key].full_tensor()
    elif key not in state:
        shape = list(shard.shape)
        shape[dim] = 1
        state[key] = torch.zeros(shape, dtype=shard.grad.dtype, device=shard.device)
    # A copy in another dtype or on another device would take the update in its place.
    state[key] = factor = state[key].to(local_of(shard.grad))
    return factor  # type: ignore[no-any-return]


def adafactor(optimizer: Any, group: _Group, shards: Sequence[DTensor]) -> None:
    states = []
    for shard in shards:
        state = optimizer.state[shard]
        steps = state.setdefault("step", torch.zeros((), dtype=torch.float32, device="cpu"))
        if shard.dim() < 2:
            moments = [_shard_state(state, "variance", shard)]
        else:
            moments = [_factor(state, "row_var", shard, -1), _factor(state, "col_var", shard, -2)]
        states.append((int(steps), moments))
        steps.add_(1)
    native.step_adafactor(_described(shards), states, group)


def _collapsed(region: Region, dim: int) -> Region:
    return [[(0, 1)] if index == dim % len(region) else runs for index, runs in enumerate(region)]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _hugging_faces_direction(shard: DTensor, state: dict[str, Any]) -> torch.Tensor:
    gradient = _widened(_gradient(shard))
    if shard.dim() < 2:
        return local_of(state["exp_avg_sq"]).rsqrt().mul_(gradient)
    rows, columns = state["exp_avg_sq_row"].unsqueeze(-1), state["exp_avg_sq_col"].unsqueeze(-2)
    # Each factor may be as small as 1e-30, so their roots are multiplied, and not they.
    region, shares = region_of(private.spec(shard)), rows / rows.mean(-2, keepdim=True)
    by_rows = take_region(shares.rsqrt_(), _collapsed(region, -1))
    return (by_rows * take_region(columns.rsqrt(), _collapsed(region, -2))).mul_(gradient)


def hugging_faces_adafactor(optimizer: Any, group: _Group, shards: Sequence[DTensor]) -> None:
    """The same sums, with its state and its rule: an optional momentum, and a floor that is added to each square."""
    states, floor, described = [optimizer.state[each] for each in shards], group["eps"][0], _described(shards)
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
            local_of(state["exp_avg_sq"]).lerp_(_gradient(shard).to(dtype).square().add_(floor), weight)

    directions = map(_hugging_faces_direction, shards, states)
    native.sum_over_shards(described, sizes := [[torch.linalg.vector_norm(each).square_()] for each in directions])
    for shard, state, (size,) in zip(shards, states, sizes, strict=True):
        rate, excess = optimizer._get_lr(group, state), size.div_(shard.numel()).sqrt_() / group["clip_threshold"]
        update = _hugging_faces_direction(shard, state).mul_(rate / excess.clamp_(min=1))
        if group["beta1"] is not None:
            update = local_of(state["exp_avg"]).lerp_(update, 1 - group["beta1"])
        own = local_of(shard)
        own.copy_(_widened(own).mul_(1 - rate * group["weight_decay"]).sub_(update))
