"""Moves and casts the buffers of a unit's modules, and gives them the first rank's values."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal.fsdp._mesh import Groups
from shoal.fsdp._parameters import managed_of
from shoal.fsdp._settings import Settings


def groups_of_buffers(module: nn.Module, default: Groups, settings: Settings) -> Groups | None:
    """The ranks that hold the same `module`. Experts differ between the ranks of their unit's mesh, so their buffers
    follow their parameters, and stay as they are if those are all ignored."""
    parameters = list(module.parameters())
    if parameters and all(each in settings.ignored_params for each in parameters):
        return None
    found = [managed.placing.groups for each in parameters if (managed := managed_of(each))]
    return found[0] if found and all(each.mesh == found[0].mesh for each in found) else default


def prepare_modules(modules: Sequence[nn.Module], default: Groups, settings: Settings) -> None:
    moved = {}
    for module in modules:
        # Dynamo reads these, and so does Hugging Face, to keep all ranks generating until the last has finished.
        module.__dict__.update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)
        groups = groups_of_buffers(module, default, settings) if module._buffers else None
        for key, buffer in module._buffers.items():
            if buffer is None or isinstance(buffer, DTensor):
                continue
            if buffer not in moved:
                device = None if buffer.is_meta else default.device
                moved[buffer] = buffer.to(device, settings.buffer_dtype if buffer.is_floating_point() else None)
                if groups is not None and device is not None and buffer.layout == torch.strided:
                    groups.core().broadcast_from_first(moved[buffer].detach())
            module._buffers[key] = moved[buffer]
