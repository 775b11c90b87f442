"""An optimizer's state dict in a folder of torch.distributed.checkpoint."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shoal._torch.private import tree_leaves
from shoal.checkpoint import _optimizer, _sharded
from shoal.checkpoint._engine import clean
from shoal.checkpoint._errors import CheckpointError
from shoal.checkpoint._model import ModelTensor
from shoal.checkpoint._torch_reader import Node, Reader, safe

# The format does not name an optimizer's class. Of torch's classes with otherwise equal settings, these tell which.
_OWN_SETTINGS = ("amsgrad", "momentum_decay")
_OWN_STATE = {torch.optim.Adam: "exp_avg_sq", torch.optim.RAdam: "exp_avg_sq", torch.optim.Adamax: "exp_inf"}

StateDictGetter = Callable[[], dict[str, Any]]


def request_state_dicts(
    folder: str, sources: list["SavedOptimizer"], optimizers: list[Optimizer], items: list[ModelTensor]
) -> list[StateDictGetter]:
    """After the reader's next `read`, the results give what the optimizers' load_state_dict takes."""
    by_position = not all(source.names() for source in sources)
    # get_state_dict puts several optimizers into one dict.
    if len(sources) < len(optimizers) and (by_position or not sources):
        raise CheckpointError(
            f"{folder} holds {len(sources)} optimizers, but the load was given {len(optimizers)}; load without an "
            "optimizer to get only the weights"
        )
    stepped = [_names_in(optimizer, items) for optimizer in optimizers]
    if by_position and len(sources) == len(optimizers):
        chosen = sources
    else:
        chosen = [max(sources, key=lambda source: len(names & source.names())) for names in stepped]
    unstepped = {name for item in items for name in item.names()}.difference(*stepped)
    if dropped := [name for source in chosen for name in source.names_with_state() if name in unstepped]:
        raise CheckpointError(f"{dropped[0]} was saved with an optimizer's state, but no optimizer steps it now")
    return [source.request(optimizer, items) for source, optimizer in zip(chosen, optimizers, strict=True)]


def _names_in(optimizer: Optimizer, items: list[ModelTensor]) -> set[str]:
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return {name for item in items if id(item.tensor) in stepped for name in item.names()}


class SavedOptimizer:
    """Knows three layouts: get_state_dict's, which names the parameters, that flattened, and state_dict()'s."""

    def __init__(self, reader: Reader, node: Node) -> None:
        self._reader = reader
        self._states: dict[str, Node] = dict(node.get("state", {}))
        flat: dict[str, Node] = {}
        for step, each in node.items():
            kind, _, rest = str(step).partition(".")
            name, _, key = rest.rpartition(".")
            if name and kind in ("state", "param_groups"):
                (self._states if kind == "state" else flat).setdefault(name, {})[key] = each
        groups = {name: self._reader.request_whole(group) for name, group in flat.items()}
        listed = self._reader.request_whole(node.get("param_groups", {}))
        self._get_groups = lambda: listed() or [get() | {"params": [name]} for name, get in groups.items()]

    def names(self) -> set[str]:
        """None if it knows its parameters only by number."""
        return set(self._keys_by_name())

    def names_with_state(self) -> list[str]:
        return [name for name, key in self._keys_by_name().items() if self._states.get(key)]

    def _keys_by_name(self) -> dict[str, str]:
        """state_dict() numbers the parameters, and also has their names if the optimizer was given them."""
        keys = {}
        for group in self._get_groups():
            for key, given in itertools.zip_longest(group["params"], group.get("param_names", ())):
                if isinstance(name := key if isinstance(key, str) else given, str):
                    keys[clean(name)] = str(key)
        return keys

    def request(self, optimizer: Optimizer, items: list[ModelTensor]) -> StateDictGetter:
        saved_groups, keys = safe(self._get_groups()), self._keys_by_name()
        settings_of = {str(name): _optimizer.settings_in(group) for group in saved_groups for name in group["params"]}
        # The names that an optimizer was given need not be the model's.
        numbered = keys.keys().isdisjoint(_names_in(optimizer, items)) and not keys.keys() & settings_of.keys()
        sizes = [[len(group["params"]) for group in groups] for groups in (saved_groups, optimizer.param_groups)]
        if numbered and (sizes[0] != sizes[1] or any(item.is_flat for item in items)):
            raise CheckpointError(f"the optimizer was saved with groups of {sizes[0]} parameters, and has {sizes[1]}")
        positions = {id(item.tensor): index for index, item in enumerate(items)}
        self._spreads = not _optimizer.keeps_factors_whole(optimizer)
        groups: list[dict[str, Any]] = []
        states, counter = {}, itertools.count()
        for group in optimizer.param_groups:
            numbers, settings = [], []
            for parameter in group["params"]:
                item, number = items[_optimizer.position_of(parameter, positions)], next(counter)
                numbers.append(number)
                known = [[str(number)] if numbered else [keys[n] for n in p.names if n in keys] for p in item.slices]
                if not all(known):
                    if parameter.requires_grad:
                        raise CheckpointError(f"the optimizer steps {item.name} now, but did not when it was saved")
                    continue
                settings.append(settings_of[known[0][0]])
                saved = [self._states.get(names[0], {}) for names in known]
                self._check_state(optimizer, item, saved[0])
                states[number] = self._request_state(item, saved)
            _check_settings(optimizer, settings)
            groups.append({**group, **(settings[0] if settings else {}), "params": numbers})
        return lambda: {
            "state": {
                number: {key: safe(get()) for key, get in state.items()} for number, state in states.items() if state
            },
            "param_groups": groups,
        }

    def _check_state(self, optimizer: Optimizer, item: ModelTensor, saved: Node) -> None:
        for kind, key in _OWN_STATE.items():
            if saved and _is_stock(optimizer) and isinstance(optimizer, kind) and key not in saved:
                raise _other_class(f"has no {key}", optimizer)
        if not _is_stock(optimizer) or isinstance(optimizer, torch.optim.Adafactor | torch.optim.LBFGS):
            return
        for key, node in saved.items():
            stored = self._reader.tensor_at(node)
            if stored is not None and len(stored.size) > 0 and stored.size != item.slices[0].shape:
                raise CheckpointError(
                    f"the saved {key} for {item.name} has the shape {list(stored.size)}, and not that parameter's. "
                    "Give the optimizer its parameters in the order that it had when it was saved"
                )

    def _request_state(self, item: ModelTensor, saved: list[Node]) -> dict[str, Callable[[], Any]]:
        """`saved` has the state of each of its parts."""
        if any(each.keys() != saved[0].keys() for each in saved):
            raise CheckpointError(f"the parts of the flat shard of {item.name} were not stepped alike")
        state: dict[str, Callable[[], Any]] = {}
        for key, node in saved[0].items():
            stored = self._reader.tensor_at(node)
            if (
                stored is None
                or stored.size != item.slices[0].shape
                or _optimizer.is_scalar_state(key, len(stored.size))
            ):
                state[key] = self._request_other(item, key, [each[key] for each in saved])
                continue
            values = torch.zeros_like(item.values(), dtype=stored.properties.dtype)
            for part, each in zip(item.slices, saved, strict=True):
                self._reader.request_part(each[key], part, values)
            state[key] = functools.partial(_optimizer.like_parameter, values, item)
        return state

    def _request_other(self, item: ModelTensor, key: str, nodes: list[Any]) -> Callable[[], Any]:
        getters = [self._reader.request_whole(node) for node in nodes]

        def get() -> Any:
            value, *others = (each() for each in getters)
            is_array = any(torch.is_tensor(leaf) and leaf.dim() > 0 for leaf in tree_leaves(value))
            if item.is_flat and (is_array or any(other != value for other in others)):
                raise CheckpointError(f"the optimizer's {key} for {item.name} does not fit a flat shard")
            if is_array and isinstance(item.tensor, DTensor) and (self._spreads or not item.is_shoals):
                return _sharded.spread_like(value, item.tensor)
            return value

        return get


def _is_stock(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith(("torch.optim.", "shoal."))


def _other_class(sign: str, optimizer: Optimizer) -> CheckpointError:
    return CheckpointError(
        f"the saved optimizer {sign}, so it was no {type(optimizer).__name__}; load without an optimizer to get only "
        "the weights"
    )


def _check_settings(optimizer: Optimizer, settings: list[dict[str, Any]]) -> None:
    """Releases of torch add switches to a class, but no numbers."""
    needed = {key for key, value in optimizer.defaults.items() if not isinstance(value, bool | str | None)}
    if settings and (missing := needed - settings[0].keys()):
        raise _other_class(f"has no {min(missing)}", optimizer)
    for key in _OWN_SETTINGS if settings and _is_stock(optimizer) else ():
        if key in settings[0] and key not in optimizer.defaults:
            raise _other_class(f"has {key}", optimizer)
    if any(str(each) != str(settings[0]) for each in settings):
        raise CheckpointError("parameters that share a group of the optimizer now had different settings when saved")
