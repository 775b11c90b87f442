"""Works out at a save what save_pretrained would write, in the JSON of docs/checkpoint-format.md."""

import copy
import json
import tempfile
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shoal._C import checkpoint as native
from shoal.checkpoint import _overrides
from shoal.checkpoint._hugging_face import _adapters, _origin, _rules
from shoal.checkpoint._hugging_face._hub import ADAPTER_CONFIG
from shoal.checkpoint._hugging_face._skeleton import Skeleton, is_peft, is_pretrained
from shoal.checkpoint._hugging_face._tracer import Recipe, source_names
from shoal.checkpoint._model import ModelTensor, original_class

_Tensors = dict[str, tuple[torch.dtype, Recipe]]

# Tracing a model with thousands of experts takes seconds, and the result holds until its tensors or rules change.
_traced: weakref.WeakKeyDictionary[nn.Module, tuple[object, _Tensors]] = weakref.WeakKeyDictionary()


@dataclass
class Export:
    """Without a plan, an export has the model's tensors under their own names, and `config`."""

    plan: dict[str, Any] | None = None
    config: str | None = None
    # The model's tensors that adapters are made of.
    adapter_names: set[str] = field(default_factory=set)


def plan(model: nn.Module, items: list[ModelTensor], foreign: list[str], trained: list[ModelTensor]) -> Export:
    """A model that cannot be exported can still be saved, so the reason is kept for the export to give."""
    export = Export()
    try:
        if _adapters.configs_of(model):
            export.plan = {"bundles": _adapter_bundles(model, items, export.adapter_names)}
            _check_nothing_trained_beside(export.adapter_names, trained)
        elif foreign:
            raise ValueError(f"its state_dict() has entries that are no parameters or buffers, such as {foreign[0]}")
        elif renamed := _overrides.renamed_entries(model, items):
            raise ValueError(f"its state_dict() gives tensors other names than their own, such as {renamed[0]}")
        elif hasattr(model, "save_pretrained") and hasattr(getattr(model, "config", None), "to_json_string"):
            export.config = _config_text(model, model.config, items)
            if is_pretrained(model) and _rules.are_installed():
                export.plan = {"bundles": [_model_bundle(model, items)]}
    except Exception as error:
        export.plan = {
            "refusal": f"Shoal could not tell what files this {original_class(model).__name__} is published in: "
            f"{error}. Load the checkpoint in one process, and save the model by its own means"
        }
    return export


def _adapter_bundles(model: Any, items: list[ModelTensor], names: set[str]) -> list[dict[str, Any]]:
    bundles = []
    adapters = list(_adapters.configs_of(model)) if is_peft(model) else model.active_adapters()
    for adapter in adapters:
        tensors = _adapters.published_tensors(model, items, adapter)
        names.update(name for _, recipe in tensors.values() for name in source_names(recipe))
        folder = "" if adapter == "default" or not (is_peft(model) or len(adapters) > 1) else adapter
        bundles.append(_bundle(tensors, {ADAPTER_CONFIG: _adapters.config_text(model, adapter)}, folder, None))
    return bundles


def _check_nothing_trained_beside(adapter_names: set[str], trained: list[ModelTensor]) -> None:
    for item in trained:
        for part in item.slices:
            if adapter_names.isdisjoint(part.names):
                raise ValueError(
                    f"{part.names[0]} is trained, and an adapter's file has no place for it, as it would with "
                    "modules_to_save"
                )


def _model_bundle(model: Any, items: list[ModelTensor]) -> dict[str, Any]:
    config, files = copy.deepcopy(model.config), {}
    if model._auto_class is not None:
        files = _remote_code(original_class(model), config)
    files["config.json"] = _config_text(model, config, items)
    if (generation := _origin.generation_text(model)) is not None:
        files["generation_config.json"] = generation

    layout = [(part.names, part.shape, item.tensor.dtype) for item in items for part in item.slices]
    key = layout, getattr(model, "_weight_conversions", None), files["config.json"]
    if model not in _traced or _traced[model][0] != key:
        _traced[model] = key, _rules.published_tensors(Skeleton(model, items, bare=True))
    parameters = sum(torch.Size(part.shape).numel() for item in items if item.is_parameter for part in item.slices)
    return _bundle(_traced[model][1], files, "", parameters)


def _bundle(tensors: _Tensors, files: dict[str, str], folder: str, parameters: int | None) -> dict[str, Any]:
    listed = [{"name": name, "dtype": native.dtype_name(dtype), **recipe} for name, (dtype, recipe) in tensors.items()]
    return {
        "folder": folder,
        "adapter": parameters is None,
        "parameters": parameters or 0,
        "files": files,
        "tensors": listed,
    }


def _config_text(model: nn.Module, config: Any, items: list[ModelTensor]) -> str:
    fields = json.loads(config.to_json_string())
    fields.pop("transformers_weights", None)
    fields["architectures"] = [original_class(model).__name__]
    dtypes = [item.tensor.dtype for item in items if item.tensor.is_floating_point()]
    if dtypes:
        _set_dtype(fields, config, str(dtypes[0]).removeprefix("torch."))
    return json.dumps(fields, indent=2, sort_keys=True) + "\n"


def _set_dtype(fields: dict[str, Any], config: Any, dtype: str) -> None:
    fields["torch_dtype" if "torch_dtype" in fields else "dtype"] = dtype
    for name in getattr(config, "sub_configs", ()):
        if isinstance(fields.get(name), dict):
            _set_dtype(fields[name], getattr(config, name), dtype)


def _remote_code(kind: type[nn.Module], config: Any) -> dict[str, str]:
    """The source files of a model that is not part of transformers. The configuration gains the way to them."""
    from transformers.dynamic_module_utils import custom_object_save

    with tempfile.TemporaryDirectory() as folder:
        for owner in (object.__new__(kind), config):
            if owner._auto_class is not None:
                custom_object_save(owner, folder, config=config)
        return {path.name: path.read_text(encoding="utf-8") for path in Path(folder).iterdir()}
