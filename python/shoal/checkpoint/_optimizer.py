"""An optimizer's settings and state: all that its state_dict() holds, under the names of the parameters."""

import contextlib
import functools
import json
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shoal._C import checkpoint as native
from shoal._torch import private
from shoal._torch.dtensors import local_of, make_dtensor
from shoal._torch.wrappers import inner_tensors
from shoal.checkpoint import _quantized_state, _sharded
from shoal.checkpoint._chunks import has_chunks
from shoal.checkpoint._errors import CheckpointError
from shoal.checkpoint._model import ModelTensor, local
from shoal.checkpoint._values import Attachments, decoder, encode

Optimizers = Optimizer | Sequence[Optimizer] | None

_NOT_SETTINGS = ("params", "param_names")
# For a parameter with no dimensions, only the name tells these from state that goes with its one element.
_SCALAR_STATE = ("step", "mu_product", "eta", "mu")


def listed(optimizer: Optimizers) -> list[Optimizer]:
    optimizers = [] if optimizer is None else list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    for one in optimizers:
        if not isinstance(one, Optimizer):
            raise TypeError(f"the optimizer must be a torch.optim.Optimizer, not a {type(one).__name__}")
    return optimizers


def is_plain(optimizer: Optimizer) -> bool:
    """Whether its groups and its parameters' state are all that it has, and are kept as they are."""
    has_more = _divides_parameters(optimizer) or _has_own_rules(optimizer) or _quantized_state.quantizer_in(optimizer)
    return not has_more and all(
        isinstance(key, torch.Tensor) and not any(map(has_chunks, state.values()))
        for key, state in optimizer.state.items()
    )


def keeps_factors_whole(optimizer: Optimizer) -> bool:
    """Beside its shards, Shoal's step for Adafactor keeps plain tensors that are the same on all ranks."""
    return "Adafactor" in (_kind(optimizer), *(kind.__name__ for kind in type(optimizer).__mro__))


def is_scalar_state(key: str, dimensions: int) -> bool:
    return dimensions == 0 and key in _SCALAR_STATE


