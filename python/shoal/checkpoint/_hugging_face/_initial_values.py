"""Values for the tensors that no file gives, from the model's own initialiser, run on a skeleton."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shoal._torch import private
from shoal._torch.dtensors import take_region
from shoal.checkpoint._hugging_face._skeleton import Skeleton, is_pretrained
from shoal.checkpoint._model import ModelTensor, accelerator_of, named_modules

# An attribute of a module: the keys of its tensors that Shoal initialised.
_MARK = "_shoal_initialised"


@contextlib.contextmanager
def drawing_from(random_state: torch.Tensor) -> Iterator[None]:
    """The job's own generator stays where it is."""
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(random_state)
        yield


def compute(
    skeleton: Skeleton, wanted: list[str], initialise: Callable[[], None] | None = None
) -> dict[str, torch.Tensor]:
    """The whole values of some of the skeleton's tensors, by their names in the model."""
    values = _try_to_compute(skeleton, wanted, initialise)
    if unfilled := [name for name in wanted if name not in values]:
        raise ValueError(
            f"the files do not give {unfilled[0]}, and neither does the model's initialiser. Give it values in "
            "_init_weights, or load a model without it"
        )
    return {name: value for key, value in values.items() for name in skeleton.names[key]}


def put(model: nn.Module, items: list[ModelTensor], values: dict[str, torch.Tensor]) -> None:
    """Copies this rank's part of each whole value into the model."""
    for item in items:
        for part in item.slices:
            if (whole := next((values[name] for name in part.names if name in values), None)) is None:
                continue
            target = item.values().detach()
            if part.region:
                target.copy_(take_region(whole, part.region).view(target.shape))
                continue
            elements = whole.detach().reshape(-1).narrow(0, part.first, part.count)
            if target.is_contiguous():
                target.view(-1).narrow(0, part.offset, part.count).copy_(elements)
            else:
                target.copy_(elements.view(target.shape))
    for prefix, module in named_modules(model):
        if keys := {key for key in private.parameters(module) if prefix + key in values}:
            vars(module)[_MARK] = keys


def initialised_names(model: nn.Module) -> set[str]:
    return {prefix + key for prefix, module in named_modules(model) for key in vars(module).get(_MARK, ())}


def fill_buffers(model: nn.Module, items: list[ModelTensor]) -> None:
    """Gives values to the Hugging Face buffers on the meta device that are not persistent, such as rotary tables."""
    blanks = {
        prefix + key: (module, key)
        for prefix, module in named_modules(model)
        for key in private.transient_buffers(module)
        if (buffer := private.buffers(module).get(key)) is not None and buffer.is_meta
    }
    if not blanks or not any(map(is_pretrained, model.modules())):
        return
    device = accelerator_of(items) or torch.device("cpu")
    with torch.random.fork_rng(devices=[]):
        values = _try_to_compute(Skeleton(model, items), list(blanks), None)
    for name, value in values.items():
        module, key = blanks[name]
        private.buffers(module)[key] = value.to(device)


def _try_to_compute(
    skeleton: Skeleton, wanted: list[str], initialise: Callable[[], None] | None
) -> dict[str, torch.Tensor]:
    """Only the wanted tensors get memory. Those that the initialiser leaves blank are not in the result."""
    if not wanted:
        return {}
    for tensor in skeleton.tensors.values():
        vars(tensor)["_is_hf_initialized"] = True
    blanks: dict[torch.Tensor, torch.Tensor] = {}
    for name in wanted:
        module, key = skeleton.places[name]
        if (old := getattr(module, key)).is_meta:
            setattr(module, key, blanks.setdefault(old, _blank_like(old)))
    versions = {blank: private.version(blank) for blank in blanks.values()}
    with torch.no_grad(), torch.device("cpu"):
        if initialise is None:
            _initialise(skeleton.root, None, {skeleton.places[name][0] for name in wanted})
        else:
            initialise()
    values = {name: getattr(*skeleton.places[name]) for name in wanted}
    return {name: value.detach() for name, value in values.items() if _is_filled(value, versions.get(value))}


def _initialise(module: nn.Module, model: Any, owners: set[nn.Module]) -> bool:
    """Children first, as transformers does, since a module may set the tensors of those inside it."""
    model = module if is_pretrained(module) else model
    below = [_initialise(child, model, owners) for child in module.children()]
    matters = module in owners or any(below)
    if matters and model is not None:
        model._init_weights(module)
        # In older releases only the constructor of a speech encoder fills its mask, in this way.
        if (
            (mask := private.parameters(module).get("masked_spec_embed")) is not None
            and not mask.is_meta
            and mask.isnan().all()
        ):
            mask.uniform_()
    return matters


def _blank_like(tensor: torch.Tensor) -> torch.Tensor:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    blank = torch.full(tensor.shape, torch.nan if is_inexact else 0, dtype=tensor.dtype, device="cpu")
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank


def _is_filled(value: torch.Tensor, blank_version: int | None) -> bool:
    if value.is_meta:
        return False
    if value.is_floating_point() or value.is_complex():
        return not value.isnan().any()
    return private.version(value) != blank_version or value.numel() == 0 or bool(value.any())
