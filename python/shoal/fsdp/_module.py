"""The methods that a sharded module gains."""

from __future__ import annotations

import abc
import functools
import math
import types
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, cast

import torch
import torch.distributed.fsdp as fsdp2
from torch import nn

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.composable import give_class, register, state_of
from shoal._torch.shards.conversions import apply_to_shards, empty_out
from shoal._torch.shards.fsdp2_state import State
from shoal._torch.shards.zero_grad import watch_assignments
from shoal.fsdp._copies import copy_sharded
from shoal.fsdp._forward import run_forward
from shoal.fsdp._model import model_of
from shoal.fsdp._unit import Unit, units_in
from shoal.integrations.custom_comms import call_on, symmetric_memory_collectives
from shoal.integrations.generation import prepare_generation
from shoal.integrations.pipelining import prepare_schedules


class _UnshardHandle(fsdp2.UnshardHandle):
    def __init__(self, finish: Callable[[], object]) -> None:
        self._finish: Callable[[], object] | None = finish

    def wait(self) -> None:
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()


# Torch has the class from 2.16 on. The `wait` of both does nothing.
_FinishedReduction = getattr(private.fsdp2_home, "GradientReductionHandle", fsdp2.UnshardHandle)


def _refuse(method: str, reason: str) -> NoReturn:
    raise NotImplementedError(f"shoal: {method} cannot be honoured: {reason}")


