"""Gives a shard other data, as `parameter.data = ...` does in one process. DTensor ignores the assignment."""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._torch import patches, private
from shoal._torch.dtensors import give_data
from shoal.fsdp._parameters import FSDPParam, all_shards, fsdp_param_in, fsdp_param_of, summoned_parts

_TENSOR_DATA: Any = torch.Tensor.data


@functools.cache
def install() -> None:
    patches.replace(patches.DATA, property(_get_data, _set_data), property(_TENSOR_DATA.__get__, _set_whole_data))
    nn.modules.module.register_module_parameter_registration_hook(_note_replacement)


@functools.cache
def watch_whole_parameters() -> None:
    """Once there is a unit on an accelerator."""
    patches.replace(patches.DATA, property(_get_data, _set_data), property(_get_data, _set_whole_data))


def _get_data(tensor: torch.Tensor) -> torch.Tensor:
    """Writes through a shard's are counted. Those through a whole parameter's are seen by their values, except on an
    accelerator, where it shares the parameter's version counter."""
    alias: torch.Tensor = _TENSOR_DATA.__get__(tensor)
    if torch.compiler.is_compiling() or (fsdp_param := fsdp_param_of(tensor)) is None:
        return alias
    unit = fsdp_param.owner
    if tensor is fsdp_param.whole:
        return alias if tensor.is_cpu or (unit.options.writes_weights and not fsdp_param.codec) else tensor.detach()
    unit.core.count_writes(fsdp_param.index, alias)
    return alias


def _note_replacement(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """One that is assigned to its module has come to stay, unlike those of `functional_call`."""
    if isinstance(parameter, DTensor) and (fsdp_param := fsdp_param_in(private.parameters(module), name)):
        fsdp_param.own = parameter


def _set_data(tensor: DTensor, value: torch.Tensor) -> None:
    with private.DisableTorchFunctionSubclass():
        # `x.data += y` assigns what x has already.
        unchanged = isinstance(value, DTensor) and _is_same_memory(
            private.local_tensor(value), private.local_tensor(tensor)
        )
        role = None if unchanged else _role_of(tensor)
        if role is None:
            _TENSOR_DATA.__set__(tensor, value)
            return
        fsdp_param, what = role
        if tensor is fsdp_param.whole:
            raise RuntimeError(f"shoal: {what} {fsdp_param.names[0]}, a DTensor, cannot be assigned to during forward")
        if id(tensor) not in summoned_parts:
            fsdp_param.check_fits(value, what)
        elif not isinstance(value, DTensor) or private.spec(value) != private.spec(tensor):
            raise RuntimeError(f"shoal: {what} {fsdp_param.names[0]} must be a DTensor with its shape and placements")
        if tensor.requires_grad and not (value.is_floating_point() or value.is_complex()):
            raise RuntimeError(f"shoal: {what} {fsdp_param.names[0]} needs a floating dtype, not {value.dtype}")
    give_data(tensor, value)


def _set_whole_data(tensor: nn.Parameter, value: torch.Tensor) -> None:
    """torch would leave a plain tensor that is given a DTensor with no memory, and crash at its next use."""
    if not isinstance(value, DTensor) or (fsdp_param := fsdp_param_of(tensor)) is None:
        _TENSOR_DATA.__set__(tensor, value)
        return
    unit = fsdp_param.owner
    if unit.core.is_running() or fsdp_param.sharded is None:
        raise RuntimeError(f"shoal: parameter {fsdp_param.names[0]} is whole here, so its data cannot be a DTensor")
    unit.put_shards_back()
    _set_data(fsdp_param.sharded, value)


def _role_of(tensor: DTensor) -> tuple[FSDPParam, str] | None:
    if fsdp_param := fsdp_param_of(tensor):
        return fsdp_param, "the data of parameter"
    for fsdp_param, shard in all_shards():
        if shard is tensor:
            return fsdp_param, "the data of parameter"
        if shard.is_leaf and shard.grad is tensor:
            return fsdp_param, "the gradient of"
    return None


def _is_same_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and not (first.is_meta or second.is_meta) and first.is_set_to(second)
