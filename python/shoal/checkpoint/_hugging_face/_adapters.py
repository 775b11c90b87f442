"""PEFT's adapters: their files, and their first values."""

import copy
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shoal.checkpoint._errors import CheckpointError
from shoal.checkpoint._hugging_face import _hub, _initial_values
from shoal.checkpoint._hugging_face._hub import ADAPTER_CONFIG
from shoal.checkpoint._hugging_face._skeleton import Skeleton, base_model, is_instance, is_peft
from shoal.checkpoint._hugging_face._tracer import Recipe, Tracer, source
from shoal.checkpoint._model import ModelTensor, original_class

# What an adapter's weights mean depends on these, and their shapes do not show it.
_SCALING = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora")


def configs_of(model: Any) -> dict[str, Any]:
    """Each adapter's configuration, by name. transformers can also attach adapters to a model itself."""
    return dict(model.peft_config) if is_peft(model) or vars(model).get("_hf_peft_config_loaded") else {}


def published_tensors(
    model: nn.Module, items: list[ModelTensor], adapter: str, *, with_embeddings: bool = False
) -> dict[str, tuple[torch.dtype, Recipe]]:
    """The tensors that save_pretrained would write, by their names in its file."""
    from peft import get_peft_model_state_dict

    skeleton, tracer = Skeleton(model, items), Tracer()
    for name, tensor in skeleton.tensors.items():
        tracer.watch(tensor, source(name, tensor.shape))
    configs = {name: copy.copy(config) for name, config in configs_of(model).items()}
    config = configs[adapter]
    with_embeddings = with_embeddings or _has_new_vocabulary(model, config)
    # Given the base model's name, PEFT would ask the Hub about it in every save.
    config.base_model_name_or_path = None
    if config.is_prompt_learning:
        # These two would only look their own table up.
        config.inference_mode |= config.peft_type == "PROMPT_TUNING" or not getattr(config, "prefix_projection", True)
    for module in skeleton.root.modules():
        vars(module).update({key: configs for key in ("peft_config", "_peft_config") if key in vars(module)})
    with warnings.catch_warnings(), tracer.tracing():
        warnings.simplefilter("ignore")
        state = get_peft_model_state_dict(
            skeleton.root, dict(skeleton.tensors), adapter, save_embedding_layers=with_embeddings or "auto"
        )
    prefix = "" if is_peft(model) else "base_model.model."
    return {prefix + name: (tensor.dtype, tracer.recipe_of(tensor)) for name, tensor in state.items()}


def config_text(model: Any, adapter: str) -> str:
    config = copy.copy(configs_of(model)[adapter])
    config.inference_mode = True
    base = model.get_base_model() if is_peft(model) else model
    config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path") or None
    kind = original_class(base)
    mapping = None if config.task_type else {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder, auto_mapping_dict=mapping)
        fields = json.loads(Path(folder, ADAPTER_CONFIG).read_bytes())
    # Each process orders a set in its own way, and equal documents are stored only once.
    fields.update(
        {key: sorted(value) for key, value in vars(config).items() if isinstance(value, set) and key in fields}
    )
    return json.dumps(fields, indent=2) + "\n"


def initial_values(
    model: nn.Module, items: list[ModelTensor], base: Skeleton
) -> tuple[dict[str, torch.Tensor], set[str]]:
    """For a load of the base model: values for the adapters' tensors on the meta device, and the names of all."""
    configs = configs_of(model)
    if not configs:
        return {}, set()
    for name, config in configs.items():
        is_plain = config.peft_type == "LORA" and not config.use_dora and not config.trainable_token_indices
        if not is_plain or config.init_lora_weights not in (True, "gaussian"):
            raise CheckpointError(
                f"the adapter {name!r} is not plain LoRA, so its first values may depend on the weights that are about "
                "to be replaced. Load the weights first, then add the adapter, then shard"
            )
    of_base = {name for names in base.names.values() for name in names}
    own = {name: item for item in items for name in item.names() if name not in of_base}
    skeleton = Skeleton(model, items)

    def initialise() -> None:
        for module in skeleton.root.modules():
            if is_instance(module, "peft.tuners.lora.layer", "LoraLayer"):
                for name, config in configs.items():
                    module.reset_lora_parameters(name, config.init_lora_weights)

    blank = [name for name, item in own.items() if item.tensor.is_meta]
    return _initial_values.compute(skeleton, blank, initialise), set(own)


def check_fit(model: nn.Module, folder: str) -> None:
    if not configs_of(model) or base_model(model) is None:
        raise CheckpointError(f"{folder} holds an adapter; add one like it with get_peft_model before sharding")
    try:
        theirs = json.loads(_hub.read(folder, ADAPTER_CONFIG))
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"cannot read {folder}/{ADAPTER_CONFIG}: {error}", CheckpointError.Kind.DAMAGED
        ) from error
    ours = json.loads(config_text(model, _active(model)))
    for key in _SCALING:
        if key in theirs and (theirs[key] or None) != (ours.get(key) or None):
            raise CheckpointError(
                f"the adapter in {folder} has {key}={theirs[key]}, but the model's has {ours.get(key)}"
            )


def recipes_for_load(
    model: nn.Module, items: list[ModelTensor], shapes: dict[str, list[int]]
) -> tuple[dict[str, Recipe], set[str]]:
    """How an adapter's file fills the active adapter, and the names of the tensors that it need not hold."""
    required = {recipe.get("source") for _, recipe in published_tensors(model, items, _active(model)).values()}
    if None in required:
        raise CheckpointError("PEFT converts this kind of adapter as it loads it, so use PeftModel.from_pretrained")
    possible = published_tensors(model, items, _active(model), with_embeddings=True)
    recipes = {recipe["source"]: source(key, shapes[key]) for key, (_, recipe) in possible.items() if key in shapes}
    others = {part.names[0]: item for item in items for part in item.slices if required.isdisjoint(part.names)}
    if blank := [name for name, item in others.items() if item.tensor.is_meta]:
        raise CheckpointError(f"{blank[0]} has no values yet; load the base model before its adapter")
    return recipes, set(others)


def _active(model: Any) -> str:
    active = model.active_adapters if is_peft(model) else model.active_adapters()
    if len(active) != 1:
        raise CheckpointError(f"the adapters {active} are all active; choose the one to load with set_adapter")
    return str(active[0])


def _has_new_vocabulary(model: nn.Module, adapter_config: Any) -> bool:
    base, name = base_model(model), adapter_config.base_model_name_or_path
    if base is None or not name or not hasattr(base.config, "vocab_size"):
        return False
    try:
        published = type(base.config).from_pretrained(name, local_files_only=True)
    except (OSError, ValueError):
        return False
    return bool(published.vocab_size != base.config.vocab_size)
