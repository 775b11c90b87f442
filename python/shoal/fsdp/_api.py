"""fully_shard and replicate."""

import contextvars
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy

from shoal._torch.composable import is_claimed
from shoal._torch.shards import assignments, autograd, clipping, optimizers, random_fills, views, zero_grad
from shoal._torch.shards.conversions import convert_inner_modules
from shoal.fsdp import _state_dict
from shoal.fsdp._buffers import agree_on_buffers, prepare_modules
from shoal.fsdp._division import divide
from shoal.fsdp._dry_runs import is_dry_run, shard_for_dry_run
from shoal.fsdp._mesh import default_mesh
from shoal.fsdp._model import Model
from shoal.fsdp._module import attach
from shoal.fsdp._parameters import outside_units
from shoal.fsdp._settings import Settings
from shoal.fsdp._unit import Unit
from shoal.fsdp._wrap import can_be_called, make_inner_units

_Modules = TypeVar("_Modules", bound=nn.Module | Sequence[nn.Module])
_FULL_PRECISION = MixedPrecisionPolicy()
_NO_OFFLOAD = OffloadPolicy()
_standing_in = contextvars.ContextVar("standing_in", default=False)


def fully_shard(
    module: _Modules,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy = _FULL_PRECISION,
    offload_policy: OffloadPolicy = _NO_OFFLOAD,
    ignored_params: Iterable[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
    auto_wrap_policy: Any = None,
    buffer_dtype: torch.dtype | None = None,
    limit_all_gathers: bool = True,
    use_orig_params: bool = True,
    forward_prefetch: bool = True,
    backward_prefetch: Literal["pre", "post"] | None = "pre",
    shared_weights: bool | None = None,
    writes_weights: bool = False,
    sync_buffers: bool | None = None,
) -> _Modules:
    """Makes a unit of the parameters in `module` that no unit has yet, in place, and returns `module`.

    Call it on all ranks, from the innermost modules outwards, and make the optimizer afterwards. Every rank gets its
    rows of the values of the first rank that has any. The parameters are then DTensors, except during forward and
    backward, and while the unit keeps its weights after a forward.

    Args:
        module: A module, or a list of modules that form one unit. Each becomes an `FSDPModule`.
        mesh: One dimension shards. With two, the first replicates and the second shards. By default, all ranks.
        reshard_after_forward: Whether gathered weights are released between forward and backward, or the size of a
            smaller group to shard them over meanwhile. By default only the root unit keeps them.
        shard_placement_fn: For each parameter, None for `Shard(0)`, `Shard` on any dimension, or a
            `ShardPlacementResult`, which also names a mesh.
        mp_policy: The dtypes of weights, reductions and outputs.
        offload_policy: `CPUOffloadPolicy` keeps shards, gradients and optimizer state on the CPU.
        ignored_params: Left as they are. Their gradients are not reduced.
        dp_mesh_dims: A `DataParallelMeshDims`, for parameters that are DTensors on all of `mesh` already.
        auto_wrap_policy: First makes units of the submodules that it picks, with the same arguments: module classes,
            a predicate on a module, or a policy from `torch.distributed.fsdp.wrap`.
        buffer_dtype: Floating buffers are cast to it, once.
        limit_all_gathers: Bounds the gathers in flight. Must be equal across units.
        use_orig_params: False gives the optimizer one flat shard for each unit and dtype. Must be equal across units.
        forward_prefetch: As this unit's forward starts, gather the unit that followed it last time.
        backward_prefetch: Gather the next unit before this one's gradients are computed, after them, or not ahead.
        shared_weights: False gathers weights even where the ranks of a host could share one copy. By default
            `SHOAL_SHARED_WEIGHTS` decides. Between hosts, a model too large for a copy on each is always gathered.
        writes_weights: Forward changes the unit's weights in place. They are then gathered, and the changes reach the
            shards. Implied by an embedding with `max_norm`.
        sync_buffers: True gives all ranks the first rank's buffers, and False leaves each its own. By default it is an
            error if they differ.
    """
    settings = Settings(
        mesh=default_mesh() if mesh is None else mesh,
        dp_mesh_dims=dp_mesh_dims,
        reshard_after_forward=reshard_after_forward,
        shard_placement_fn=shard_placement_fn,
        mp_policy=mp_policy,
        offload_policy=offload_policy,
        ignored_params=frozenset(ignored_params or ()),
        buffer_dtype=buffer_dtype,
        limit_all_gathers=limit_all_gathers,
        use_orig_params=use_orig_params,
        forward_prefetch=forward_prefetch,
        backward_prefetch=backward_prefetch,
        shared_weights=shared_weights,
        writes_weights=writes_weights,
        sync_buffers=sync_buffers,
    )
    _make_units(module, settings, auto_wrap_policy)
    return module


def replicate(
    module: _Modules,
    *,
    mesh: DeviceMesh | None = None,
    mp_policy: MixedPrecisionPolicy = _FULL_PRECISION,
    offload_policy: OffloadPolicy = _NO_OFFLOAD,
    ignored_params: Iterable[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
    auto_wrap_policy: Any = None,
    buffer_dtype: torch.dtype | None = None,
    limit_all_gathers: bool = True,
    use_orig_params: bool = True,
    writes_weights: bool = False,
    sync_buffers: bool | None = None,
) -> _Modules:
    """Like `fully_shard`, but every rank of the mesh keeps the whole unit, and gradients are all-reduced.

    The unit may lie inside a sharded model. Its parameters are DTensors with `Replicate()` placements.
    """
    settings = Settings(
        mesh=default_mesh() if mesh is None else mesh,
        replicated=True,
        dp_mesh_dims=dp_mesh_dims,
        mp_policy=mp_policy,
        offload_policy=offload_policy,
        ignored_params=frozenset(ignored_params or ()),
        buffer_dtype=buffer_dtype,
        limit_all_gathers=limit_all_gathers,
        use_orig_params=use_orig_params,
        writes_weights=writes_weights,
        sync_buffers=sync_buffers,
    )
    _make_units(module, settings, auto_wrap_policy)
    return module


def stand_in(function: Callable[..., _Modules], module: _Modules, options: dict[str, Any]) -> _Modules:
    """Calls either of the two for a program that named FSDP2's."""
    token = _standing_in.set(True)
    try:
        return function(module, **options)
    finally:
        _standing_in.reset(token)


def _make_units(argument: nn.Module | Sequence[nn.Module], settings: Settings, policy: Any) -> None:
    if _standing_in.get():
        settings = dataclasses.replace(settings, stands_in=True, sync_buffers=bool(settings.sync_buffers))
    modules = _outermost(list(argument) if isinstance(argument, (list, tuple)) else [argument])
    for top in modules if policy is not None else ():
        make_inner_units(
            top,
            policy,
            settings.ignored_params,
            lambda module, overrides: _make_unit([module], dataclasses.replace(settings, **overrides)),
        )
    _make_unit(modules, settings)


def _make_unit(modules: list[nn.Module], settings: Settings) -> None:
    if is_dry_run(modules, settings):
        shard_for_dry_run(modules, settings)
        return
    groups, new = divide(modules, settings)
    inner = [entry for top in modules for entry in outside_units(top)]
    agree_on_buffers(inner, groups, new, settings)
    Model(unit := Unit(modules, settings, groups, new))
    prepare_modules([module for _, module in inner], groups.device, settings)
    attach(unit)
    convert_inner_modules(unit)
    for module in modules:
        _state_dict.register_hooks(module)
    for changes in (assignments, autograd, clipping, random_fills, views, zero_grad):
        changes.install()
    if unit.groups.device.type != "cpu":
        assignments.watch_whole_parameters()
    optimizers.check_at_next_step()


def _outermost(modules: list[Any]) -> list[nn.Module]:
    if not modules:
        raise ValueError("shoal: the list of modules to shard is empty")
    for module in modules:
        name = type(module).__name__
        if not isinstance(module, nn.Module):
            raise TypeError(f"shoal: only an nn.Module, or a list of them, can be sharded, not a {name}")
        if is_claimed(module):
            raise ValueError(f"shoal: this {name} is already sharded or replicated")
        if not (can_be_called(module) or isinstance(module, (nn.ParameterList, nn.ParameterDict))):
            raise ValueError(f"shoal: a {name} has no forward, so it cannot be a unit. Shard its members instead.")
    inner = {each for module in modules for each in module.modules() if each is not module}
    return [module for module in dict.fromkeys(modules) if module not in inner]
