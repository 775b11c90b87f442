"""What from_pretrained leaves on a model beside its weights: its settings for generation, and the rules it used.

A checkpoint carries both, so that a resumed job generates and exports like the one that loaded the published files.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from shoal.checkpoint._errors import CheckpointError
from shoal.checkpoint._hugging_face import _hub, _rules
from shoal.checkpoint._hugging_face._skeleton import Skeleton, base_model
from shoal.checkpoint._model import model_tensors

# An attribute of a model: the text of the generation config that Shoal gave it.
_GIVEN = "_shoal_generation_config"


def generation_text(model: Any) -> str | None:
    config = vars(model).get("generation_config")
    if config is None or not model.can_generate():
        return None
    fields = json.loads(config.to_json_string())
    fields.pop("compile_config", None)
    return json.dumps(fields, indent=2, sort_keys=True) + "\n"


def read_generation_config(path: str, model: Any) -> str | None:
    """Older models keep these settings in config.json."""
    if "generation_config" not in vars(model):
        return None
    folder, kind = _hub.folder_of(path), type(model.generation_config)
    for name, options in (("generation_config.json", {}), ("config.json", {"_from_model_config": True})):
        if _hub.has(folder, name):
            try:
                # transformers reads no URL.
                with tempfile.TemporaryDirectory() as copy:
                    Path(copy, name).write_bytes(_hub.read(folder, name))
                    return str(kind.from_pretrained(copy, config_file_name=name, **options).to_json_string())
            except (OSError, TypeError, ValueError) as error:
                raise CheckpointError(
                    f"cannot read the settings for generation in {folder}/{name}: {error}", CheckpointError.Kind.DAMAGED
                ) from error
    return None


def remember(model: nn.Module, rules: list[Any] | None, generation: str | None) -> None:
    base = base_model(model)
    if rules is not None:
        base._weight_conversions = rules
    if generation is not None and "generation_config" in vars(base) and not _has_users_settings(base):
        base.generation_config = type(base.generation_config).from_dict(json.loads(generation))
        vars(base)[_GIVEN] = generation_text(base)


def describe(model: nn.Module) -> dict[str, Any]:
    if (base := base_model(model)) is None:
        return {}
    rules = getattr(base, "_weight_conversions", None)
    try:
        generation = generation_text(base)
    except (TypeError, ValueError):
        generation = None  # The plan of the export records why.
    return {"generation": generation, "rules": None if rules is None else list(map(_signature, rules))}


def restore(model: nn.Module, origin: dict[str, Any]) -> None:
    if not origin or (base := base_model(model)) is None:
        return
    rules = None
    if origin["rules"] is not None and getattr(base, "_weight_conversions", None) is None and _rules.are_installed():
        known = _rules.rules_of(Skeleton(model, model_tensors(model), bare=True))
        rules = [rule for rule in known if _signature(rule) in origin["rules"]]
    remember(model, rules, origin["generation"])


def _has_users_settings(model: Any) -> bool:
    if generation_text(model) == vars(model).get(_GIVEN):
        return False
    kind = type(model.generation_config)
    try:
        default = kind.from_model_config(model.config)
    except NotImplementedError:
        default = kind()
    return bool(model.generation_config != default)


def _signature(rule: Any) -> str:
    return f"{getattr(rule, 'scope_prefix', None)}: {rule.source_patterns} -> {rule.target_patterns}"
