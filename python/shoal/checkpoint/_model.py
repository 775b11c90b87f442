"""A module's tensors, and the ranges of them that this rank holds."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shoal._C import checkpoint as native
from shoal.fsdp._checkpointing import allocate_shards, shards

# What torch.compile and activation checkpointing put into names. A checkpoint does not depend on either.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


@dataclass
class Held:
    """A parameter or buffer as the model and the optimizer know it."""

    tensor: torch.Tensor
    name: str
    parts: list[native.Part]
    is_parameter: bool
    is_flat: bool = False

    def describe(self) -> native.LocalTensor:
        synchronized = self.is_flat or isinstance(self.tensor, DTensor)
        return native.LocalTensor(local(self.tensor, self.name), self.parts, self.is_parameter, synchronized)


def unwrap(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def local(tensor: torch.Tensor, name: str) -> torch.Tensor:
    inner = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    if type(inner).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or nn.parameter.is_lazy(inner):
        raise TypeError(f"{name} is a {type(inner).__name__}; a checkpoint holds only plain tensors and DTensors")
    return inner.detach().requires_grad_(tensor.requires_grad)


def held_tensors(model: nn.Module) -> list[Held]:
    held = []
    for shard in shards(model):
        pieces = shard.pieces
        parts = [native.Part([_clean(name) for name in p.names], p.shape, p.start, p.count, p.offset) for p in pieces]
        is_flat = len(pieces) > 1 or tuple(pieces[0].shape) != shard.parameter.shape
        held.append(Held(shard.parameter, _clean(pieces[0].names[0]), parts, True, is_flat))

    managed = {id(item.tensor) for item in held}
    others: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for prefix, module in _modules(model):
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and id(tensor) not in managed and key not in module._non_persistent_buffers_set:
                others.setdefault(id(tensor), (tensor, []))[1].append(prefix + key)
    for tensor, names in others.values():
        count = local(tensor, names[0]).numel()
        part = native.Part(names, tensor.shape, _first_element(tensor, names[0]), count, 0)
        held.append(Held(tensor, names[0], [part], isinstance(tensor, nn.Parameter)))
    return held


def accelerator_of(held: list[Held]) -> torch.device | None:
    """Where the model computes, if not on the CPU. Offloaded shards lie on the CPU, but their mesh tells."""
    for item in held:
        kind = item.tensor.device_mesh.device_type if isinstance(item.tensor, DTensor) else item.tensor.device.type
        if kind == item.tensor.device.type and kind not in ("cpu", "meta"):
            return item.tensor.device
        if kind not in ("cpu", "meta"):
            return torch.device(kind, torch.accelerator.current_device_index())
    return None


def stateful_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that have get_extra_state."""
    return {
        prefix.removesuffix("."): module
        for prefix, module in _modules(model)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def pretrained_config(model: nn.Module, held: list[Held]) -> str | None:
    """For a Hugging Face model, the config.json that describes it as it is now."""
    config: Any = getattr(model, "config", None)
    if not hasattr(model, "save_pretrained") or not hasattr(config, "to_json_string"):
        return None
    fields = json.loads(config.to_json_string())
    fields["architectures"] = [next(kind.__name__ for kind in type(model).__mro__ if "FSDP" not in kind.__name__)]
    dtypes = [item.tensor.dtype for item in held if item.tensor.is_floating_point()]
    if dtypes:
        fields["torch_dtype" if "torch_dtype" in fields else "dtype"] = str(dtypes[0]).removeprefix("torch.")
    return json.dumps(fields, indent=2) + "\n"


def allocate(model: nn.Module) -> None:
    """Gives memory to whatever is on the meta device, and values to the buffers that no file will fill."""
    held = held_tensors(model)
    device = accelerator_of(held) or torch.device("cpu")
    for prefix, module in _modules(model):
        _compute_buffers(model, prefix, module, device)
    allocate_shards(model)
    for item in held_tensors(model):
        if item.tensor.is_meta:
            empty = torch.empty_like(item.tensor, device=device)
            if item.is_parameter:
                empty = nn.Parameter(empty, item.tensor.requires_grad)
            empty.__dict__.update(item.tensor.__dict__)
            # Swapping keeps ties, and keeps the parameter that an optimizer may already hold.
            torch.utils.swap_tensors(item.tensor, empty)


def _compute_buffers(model: nn.Module, prefix: str, module: nn.Module, device: torch.device) -> None:
    """Buffers that are not persistent, such as rotary frequencies, can only come from the module's own initialiser."""
    blanks = {
        key: torch.zeros_like(buffer, device=device)
        for key, buffer in module._buffers.items()
        if key in module._non_persistent_buffers_set and buffer is not None and buffer.is_meta
    }
    if not blanks:
        return
    originals = dict(module._buffers)
    versions = {key: blank._version for key, blank in blanks.items()}
    module._buffers.update(blanks)
    ancestors = [owner for path, owner in _modules(model) if prefix.startswith(path)]
    pretrained: list[Any] = [owner for owner in ancestors if hasattr(owner, "_init_weights")]
    with torch.no_grad():
        if pretrained:
            pretrained[-1]._init_weights(module)
        elif callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    for key, blank in blanks.items():
        now = module._buffers[key]
        if now is None or now.is_meta or (now is blank and blank._version == versions[key]):
            module._buffers.update(originals)
            raise ValueError(
                f"the buffer {prefix}{key} is on the meta device and is not persistent, so nothing gives it a value. "
                "Make it on a real device, or fill it in its module's reset_parameters()"
            )


def _clean(name: str) -> str:
    return ".".join(step for step in name.split(".") if step not in _WRAPPERS)


def _modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules(remove_duplicate=False):
        yield (f"{cleaned}." if (cleaned := _clean(name)) else ""), module


def _first_element(tensor: torch.Tensor, name: str) -> int:
    if not isinstance(tensor, DTensor):
        return 0
    mesh = tensor.device_mesh
    first, rows = 0, tensor.shape[0] if tensor.dim() else 1
    for dimension, placement in enumerate(tensor.placements):
        if type(placement) is Shard and placement.dim == 0:
            chunk = -(-rows // mesh.size(dimension))
            skipped = min(rows, chunk * mesh.get_local_rank(dimension))
            first, rows = first + skipped, min(chunk, rows - skipped)
        elif not isinstance(placement, Replicate):
            raise ValueError(
                f"{name} is placed as {tensor.placements}, but a checkpoint holds only Shard(0) and Replicate(). "
                "Use torch.distributed.checkpoint for this model"
            )
    return first * tensor.shape[1:].numel()
