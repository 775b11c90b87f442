"""Describes a job for a save."""

import json
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shoal._C import checkpoint as native
from shoal.checkpoint import _generators, _model, _optimizer, _overrides, _quantized_state
from shoal.checkpoint._hugging_face import _export, _initial_values, _origin, _versions
from shoal.checkpoint._hugging_face._skeleton import base_model
from shoal.checkpoint._values import document


def extra_document(extra: Mapping[str, Any]) -> native.Document:
    if not isinstance(extra, Mapping):
        raise TypeError(f"extra must be a dict, not a {type(extra).__name__}")
    return document(dict(extra), "extra")


def model_documents(
    model: nn.Module, optimizer: _optimizer.Optimizers, items: list[_model.ModelTensor]
) -> tuple[dict[str, native.Document], list[str]]:
    """What the state dicts hold beside tensors, and the names that the model's overrides add to its own."""
    documents = {}
    if modules := {name: module.get_extra_state() for name, module in _model.stateful_modules(model).items()}:
        # An export can write only what is attached.
        documents["modules"] = document(modules, "get_extra_state", live=True)
    if foreign := _overrides.foreign_entries(model, items):
        documents["state_dict"] = document(foreign, "the model's state_dict()")
    if origin := _origin.describe(model):
        documents["origin"] = document(origin, "the generation config")
    if codes := _quantized_state.codes(_optimizer.listed(optimizer), items):
        documents[_quantized_state.DOCUMENT] = document(codes, "the optimizer's quantized state")
    return documents, list(foreign)


def _trained(items: list[_model.ModelTensor], optimizers: list[Optimizer]) -> list[_model.ModelTensor]:
    stepped = {id(each) for one in optimizers for group in one.param_groups for each in group["params"]}
    return [item for item in items if item.tensor.requires_grad and (not optimizers or id(item.tensor) in stepped)]


@_model.collector_paused()
def describe(
    model: nn.Module,
    optimizer: _optimizer.Optimizers,
    extra: Mapping[str, Any] | None,
    trainable_only: bool,
    more: Mapping[str, native.Document] | None = None,
) -> native.JobState:
    model = _model.unwrap(model)
    _versions.warn_if_unsupported(model, base_model(model), *_optimizer.listed(optimizer))
    items = _model.model_tensors(model)
    documents, foreign = model_documents(model, optimizer, items)
    documents |= {**_generators.documents(), **(more or {})}
    if extra is not None:
        documents["extra"] = extra_document(extra)

    export = _export.plan(model, items, foreign, _trained(items, _optimizer.listed(optimizer)))
    if export.plan is not None:
        documents["export"] = native.Document(json.dumps(export.plan), [])
    if export.config is not None and not trainable_only:
        documents["config"] = native.Document(export.config, [])

    optimizers = [_optimizer.describe(one, items, with_values=True) for one in _optimizer.listed(optimizer)]
    state = native.JobState([item.describe() for item in items], optimizers, documents, _model.accelerator_of(items))
    if trainable_only:
        # No published file could give these back.
        state.leave_out_frozen(export.adapter_names | _initial_values.initialised_names(model))
    return state