class FSDPModule(fsdp2.FSDPModule, abc.ABC):
    """Every module that `fully_shard` or `replicate` was applied to is an instance. It has FSDP2's methods.

    All ranks must call them alike. With `recurse`, a setting reaches every unit inside the module.
    """

    # A module's class has the bases that FSDP2 would give it, so it gets copies of these methods, and this class is a
    # virtual base. In them `super()` needs that class as its argument.
    _shoal_class: Any
    _shoal_unit: Unit
    _shoal_original_class: type[nn.Module]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return run_forward(self._shoal_unit, super(self._shoal_class, self).__call__, args, kwargs)  # type: ignore[misc]

    def unshard(self, async_op: bool = False) -> fsdp2.UnshardHandle | None:
        """Puts this unit's whole parameters in its modules, until `reshard()` or the next backward."""
        unit = self._shoal_unit
        if unit.core.is_summoned():
            raise RuntimeError(f"shoal: {unit.name} cannot be unsharded inside summon_full_params")
        model_of(unit).start()
        core = unit.core
        core.unshard(async_op)
        return _UnshardHandle(lambda: core.unshard(False) if core.is_unsharded() else None) if async_op else None

    def reshard(self) -> None:
        """Puts this unit's shards back in its modules, and releases gathered weights."""
        self._shoal_unit.core.reshard()
        self._shoal_unit.put_shards_back()

    def share_memory(self) -> NoReturn:
        """Refused."""
        _refuse("share_memory", "torch cannot move a DTensor to shared memory")

    def reset_iter_state(self) -> None:
        """Drops gradients that were not reduced yet. Not needed after an exception."""
        for model in dict.fromkeys(map(model_of, self._shoal_units(recurse=True))):
            model.core.reset()

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """False adds gradients up on each rank, without communication, until a backward with True."""
        prepare_schedules()
        if not requires_gradient_sync:
            watch_assignments()
        for unit in self._shoal_units(recurse):
            unit.core.set_requires_gradient_sync(requires_gradient_sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """False puts off the all-reduce between replicas until a backward with True."""
        if not requires_all_reduce:
            watch_assignments()
        for unit in self._shoal_units(recurse):
            unit.core.controls.requires_all_reduce = requires_all_reduce

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Every backward finishes the reductions that it starts, so any of them may be the last."""

    def set_manual_backward_finalization(self, enabled: bool) -> None:
        """`finalize_backward` may be called in either mode, and a backward that syncs gradients does not need it."""

    def finalize_backward(self, *, async_op: bool = False) -> Any:
        """Reduces the gradients that earlier backwards left unsynced, in the units that now require a sync."""
        for model in dict.fromkeys(map(model_of, self._shoal_units(recurse=True))):
            if model.core.is_started():
                model.core.finish_gradients()
                for unit in model.units:
                    if unit.core.controls.reshard_after_backward:
                        unit.core.reshard()
        return _FinishedReduction() if async_op else None

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """False keeps gathered weights from forward to backward."""
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"shoal: set_reshard_after_forward takes a bool, not {reshard_after_forward!r}")
        for unit in self._shoal_units(recurse):
            unit.core.controls.reshard_after_forward = reshard_after_forward

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        """False keeps gathered weights after a backward that does not sync gradients."""
        for unit in self._shoal_units(recurse):
            unit.core.controls.reshard_after_backward = reshard_after_backward

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """False skips the gather in backward, for a unit whose backward does not read its weights."""
        self._shoal_unit.core.controls.unshard_in_backward = unshard_in_backward

    def set_modules_to_forward_prefetch(self, modules: list[fsdp2.FSDPModule]) -> None:
        """Gathers `modules` as this unit's forward starts. An empty list restores the implicit prefetch."""
        self._shoal_unit.core.set_prefetch(native.Direction.FORWARD, _units_of(modules))

    def set_modules_to_backward_prefetch(self, modules: list[fsdp2.FSDPModule]) -> None:
        """Gathers `modules` as this unit's backward starts. An empty list restores the implicit prefetch."""
        self._shoal_unit.core.set_prefetch(native.Direction.BACKWARD, _units_of(modules))

    def set_gradient_divide_factor(self, factor: float | None) -> None:
        """Divides the sum of the ranks' gradients by `factor` instead of by the number of ranks. None ends that."""
        if factor is not None and (not math.isfinite(factor) or factor == 0):
            raise ValueError(f"shoal: the gradient divide factor must be finite and not zero, but is {factor}")
        self._shoal_unit.core.controls.gradient_divide_factor = None if factor is None else float(factor)

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        """The older name of `set_gradient_divide_factor`."""
        self.set_gradient_divide_factor(factor)

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Reductions always sum. True also shows the all-reduce hook the sum, and divides after it."""
        self._shoal_unit.core.controls.force_sum_reduction = enable

    def set_reduce_scatter_unused_params(self, reduce_scatter_unused_params: bool, *, recurse: bool = True) -> None:
        """Over data parallel ranks, one that did not use a parameter always adds zero. True extends that to the sums
        over other dimensions of the mesh."""
        for unit in self._shoal_units(recurse):
            unit.core.controls.may_be_unused = reduce_scatter_unused_params

    def set_custom_all_gather(self, comm: Any) -> None:
        """Gathers this unit through `comm`, even where its weights could be shared. A replicated one has no gather."""
        if self._shoal_unit.groups.shard is not None:
            self._shoal_unit.comms.set_collective("all_gather", comm)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        """Reduces this unit's gradients through `comm`. A replicated one has only an all-reduce."""
        if self._shoal_unit.groups.shard is not None:
            self._shoal_unit.comms.set_collective("reduce_scatter", comm)

    def set_custom_all_reduce(self, comm: Any) -> None:
        """Sums this unit's gradients between replicas through `comm`."""
        self._shoal_unit.comms.set_collective("all_reduce", comm)

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        """Takes buffers from the group's allocator. An error once a custom all-gather or reduce-scatter is set."""
        self._shoal_unit.core.controls.set_allocate_memory_from_process_group_for_comm(enable)

    def set_all_reduce_hook(self, hook: Callable[[torch.Tensor], None], *, stream: Any = None) -> None:
        """Calls `hook` with this rank's reduced gradients, as a flat tensor that it may change."""
        if not callable(hook):
            raise TypeError(f"shoal: the all-reduce hook must be callable, and {hook!r} is not")
        self._shoal_unit.comms.set_all_reduce_hook(hook if stream is None else functools.partial(call_on, stream, hook))

    def set_post_optim_event(self, event: torch.Event) -> None:
        """Makes the next forward's gathers wait for `event`."""
        unit = self._shoal_unit
        if unit.groups.device.type == "cpu":
            return  # The step was over when it returned.
        if type(event) is torch.Event:
            model_of(unit).start().set_post_optimizer_event(event)
        else:
            event.wait()  # The gathers wait for the current stream.

    def set_unshard_in_current_stream(self, unshard_in_current_stream: bool, *, recurse: bool = True) -> None:
        """True casts and gathers on the current stream. The CPU has no other."""
        for unit in self._shoal_units(recurse):
            unit.core.controls.unshard_in_current_stream = unshard_in_current_stream

    def get_all_gather_copy_in_stream(self) -> Any:
        """The stream on which shards are cast and brought to the device."""
        unit = self._shoal_unit
        if unit.groups.device.type == "cpu":
            return torch.cpu.current_stream()
        return model_of(unit).start().cast_stream()

    def set_keep_unsharded_storage(self, keep: bool, *, recurse: bool = True) -> None:
        """True gives gathered weights a buffer of their own, so that their addresses never change."""
        for unit in self._shoal_units(recurse):
            unit.core.controls.keep_unsharded_storage = keep

    def set_reduce_scatter_input_fn(self, fn: Any, /, *, recurse: bool = True) -> None:
        """Passes each unit's gradients through `fn`, and through the buffer that its result fills. None ends that."""
        for unit in self._shoal_units(recurse):
            unit.comms.set_input_function(fn, unit.settings.mp_policy.reduce_dtype)

    def set_reduce_scatter_max_input_buffers(self, max_input_buffers: int, *, recurse: bool = True) -> None:
        """Lets that many reductions run beside compute."""
        if type(max_input_buffers) is not int or max_input_buffers < 1:
            raise ValueError(f"shoal: max_input_buffers must be a positive int, not {max_input_buffers!r}")
        for unit in self._shoal_units(recurse):
            unit.core.controls.max_reductions_in_flight = max_input_buffers

    def set_separate_reduce_scatter_group(self, enable: bool = True, *, recurse: bool = True) -> None:
        """Reduces on a second group of the same ranks, so that gathers and reductions do not wait for each other."""
        for unit in self._shoal_units(recurse):
            unit.comms.set_separate_group(enable)

    def set_symm_mem_for_comm(self, backend: str = "NCCL") -> None:
        """Gathers and reduces this unit through PyTorch's symmetric memory, which the CPU does not have."""
        unit = self._shoal_unit
        if unit.groups.device.type == "cpu":
            _refuse("set_symm_mem_for_comm", "symmetric memory is an accelerator's")
        if any(unit.comms.collectives.values()):
            raise ValueError(f"shoal: set_symm_mem_for_comm would replace the custom collectives of {unit.name}")
        for kind, comm in symmetric_memory_collectives(unit.groups, backend).items():
            unit.comms.set_collective(kind, comm)

    def to_empty(self, *, device: Any, recurse: bool = True) -> Any:
        """As for any module, but buffers that have values keep them."""
        empty = functools.partial(super(self._shoal_class, self).to_empty, device=device, recurse=recurse)  # type: ignore[misc]
        empty_out(self._shoal_unit, cast(nn.Module, self), empty, device, recurse)
        return self

    @private.apply.overridden
    def _shoal_apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        with apply_to_shards(self._shoal_unit, cast(nn.Module, self), fn, recurse):
            return private.apply(self._shoal_original_class)(self, fn, recurse)

    @private.get_fsdp_state.overridden
    def _shoal_state(self) -> Any:
        return state_of(cast(nn.Module, self))

    @private.set_unshard_async_op.overridden
    def _shoal_older_name(self, async_op: bool) -> None:
        self.set_unshard_in_current_stream(async_op)

    def _shoal_units(self, recurse: bool) -> list[Unit]:
        return units_in(cast(nn.Module, self)) if recurse else [self._shoal_unit]

    def __setattr__(self, name: str, value: Any) -> None:
        # PyTorch's register_fsdp_forward_method sets a wrapper that drives FSDP2's state. Ours takes its place.
        if isinstance(value, types.MethodType) and getattr(value, "__globals__", None) is vars(private.fsdp2_home):
            value = _as_forward(self, value.__wrapped__)  # type: ignore[attr-defined]
        super(self._shoal_class, self).__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The copy is sharded in the same way. All ranks must make it."""
        return copy_sharded(cast(nn.Module, self), memo, attach)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "shoal: a sharded module cannot be pickled or copied shallowly. "
            "Use copy.deepcopy, its state_dict(), or shoal.save."
        )


def _units_of(modules: Iterable[object]) -> list[native.Unit]:
    units = []
    for module in modules:
        if not isinstance(module, FSDPModule):
            raise ValueError(f"shoal: only a sharded module can be prefetched, and this {type(module).__name__} is not")
        units.append(module._shoal_unit.core)
    return units


def _as_forward(module: FSDPModule, method: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike a closure, a partial follows the module into a deep copy."""
    return functools.update_wrapper(functools.partial(_call_as_forward, module, method), method)


def _call_as_forward(module: FSDPModule, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return run_forward(module._shoal_unit, method, args, kwargs)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Gives a method other than `forward` the module's whole parameters. Does nothing if it is not sharded."""
    if not isinstance(module, FSDPModule):
        fsdp2.register_fsdp_forward_method(module, method_name)
    elif not callable(getattr(module, method_name, None)):
        raise ValueError(f"shoal: {type(module).__name__} has no method {method_name}")
    else:
        setattr(module, method_name, _as_forward(module, getattr(module, method_name)))


def attach(unit: Unit) -> None:
    state, replicated = State(unit), unit.settings.replicated
    methods = {name: each for name, each in vars(FSDPModule).items() if isinstance(each, types.FunctionType)}
    for module in unit.modules:
        give_class(module, methods, replicated=replicated)
        FSDPModule.register(type(module))
        module.__dict__["_shoal_unit"] = unit
        register(module, state, replicated=replicated)
    prepare_generation(unit)
