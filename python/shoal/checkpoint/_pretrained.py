"""Loads published weights."""

import json
import os
import re
import warnings
from typing import Any

import torch
from torch import nn

from shoal._C import checkpoint as native
from shoal.checkpoint import _model, _overrides
from shoal.checkpoint._errors import CheckpointError
from shoal.checkpoint._hugging_face import _adapters, _hub, _initial_values, _origin, _rules, _versions
from shoal.checkpoint._hugging_face._skeleton import Skeleton, base_model
from shoal.checkpoint._loading import Loading

_ADVICE = "For a model with a new head, pass initialize_missing=True"


class PretrainedReport(list[str]):
    """The names of the files' tensors that the model has no place for.

    `initialized` names the model's tensors that the files did not give, and that were initialised instead.
    """

    def __init__(self, unused: list[str], initialized: list[str]) -> None:
        super().__init__(unused)
        self.initialized = initialized


def load(
    ranks: native.Ranks, name: str | os.PathLike[str], model: nn.Module, initialize_missing: bool
) -> PretrainedReport:
    base = base_model(_model.unwrap(model))
    _versions.warn_if_unsupported(_model.unwrap(model), base)
    by_rules = base is not None and _rules.are_installed()
    if initialize_missing and not by_rules:
        raise ValueError("initialize_missing needs a model of transformers 5 or later, which knows its initial values")
    path = _hub.locate(ranks, name, _rules.other_file_names(base))
    # All ranks initialise a tensor as rank 0 would.
    random_state = bytearray(ranks.broadcast(bytes(torch.get_rng_state().tolist())))
    loading = _Translating(model, path, initialize_missing, torch.frombuffer(random_state, dtype=torch.uint8))
    ranks.together(loading.look)
    if by_rules:
        advice = "" if initialize_missing or loading.is_adapter else _ADVICE
        return loading.report(native.load_weights(ranks, loading.paths, "", loading.translate, advice, loading.steps()))
    prefix = getattr(_model.unwrap(model), "base_model_prefix", "")
    return loading.report(native.load_weights(ranks, loading.paths, prefix and f"{prefix}.", None, "", loading.steps()))


class _Translating(Loading):
    """The steps of a load, with what Hugging Face's own would do beside copying."""

    def __init__(self, model: nn.Module, path: str, initialize_missing: bool, random_state: torch.Tensor) -> None:
        super().__init__(model)
        self.paths, self.is_adapter, self._has_adapter = [path], False, False
        self._path, self._initialize_missing, self._random_state = path, initialize_missing, random_state
        self._translation: _rules.Translation | None = None
        self._initial: dict[str, torch.Tensor] = {}
        self._generation: str | None = None

    def look(self) -> None:
        """Finds out what kind of folder it is."""
        self._model = _model.unwrap(self._given)
        base = base_model(self._model)
        self._has_adapter = _hub.has(self._path, _hub.ADAPTER_WEIGHTS)
        self.is_adapter = self._has_adapter and not _hub.holds_model(self._path)
        if self.is_adapter:
            _adapters.check_fit(self._model, self._path)
            self.paths = [os.path.join(self._path, _hub.ADAPTER_WEIGHTS)]
        elif base is not None:
            self.paths = _hub.weight_paths(self._path, base.config)
            self._generation = _origin.read_generation_config(self._path, base)
        if not self.is_adapter and (
            foreign := _overrides.foreign_entries(self._model, _model.model_tensors(self._model))
        ):
            raise CheckpointError(
                f"{next(iter(foreign))} is in the model's state_dict() but is no parameter or buffer, so "
                "load_pretrained cannot fill it. Load the weights before converting the model"
            )

    def translate(self, shapes: dict[str, list[int]], unconverted: bool) -> str:
        if self.is_adapter:
            recipes, others = _adapters.recipes_for_load(self._model, self._items, shapes)
            return json.dumps({"recipes": recipes, "excused": sorted(others)})

        skeleton = Skeleton(self._model, self._items, bare=True)
        translation = self._translation = _rules.translate(skeleton, shapes, unconverted, self._initialize_missing)
        with _initial_values.drawing_from(self._random_state):
            self._initial = _initial_values.compute(skeleton, translation.to_initialise)
            adapter_values, adapter_names = _adapters.initial_values(self._model, self._items, skeleton)
        self._initial |= adapter_values
        recipes = {name: recipe for key, recipe in translation.recipes.items() for name in skeleton.names[key]}
        return json.dumps({"recipes": recipes, "excused": sorted({*self._initial, *adapter_names})})

    def install(self) -> None:
        super().install()
        _initial_values.put(self._model, self._items, self._initial)
        if self._translation is not None:
            _origin.remember(self._model, self._translation.used_rules, self._generation)

    def report(self, unused: list[str]) -> PretrainedReport:
        translation = self._translation
        if translation is not None:
            unused = [name for name in unused if name not in translation.obsolete]
        else:
            obsolete: Any = getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ()
            unused = [name for name in unused if not any(re.search(pattern, name) for pattern in obsolete)]
        notes = [] if translation is None else list(translation.notes)
        if not self.is_adapter and self._has_adapter:
            notes.append(f"{self._path} also holds an adapter, which was not loaded")
        if unused:
            notes.append(f"the model has no place for {len(unused)} tensors of {self._path}, such as {unused[0]}")
        for note in notes:
            warnings.warn(note, stacklevel=4)
        return PretrainedReport(unused, [] if translation is None else translation.to_initialise)