def settings_in(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def placed_like(settings: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    tensors = (key for key in settings if isinstance(settings[key], torch.Tensor) and torch.is_tensor(group.get(key)))
    return settings | {key: settings[key].to(group[key].device) for key in tensors}


def describe(
    optimizer: Optimizer, items: list[ModelTensor], *, with_values: bool, live: bool = False
) -> native.OptimizerState:
    """With `live`, even a parameter's step count is referred to and not copied, so the description follows it."""
    positions = {id(item.tensor): index for index, item in enumerate(items)}
    members = [[position_of(parameter, positions) for parameter in group["params"]] for group in optimizer.param_groups]
    settings: list[Any] = [{} for _ in members]
    by_parameter: dict[torch.Tensor, Any] = {}
    rest: dict[str, Any] = {}
    if with_values:
        settings, by_parameter, rest = _contents(optimizer)

    attached = Attachments()
    groups, states = [], {}
    quantizes = _quantized_state.quantizer_in(optimizer) is not None
    has_factors = keeps_factors_whole(optimizer)
    for number, (indices, group) in enumerate(zip(members, settings, strict=True)):
        text = json.dumps(encode(settings_in(group), attached, f"param_groups[{number}]"))
        groups.append(native.ParameterGroup(indices, text))
        for index in indices:
            if items[index].tensor in by_parameter:
                state = by_parameter[items[index].tensor]
                states[index] = _describe_state(state, items[index], attached, quantizes, has_factors, live)
    name = type(optimizer).__name__
    rest_text = json.dumps(encode(rest, attached, f"the state_dict() of {name}"))

    described = native.OptimizerState(name if "whole" in rest else _kind(optimizer), groups, states, attached.tensors)
    described.rest, described.wrapper, described.shards = rest_text, name, attached.shards
    if _divides_parameters(optimizer):
        described.share = {positions[id(parameter)] for parameter in _parameters(_keeper(optimizer))}
    return described


def prepare(
    optimizer: Optimizer,
    loaded: native.OptimizerState,
    items: list[ModelTensor],
    codes: Callable[[str], Any],
    placer: _sharded.Placer,
    owner: str,
) -> Callable[[], None]:
    """Decodes what was loaded, with the `codes` of quantized state. The optimizer changes when the result is called."""
    decode = decoder(tensors := loaded.tensors, sharded=functools.partial(placer.value, owner))
    rest = decode(loaded.rest)
    if "whole" in rest:
        return lambda: load_state_dict(optimizer, rest["whole"])

    all_settings = [decode(group.settings) for group in loaded.groups]
    step_on_device: set[int] = set()
    for group, settings in zip(optimizer.param_groups, all_settings, strict=True):
        settings.update(placed_like(settings, group))
        if any({**group, **settings}.get(key) for key in ("fused", "capturable")):
            step_on_device.update(map(id, group["params"]))

    states: dict[torch.Tensor, Any] = {}
    quantizer = _quantized_state.quantizer_in(optimizer)
    decode_state = _StateDecoder(optimizer, tensors, placer, owner)
    for index, saved in loaded.states.items():
        item = items[index]
        state = states[item.tensor] = {}
        for key, value in decode_state(saved.values, item).items():
            stays = not isinstance(value, torch.Tensor) or (key == "step" and id(item.tensor) not in step_on_device)
            state[key] = value if stays or _sharded.is_sharded(value) else _place_whole(value, key, item)
        for key, shard in saved.elementwise.items():
            if quantizer and _quantized_state.is_moment(key):
                state[key] = _quantized_state.quantized(quantizer, item, key, shard, codes(f"{item.name}/{key}"))
            else:
                state[key] = like_parameter(shard, item)

    def install_directly() -> None:
        keeper = _keeper(optimizer)
        for groups in (optimizer.param_groups, keeper.param_groups):
            for group, settings in zip(groups, all_settings, strict=True):
                group.update(settings)
        # In place, since a wrapper may hold the same dict.
        keeper.state.clear()
        keeper.state.update(states | rest.get("state", {}))
        # As in load_state_dict, this lets the optimizer turn a step that C++ saved as an integer into a tensor.
        keeper.__setstate__({"state": keeper.state, "param_groups": keeper.param_groups})

    def install_by_its_own_rules() -> None:
        numbers = {parameter: number for number, parameter in enumerate(_parameters(optimizer))}
        groups = [
            {**group, **settings, "params": [numbers[parameter] for parameter in group["params"]]}
            for group, settings in zip(optimizer.param_groups, all_settings, strict=True)
        ]
        state = {numbers[parameter]: state for parameter, state in states.items()} | rest.get("state", {})
        load_state_dict(optimizer, {"state": state, "param_groups": groups, **rest.get("beside", {})})

    return install_by_its_own_rules if _has_own_rules(optimizer) else install_directly


def _contents(optimizer: Optimizer) -> tuple[list[Any], dict[torch.Tensor, Any], dict[str, Any]]:
    """Each group's settings, each parameter's state, and the rest."""
    beside = {}
    if _has_own_rules(optimizer):
        whole = optimizer.state_dict()
        numbered = _numbered_parameters(whole, optimizer)
        if numbered is None:
            return [{} for _ in optimizer.param_groups], {}, {"whole": whole}
        settings = whole["param_groups"]
        state = {numbered.get(key, key): value for key, value in whole["state"].items()}
        beside = {key: value for key, value in whole.items() if key not in ("state", "param_groups")}
    else:
        settings, state = optimizer.param_groups, _keeper(optimizer).state
    by_parameter = {key: value for key, value in state.items() if isinstance(key, torch.Tensor)}
    rest = {
        "state": {key: value for key, value in state.items() if not isinstance(key, torch.Tensor)},
        "beside": beside,
    }
    return settings, by_parameter, {key: value for key, value in rest.items() if value}


def _numbered_parameters(whole: Any, optimizer: Optimizer) -> dict[int, torch.Tensor] | None:
    """What the numbers in a state dict stand for, or None if it is not laid out like torch's."""
    if not isinstance(whole, Mapping) or not isinstance(whole.get("state"), Mapping):
        return None
    groups = whole.get("param_groups")
    if not isinstance(groups, list) or not all(isinstance(group, Mapping) and "params" in group for group in groups):
        return None
    numbered = dict(enumerate(_parameters(optimizer)))
    numbers = [number if isinstance(number, int) else None for group in groups for number in group["params"]]
    fits = [len(group["params"]) for group in groups] == [len(group["params"]) for group in optimizer.param_groups]
    if not fits or numbers != list(numbered):
        return None
    return numbered if all(isinstance(whole["state"].get(number, {}), dict) for number in numbered) else None


def load_state_dict(optimizer: Optimizer, whole: dict[str, Any]) -> None:
    with getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)():
        optimizer.load_state_dict(whole)


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_own_rules(optimizer: Optimizer) -> bool:
    stock = _zero_class() if _divides_parameters(optimizer) else Optimizer
    overrides = any(
        name in vars(optimizer) or getattr(type(optimizer), name) is not getattr(stock, name)
        for name in ("state_dict", "load_state_dict")
    )
    has_own = overrides or any(vars(optimizer).get(hooks) for hooks in private.STATE_DICT_HOOKS)
    if has_own and stock is not Optimizer:
        raise ValueError("a checkpoint cannot hold what hooks or overrides add to a ZeroRedundancyOptimizer's state")
    return has_own


def _zero_class() -> Any:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return () if module is None else module.ZeroRedundancyOptimizer


def _divides_parameters(optimizer: Optimizer) -> bool:
    """ZeroRedundancyOptimizer's state_dict() needs all state on one rank, so a checkpoint reads each rank's share."""
    return isinstance(optimizer, _zero_class())


def _keeper(optimizer: Any) -> Any:
    """The optimizer that holds this rank's state."""
    if not _divides_parameters(optimizer):
        return optimizer
    if not isinstance(inner := getattr(optimizer, "optim", None), Optimizer):
        raise ValueError(
            "a ZeroRedundancyOptimizer with overlap_with_ddp keeps its state where a checkpoint cannot reach"
        )
    return inner


def _kind(optimizer: Optimizer) -> str:
    """The class whose arithmetic the state is for, so that a checkpoint does not depend on wrappers."""
    optimizer = _keeper(optimizer)
    for kind in type(optimizer).__mro__:
        if kind.__module__.startswith("torch.optim.") and kind is not Optimizer:
            return kind.__name__
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and _divides_parameters(inner):
            raise ValueError(f"pass the ZeroRedundancyOptimizer itself, not the {type(optimizer).__name__} around it")
        if isinstance(inner, Optimizer) and getattr(optimizer, "state", None) is inner.state:
            return _kind(inner)
    return type(optimizer).__name__


def position_of(parameter: torch.Tensor, positions: dict[int, int]) -> int:
    if id(parameter) not in positions:
        raise ValueError(
            f"the optimizer steps a tensor of the shape {list(parameter.shape)} that is not a parameter of the model. "
            "Build the optimizer after fully_shard, and pass a module that holds all of its parameters"
        )
    return positions[id(parameter)]


def _state_name(item: ModelTensor) -> str:
    return f"optimizer.state[{item.name}]"


def _describe_state(
    state: dict[Any, Any], item: ModelTensor, attached: Attachments, quantizes: bool, has_factors: bool, live: bool
) -> native.ParameterState:
    shape, placements = item.tensor.shape, getattr(item.tensor, "placements", None)
    elementwise, values = {}, {}
    for key, value in state.items():
        if (
            not isinstance(value, torch.Tensor)
            or not isinstance(key, str)
            or is_scalar_state(key, value.dim())
            or (has_chunks(value) and not item.chunks)
        ):
            values[key] = value
        elif value.shape == shape and getattr(value, "placements", None) == placements:
            is_moment = quantizes and _quantized_state.is_moment(key)
            elementwise[key] = _quantized_state.dequantized(value) if is_moment else _plain(value, item, key)
        elif item.is_flat and value.dim() > 0:
            raise ValueError(f"the optimizer's {key} for {item.name} is not sharded like it, so it cannot be saved")
        else:
            values[key] = value
    before = len(attached.tensors)
    encoded = encode(values, attached, _state_name(item), live=live, item=item)
    if not has_factors and (shapes := [each.shape for each in attached.tensors[before:] if each.dim() > 0]):
        if placements is None and not item.is_flat and not item.chunks:
            encoded = {"$whole": encoded}
        elif not _describe_the_whole(shapes, item):
            # Such a tensor may go with the elements that this rank holds, even if all ranks' happen to be equal.
            encoded = {"$local": [item.place(), encoded]}
    return native.ParameterState(elementwise, json.dumps(encoded))


def _describe_the_whole(shapes: list[torch.Size], item: ModelTensor) -> bool:
    """Whether state of these shapes plainly is not a shard's: all its sizes are the whole's, and none the shard's."""
    if item.is_flat or item.chunks:
        return False
    whole, own = item.tensor.shape, local_of(item.tensor).shape
    cut = [ours for ours, its in zip(own, whole, strict=True) if ours != its]
    if not cut:
        # As on one rank, where a shard's sizes cannot be told from the whole's.
        return 1 not in whole and all(shape.numel() == 1 for shape in shapes)
    sizes = {1, *whole, whole.numel()} - {*cut, own.numel()}
    return all(shape == whole or set(shape) <= sizes for shape in shapes)


class _StateDecoder:
    """Decodes the state of one parameter after another, and places what is not cut like that parameter."""

    _item: ModelTensor

    def __init__(self, optimizer: Optimizer, tensors: list[torch.Tensor], placer: _sharded.Placer, owner: str) -> None:
        self._present = getattr(_keeper(optimizer), "state", {})
        self._placer, self._owner = placer, owner
        # The decoder refers back to this object, and must not keep it and its tensors until a collection.
        own = weakref.proxy(self)
        self._decode = decoder(
            tensors,
            sharded=lambda entry: own._place(entry),
            local=lambda pair: own._require_place(*pair),
            whole=lambda values: own._spread(values),
        )

    def __call__(self, text: str, item: ModelTensor) -> Any:
        self._item = item
        return self._decode(text)

    def _place(self, entry: Any) -> torch.Tensor:
        item = self._item
        present = {f"{_state_name(item)}[{key!r}]": each for key, each in self._present.get(item.tensor, {}).items()}
        return self._placer.state(self._owner, entry, item, present)

    def _require_place(self, place: Any, values: Any) -> Any:
        if place != self._item.place():
            raise CheckpointError(
                f"the optimizer kept state for {self._item.name} in plain tensors of each rank's own, so it loads only "
                "into the layout that saved it. Load without an optimizer to get only the weights"
            )
        return values

    def _spread(self, values: Any) -> Any:
        parameter = self._item.tensor
        return _sharded.spread_like(values, parameter) if isinstance(parameter, DTensor) else values


def _plain(value: torch.Tensor, item: ModelTensor, key: str) -> torch.Tensor:
    if item.inner is None and type(own := local_of(value)) is torch.Tensor:
        return own.detach()
    name = f"the optimizer's {key} for {item.name}"
    if item.chunks:
        return item.chunks.packed(local(value, name))
    if item.inner is not None and item.inner.shape != local_of(item.tensor).shape:
        raise ValueError(f"{name} cannot be saved, because no inner tensor of that parameter has its shape")
    inner = inner_tensors(local_of(value))
    only = next(iter(inner.values()))
    return local(only if len(inner) == 1 and only.shape == local_of(value).shape else value, name)


def like_parameter(shard: torch.Tensor, item: ModelTensor) -> torch.Tensor:
    if item.chunks:
        item.chunks.unpack(shard, state := torch.zeros_like(item.tensor.detach(), dtype=shard.dtype))
        return item.chunks.mark(state)
    if not isinstance(parameter := item.tensor, DTensor):
        return shard
    return make_dtensor(shard, private.spec(parameter))


def _place_whole(value: torch.Tensor, key: str, item: ModelTensor) -> torch.Tensor:
    if value.dim() > 0 and item.is_flat:
        raise ValueError(f"the optimizer's {key} for {item.name} does not fit a flat parameter; use use_orig_params")
    return value.to(item.tensor.device)
