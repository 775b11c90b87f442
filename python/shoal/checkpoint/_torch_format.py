"""Loads a folder that torch.distributed.checkpoint wrote.

The program that saved chose the keys, so the state dicts of the model and the optimizers are found by what they hold.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shoal._C import checkpoint as native
from shoal._C.checkpoint import ShardSlice
from shoal.checkpoint import _model, _optimizer, _overrides
from shoal.checkpoint._errors import CheckpointError
from shoal.checkpoint._loading import Loading
from shoal.checkpoint._model import ModelTensor
from shoal.checkpoint._torch_optimizer import SavedOptimizer, request_state_dicts
from shoal.checkpoint._torch_reader import Node, Path, Reader, Unsafe, nodes, safe
from shoal.checkpoint._torch_weights import find_weights

# A larger tensor beside the model and the optimizers is likely another model, which no rank should have to hold whole.
_LARGEST_EXTRA = 1 << 24


def load(ranks: native.Ranks, folder: str, model: nn.Module, optimizer: _optimizer.Optimizers) -> dict[str, Any]:
    loading = _TorchLoading(folder, model, optimizer)
    ranks.together(loading.match)
    # Ranks may hold different layers, so only all of them together tell what has no place.
    used = ranks.unite(loading.used_names)
    ranks.together(lambda: loading.read_all_but_model(used))
    ranks.together(loading.install)
    for problem in loading.problems() if ranks.leads else ():
        warnings.warn(problem, stacklevel=3)
    return loading.extra


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (" and more" if len(names) > 3 else "")


def _is_optimizer(node: Node) -> bool:
    return any(str(step).partition(".")[0] == "param_groups" for step in node)


class _TorchLoading(Loading):
    def __init__(self, folder: str, model: nn.Module, optimizer: _optimizer.Optimizers) -> None:
        super().__init__(model)
        self._folder, self._optimizer = folder, optimizer
        self.used_names: set[str] = set()
        self.extra: dict[str, Any] = {}
        self._left_out: list[str] = []

    def match(self) -> None:
        self._reader = Reader(self._folder)
        self._model = _model.unwrap(self._given)
        self._items = _model.model_tensors(self._model)
        self._model_path, self._weights = find_weights(self._reader, self._items)
        self._extra_states = {f"{name}._extra_state".lstrip("."): name for name in _model.stateful_modules(self._model)}
        problems = [f"{key} is not there" for key in self._extra_states if key not in self._weights]
        for item in self._items:
            for part in item.slices:
                self.used_names.update(part.names)
                problems += self._find_misfits(item, part)
        self.used_names.update(self._extra_states)
        self._refuse(problems)

    def read_all_but_model(self, used: set[str]) -> None:
        reader, optimizers = self._reader, _optimizer.listed(self._optimizer)
        saved = [(path, node) for path, node in nodes(reader.tree) if _is_optimizer(node)]
        # A model that was saved beside other things, and not under a key, has no bounds but its names.
        unused = [name for name in self._weights if name not in used and (self._model_path or "." in name)]
        _overrides.check_places(self._model, dict.fromkeys(unused))
        if any(item.tensor.is_meta for item in self._items):
            self.allocate()
            self._items = _model.model_tensors(self._model)

        entries = {name: reader.request_whole(self._weights[name]) for name in (*unused, *self._extra_states)}
        taken = {path for path, _ in saved} | {
            (*self._model_path, name) for name in self._raw_names(used | set(unused))
        }
        extra = reader.request_whole(self._rest(reader.tree, (), taken))
        sources = [SavedOptimizer(reader, node) for _, node in saved] if optimizers else []
        reader.read()
        self._entries = safe({name: get() for name, get in entries.items()})
        self.extra = self._without_unsafe(extra())
        dicts = request_state_dicts(self._folder, sources, optimizers, self._items)
        self._compare_ties()
        self._state_dicts = [get() for get in dicts]

    def install(self) -> None:
        for item in self._items:
            for part in item.slices:
                self._reader.request_part(self._keys_of(part)[0], part, item.values())
        try:
            self._reader.read()
        except CheckpointError as error:
            raise CheckpointError(f"{error}. The model is now partly loaded", error.kind) from None
        super().install()
        modules = _model.stateful_modules(self._model)
        for key, name in self._extra_states.items():
            modules[name].set_extra_state(self._entries.pop(key))
        _overrides.replay(self._model, self._items, self._entries)
        for optimizer, state_dict in zip(_optimizer.listed(self._optimizer), self._state_dicts, strict=True):
            _optimizer.load_state_dict(optimizer, state_dict)

    def problems(self) -> Iterator[str]:
        if names := _some(self._left_out):
            yield f"{self._folder} also holds {names}, which are sharded, large or pickled, and were not loaded"
        if names := _some(self._reader.renumbered):
            yield f"{self._folder} has all keys as text, and those of {names} were taken for integers"

    def _raw_names(self, names: set[str]) -> list[Any]:
        node = dict(nodes(self._reader.tree))[self._model_path]
        values = {id(self._weights[name]) for name in names & self._weights.keys()}
        return [step for step, each in node.items() if id(each) in values]

    def _keys_of(self, part: ShardSlice) -> list[str]:
        return [self._weights[name] for name in part.names if self._reader.tensor_at(self._weights.get(name))]

    def _find_misfits(self, item: ModelTensor, part: ShardSlice) -> Iterator[str]:
        if not self._keys_of(part):
            yield f"{part.names[0]} is not there"
        for stored in filter(None, map(self._reader.tensor_at, self._keys_of(part))):
            dtypes = stored.properties.dtype, item.values().dtype
            if stored.size != part.shape:
                yield f"{part.names[0]} has the shape {list(stored.size)} there but {list(part.shape)} in the model"
            elif dtypes[0] != dtypes[1] and not all(each.is_floating_point and each.itemsize > 1 for each in dtypes):
                yield f"{part.names[0]} has the dtype {dtypes[0]} there but {dtypes[1]} in the model"

    def _compare_ties(self) -> None:
        """Also serves the requests so far. The format has a tied weight once for each name."""
        ties = [(item, part) for item in self._items for part in item.slices if len(self._keys_of(part)) > 1]
        copies = [[torch.zeros_like(item.values()) for _ in self._keys_of(part)] for item, part in ties]
        for (_, part), tensors in zip(ties, copies, strict=True):
            for key, tensor in zip(self._keys_of(part), tensors, strict=True):
                self._reader.request_part(key, part, tensor)
        self._reader.read()
        self._refuse(
            [
                f"{' and '.join(part.names)} are tied in the model but separate there"
                for (_, part), (first, *others) in zip(ties, copies, strict=True)
                if not all(torch.allclose(first, other, 0, 0, equal_nan=True) for other in others)
            ]
        )

    def _refuse(self, problems: list[str]) -> None:
        if problems:
            more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
            raise CheckpointError(f"{self._folder} does not fit the model: {'; '.join(problems[:5])}{more}")

    def _rest(self, node: Node, path: Path, taken: set[Path]) -> Node:
        rest: Node = {}
        for step, each in node.items():
            stored = self._reader.tensor_at(each)
            if (*path, step) in taken or (path in taken and str(step).partition(".")[0] in ("state", "param_groups")):
                continue
            if isinstance(each, dict):
                rest |= {step: inner} if (inner := self._rest(each, (*path, step), taken)) else {}
            elif stored is not None and (len(stored.chunks) > 1 or stored.size.numel() > _LARGEST_EXTRA):
                self._left_out.append(each)
            else:
                rest[step] = each
        return rest

    def _without_unsafe(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._without_unsafe(each) for each in value]
        if isinstance(value, Unsafe):
            self._left_out.append(value)
            return None
        if type(value) is not dict:
            return value
        kept = {key: self._without_unsafe(each) for key, each in value.items()}
        return {key: each for key, each in kept.items() if not isinstance(value[key], Unsafe)}
