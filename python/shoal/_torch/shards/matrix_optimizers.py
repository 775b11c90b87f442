"""Hands shards to the engine's Muon and Adafactor, which need more of a matrix than one element at a time.

Each steps a group's DTensors just before the optimizer's own step comes to that group, which then finds only the rest.
"""

import contextvars
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.dtensors import cutting_groups, device_of, engine_spec, local_of, placed_like
from shoal.fsdp._mesh import is_lined_up, out_of_order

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


def describe(shards: Sequence[DTensor]) -> list[native.SteppedShard]:
    specs = {spec: (engine_spec(spec), device_of(spec.mesh)) for spec in set(map(private.spec, shards))}
    return [
        native.SteppedShard(*specs[private.spec(each)], local_of(each), placed_like(each.grad, each)) for each in shards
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
    native.step_muon(describe(shards), momenta, group)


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
    native.step_adafactor(describe(shards), states, group)
