"""Moves and casts the buffers of a unit's modules, and settles what happens where they differ between ranks."""

from collections.abc import Container, Iterable, Mapping, Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal._torch import private
from shoal.fsdp._mesh import Groups
from shoal.fsdp._parameters import FSDPParam, fsdp_param_of, is_dense
from shoal.fsdp._settings import Settings


def agree_on_buffers(
    modules: Iterable[tuple[str, nn.Module]],
    default: Groups,
    new: Mapping[torch.Tensor, FSDPParam],
    settings: Settings,
    chosen: Container[tuple[nn.Module, str]] | None = None,
) -> None:
    """A collective, unless each rank keeps its own. `modules` come with their prefixes.

    Experts differ between the ranks of their unit's mesh. So a module's buffers are compared over the ranks that have
    its parameters, of which some may be `new`, and not at all if those are ignored.
    """
    if settings.sync_buffers is False:
        return
    by_mesh: dict[object, tuple[Groups, list[tuple[str, nn.Module, str]]]] = {default.mesh: (default, [])}
    for prefix, module in modules:
        keys = [key for key, each in private.buffers(module).items() if each is not None and is_dense(each)]
        parameters = list(module.parameters()) if keys else []
        if keys and not (parameters and settings.ignored_params.issuperset(parameters)):
            found = [
                fsdp_param.placing.groups for each in parameters if (fsdp_param := new.get(each) or fsdp_param_of(each))
            ]
            groups = found[0] if found and all(each.mesh == found[0].mesh for each in found) else default
            by_mesh.setdefault(groups.mesh, (groups, []))[1].extend((prefix + key, module, key) for key in keys)
    for groups, places in by_mesh.values():
        unique = {private.buffers(module)[key]: (name, module, key) for name, module, key in places}
        names = [name for name, _, _ in unique.values()]
        flags = None if chosen is None else [(module, key) in chosen for _, module, key in unique.values()]
        agreed = native.agree_on_copies(
            [*unique], names, groups.core, groups.device, bool(settings.sync_buffers), flags
        )
        replacements = dict(zip(unique, agreed, strict=True))
        for _, module, key in places:
            private.buffers(module)[key] = replacements.get(old := private.buffers(module)[key], old)


def prepare_modules(modules: Sequence[nn.Module], device: torch.device, settings: Settings) -> None:
    moved = {}
    for module in modules:
        vars(module).update(private.SHARDED_MODULE_MARKS)
        for key, buffer in private.buffers(module).items():
            if buffer is None or isinstance(buffer, DTensor):
                continue
            if buffer not in moved:
                dtype = settings.buffer_dtype if buffer.is_floating_point() else None
                moved[buffer] = buffer.to(None if buffer.is_meta else device, dtype)
            private.buffers(module)[key] = moved[buffer]
