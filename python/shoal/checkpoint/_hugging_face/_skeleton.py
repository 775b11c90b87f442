"""A *skeleton* is a model again, unsharded and on the meta device, for library code that knows nothing of shards."""

import sys
from typing import Any

import torch
from torch import nn

from shoal._torch import private
from shoal.checkpoint._model import ModelTensor, named_modules, original_class, without_wrappers


def is_instance(value: object, module: str, kind: str) -> bool:
    """No object has a class that was never imported, so this imports nothing."""
    found = getattr(sys.modules.get(module), kind, None)
    return found is not None and isinstance(value, found)


def is_pretrained(module: nn.Module) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_peft(module: nn.Module) -> bool:
    return is_instance(module, "peft.peft_model", "PeftModel")


def base_model(model: Any) -> Any:
    """The model of transformers that `model` is or adapts, or None."""
    inner = without_wrappers(model.get_base_model()) if is_peft(model) else model
    return inner if is_pretrained(inner) else None


def base_layer(module: Any) -> Any:
    """The layer that an adapter's wrapper took the place of."""
    if is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer"):
        return base_layer(without_wrappers(module.base_layer))
    if is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        return base_layer(without_wrappers(module.original_module))
    return module


class Skeleton:
    """With `bare`, it is that of the base model, without any adapter.

    Attributes:
        root: The module.
        places: Where each parameter and buffer is, by its name in `root`.
        tensors: The same tensors, but for the buffers that are not persistent.
        names: The model's names that each stands for. An adapter may add a copy to train.
    """

    def __init__(self, model: nn.Module, items: list[ModelTensor], *, bare: bool = False) -> None:
        self.places: dict[str, tuple[nn.Module, str]] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.names: dict[str, list[str]] = {}
        self._bare = bare
        self._made: dict[nn.Module, nn.Module] = {}
        self._blanks: dict[str, torch.Tensor] = {}
        for item in items:
            wholes = [(part.names, part.shape) for part in item.slices]
            for names, shape in [(item.subclass_names, item.tensor.shape)] if item.subclass_names else wholes:
                blank = torch.empty(shape, dtype=item.tensor.dtype, device="meta")
                blank = nn.Parameter(blank, item.tensor.requires_grad) if item.is_parameter else blank
                self._blanks.update(dict.fromkeys(names, blank))
        top = base_model(model) if bare else model
        self.root: Any = self._copy(top, "", [_path_to(top, model)])
        if is_pretrained(self.root):
            # post_init makes these, and a model written for an older transformers may not call it.
            vars(self.root).setdefault("all_tied_weights_keys", {})
            for name in ("on_save", "on_load_missing", "on_load_unexpected"):
                attribute = f"_keys_to_ignore_{name}"
                setattr(self.root, attribute, set(getattr(self.root, attribute, None) or ()))

    def _copy(self, module: Any, prefix: str, model_prefixes: list[str]) -> Any:
        module = without_wrappers(module)
        if self._bare and (inner := base_layer(module)) is not module:
            copies = [f"modules_to_save.{name}." for name in private.children(module).get("modules_to_save", ())]
            paths = [_path_to(inner, module), *copies]
            return self._copy(inner, prefix, [start + path for start in model_prefixes for path in paths])

        twin: Any = self._made.get(module)
        if twin is None:
            twin = self._made[module] = object.__new__(original_class(module))
            nn.Module.__init__(twin)
            vars(twin).update(vars(module) | vars(twin))
            private.transient_buffers.set(twin, set(private.transient_buffers(module)))
        for tensors, twins in (
            (private.parameters(module), private.parameters(twin)),
            (private.buffers(module), private.buffers(twin)),
        ):
            for key, tensor in tensors.items():
                if (blank := self._blanks.get(model_prefixes[0] + key)) is not None:
                    twins[key] = self.tensors[prefix + key] = blank
                elif tensor is None:
                    twins[key] = None
                    continue
                elif key in private.transient_buffers(module):
                    twins[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                else:
                    continue  # A flat shard, whose parameters have blanks of their own.
                self.places[prefix + key] = (twin, key)
                self.names[prefix + key] = [start + key for start in model_prefixes]
        for name, child in private.children(module).items():
            paths = [f"{start}{name}." for start in model_prefixes]
            private.children(twin)[name] = None if child is None else self._copy(child, f"{prefix}{name}.", paths)
        return twin


def _path_to(inner: nn.Module, outer: nn.Module) -> str:
    return next(prefix for prefix, module in named_modules(outer) if module is inner)
