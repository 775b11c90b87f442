"""Moves and casts the buffers of a unit's modules, and settles what happens where they differ between ranks."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._torch import private
from shoal.fsdp._mesh import Groups
from shoal.fsdp._parameters import is_dense
from shoal.fsdp._settings import Settings


def agree_on_buffers(
    buffers: Iterable[tuple[str, nn.Module, str]],
    default: Groups,
    groups_of: Callable[[torch.Tensor], Groups | None],
    settings: Settings,
) -> None:
    """A collective, unless each rank keeps its own. `buffers` have their names, their modules and their keys there.

    Experts differ between the ranks of their unit's mesh. So a module's buffers are compared over the ranks that have
    its parameters, which `groups_of` tells, and not at all if those are ignored.
    """
    if settings.sync_buffers is False:
        return
    by_mesh: dict[object, tuple[Groups, list[tuple[str, nn.Module, str]]]] = {default.mesh: (default, [])}
    for name, module, key in buffers:
        parameters = list(module.parameters())
        if not parameters or not settings.ignored_params.issuperset(parameters):
            found = list(filter(None, map(groups_of, parameters)))
            groups = found[0] if found and all(each.mesh == found[0].mesh for each in found) else default
            by_mesh.setdefault(groups.mesh, (groups, []))[1].append((name, module, key))
    for groups, places in by_mesh.values():
        names = {buffer: name for name, module, key in places if (buffer := private.buffers(module)[key]) is not None}
        agreed = groups.core().agree_on_copies(groups.device, [*names.values()], [*names], bool(settings.sync_buffers))
        replacements = dict(zip(names, agreed, strict=True))
        for _, module, key in places:
            private.buffers(module)[key] = replacements[module.get_buffer(key)]


def dense_buffers(modules: Iterable[tuple[str, nn.Module]]) -> list[tuple[str, nn.Module, str]]:
    """`modules` come with their prefixes."""
    return [
        (prefix + key, module, key)
        for prefix, module in modules
        for key, buffer in private.buffers(module).items()
        if buffer is not None and is_dense(buffer)
    ]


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
