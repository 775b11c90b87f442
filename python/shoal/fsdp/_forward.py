"""Brackets the calls of a unit's modules for the engine."""

from collections.abc import Callable
from typing import Any

import torch

from shoal._C import fsdp as native
from shoal._torch.untraced import untraced
from shoal.fsdp._casts import cast, map_tensors
from shoal.fsdp._model import Model, model_of
from shoal.fsdp._unit import Unit

# Each is told of a unit's first module and its arguments, before the unit is called. It may remove itself.
before_calls: list[Callable[[torch.nn.Module, tuple[Any, ...]], None]] = []


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def run_forward(unit: Unit, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Unlike module hooks, this encloses the user's hooks, and sees KeyboardInterrupt."""
    if unit.core.is_summoned():
        return function(*args, **kwargs)
    if before_calls:
        _announce(unit, (*args, *kwargs.values()))
    model: Model = unit.model  # type: ignore[assignment]
    is_root = unit is model.units[0]
    core = model.core if model.is_ready else _start(model)
    if unit.casts_inputs:
        args, kwargs = _cast_inputs(unit, args, kwargs)
    core.enter(unit.core)
    unit.open_calls += 1
    try:
        output = function(*args, **kwargs)
        if is_root:
            output = _copy_weights(core, output)
    except BaseException:
        core.leave(unit.core, True)
        raise
    finally:
        unit.open_calls -= 1
    core.leave(unit.core, False)
    if is_root or unit.has_guests:
        _show_guests(model)
    return output if unit.settings.mp_policy.output_dtype is None else _cast_output(unit, output)


@untraced
def _announce(unit: Unit, arguments: tuple[Any, ...]) -> None:
    for action in before_calls.copy():
        action(unit.modules[0], arguments)


@untraced
def _start(model: Model) -> native.Model:
    return model.start()


@untraced
def _show_guests(model: Model) -> None:
    """`functional_call` hands its caller what the places hold when it ends, which must be what it put there."""
    for unit in model.units:
        if unit.has_guests:
            unit.put_shards_back()


@untraced
def _cast_inputs(unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    policy = unit.settings.mp_policy
    device = unit.groups.device if unit is model_of(unit).units[0] and unit.groups.device.type != "cpu" else None
    return cast((args, kwargs), policy.param_dtype if policy.cast_forward_inputs else None, device)


@untraced
def _copy_weights(core: native.Model, output: Any) -> Any:
    """A model may return a weight, for a fused loss, but weights have no data once the pass is over."""
    return map_tensors(output, lambda tensor: tensor.clone() if core.is_weight(tensor) else tensor)


@untraced
def _cast_output(unit: Unit, output: Any) -> Any:
    return cast(output, unit.settings.mp_policy.output_dtype)
