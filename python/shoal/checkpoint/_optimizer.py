"""A torch.optim optimizer's settings and state."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shoal._C import checkpoint as native
from shoal.checkpoint._model import Held, local
from shoal.checkpoint._values import decode, encode

_NOT_SETTINGS = ("params", "param_names")
# For a parameter with no dimensions, only the name tells these from state that goes with its one element.
_SCALAR_STATE = ("step", "mu_product", "eta", "mu")


def describe(optimizer: Optimizer, held: list[Held], *, with_values: bool) -> native.OptimizerState:
    tensors: list[torch.Tensor] = []
    groups, states = [], {}
    positions = {id(item.tensor): index for index, item in enumerate(held)}
    for number, group in enumerate(optimizer.param_groups):
        indices = [_position(parameter, positions) for parameter in group["params"]]
        settings = {key: value for key, value in group.items() if with_values and key not in _NOT_SETTINGS}
        groups.append(native.ParameterGroup(indices, encode(settings, tensors, f"param_groups[{number}]")))
        for index in indices:
            if with_values and held[index].tensor in optimizer.state:
                states[index] = _describe_state(optimizer.state[held[index].tensor], held[index], tensors)
    stock = [kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim.")]
    name = (stock[0] if stock[0] is not Optimizer else type(optimizer)).__name__
    return native.OptimizerState(name, groups, states, tensors)


def prepare(optimizer: Optimizer, loaded: native.OptimizerState, held: list[Held]) -> Callable[[], None]:
    """Decodes what was loaded. The optimizer changes only when the result is called."""
    tensors = loaded.tensors
    all_settings = [decode(group.settings, tensors) for group in loaded.groups]
    step_on_device: set[int] = set()
    for group, settings in zip(optimizer.param_groups, all_settings, strict=True):
        for key, value in settings.items():
            if isinstance(value, torch.Tensor) and isinstance(group.get(key), torch.Tensor):
                settings[key] = value.to(group[key].device)
        if any({**group, **settings}.get(key) for key in ("fused", "capturable")):
            step_on_device.update(map(id, group["params"]))

    states: dict[torch.Tensor, Any] = defaultdict(dict)
    for index, saved in loaded.states.items():
        item = held[index]
        state = states[item.tensor]
        for key, value in decode(saved.values, tensors).items():
            stays = not isinstance(value, torch.Tensor) or (key == "step" and id(item.tensor) not in step_on_device)
            state[key] = value if stays else _place_whole(value, key, item)
        state.update((key, _like_parameter(shard, item.tensor)) for key, shard in saved.elementwise.items())

    def install() -> None:
        for group, settings in zip(optimizer.param_groups, all_settings, strict=True):
            group.update(settings)
        # As in load_state_dict, this lets the optimizer turn a step that C++ saved as an integer into a tensor.
        optimizer.__setstate__({"state": states, "param_groups": optimizer.param_groups})

    return install


def _position(parameter: torch.Tensor, positions: dict[int, int]) -> int:
    if id(parameter) not in positions:
        raise ValueError(
            f"the optimizer steps a tensor of the shape {list(parameter.shape)} that is not a parameter of the model. "
            "Build the optimizer after fully_shard, and pass a module that holds all of its parameters"
        )
    return positions[id(parameter)]


def _describe_state(state: dict[str, Any], item: Held, tensors: list[torch.Tensor]) -> native.ParameterState:
    placements = getattr(item.tensor, "placements", None)
    elementwise, values = {}, {}
    for key, value in state.items():
        name = f"the optimizer's {key} for {item.name}"
        if not isinstance(value, torch.Tensor) or (value.dim() == 0 and key in _SCALAR_STATE):
            values[key] = value
        elif value.shape == item.tensor.shape and getattr(value, "placements", None) == placements:
            elementwise[key] = local(value, name)
        elif isinstance(value, DTensor) or (item.is_flat and value.dim() > 0):
            raise ValueError(f"{name} is not sharded like that parameter, so it cannot be saved")
        else:
            values[key] = value
    return native.ParameterState(elementwise, encode(values, tensors, f"optimizer.state[{item.name}]"))


def _like_parameter(shard: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    if not isinstance(parameter, DTensor):
        return shard
    wrapped = DTensor.from_local(
        shard, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )
    # from_local moves a shard to the mesh's device, which is not where an offloaded one belongs.
    return wrapped.to(shard.device)


def _place_whole(value: torch.Tensor, key: str, item: Held) -> torch.Tensor:
    if value.dim() > 0 and item.is_flat:
        raise ValueError(f"the optimizer's {key} for {item.name} does not fit a flat parameter; use use_orig_params")
    return value.to(item.tensor.device)
