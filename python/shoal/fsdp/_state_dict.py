"""Keeps state dicts the same for every strategy: DTensors under the parameters' own names."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._torch import private
from shoal._torch.dtensors import make_dtensor, whole_of
from shoal._torch.wrappers import is_wrapper
from shoal.fsdp._model import model_of
from shoal.fsdp._parameters import FSDPParam
from shoal.fsdp._uninitialised import unwatch
from shoal.fsdp._unit import Unit, owner_of, unit_of
from shoal.integrations.codecs.encodings import cut_shard


def state_dict_name(name: str) -> str:
    """Activation checkpointing's wrapper hides itself from state dicts."""
    return name.replace(f"{private.CHECKPOINTED}.", "")


def register_hooks(module: nn.Module) -> None:
    module.register_state_dict_pre_hook(_before_saving)
    private.register_state_dict_hook(module)(_after_saving)
    module.register_load_state_dict_pre_hook(_before_loading)
    module.register_load_state_dict_post_hook(_after_loading)


def _unit(module: nn.Module) -> Unit:
    unit = unit_of(module)
    assert unit is not None
    return unit


def _flat_names(module: nn.Module) -> list[str]:
    return [
        key for key, value in private.parameters(module).items() if key.startswith("_flat_param_") and value is not None
    ]


def _before_saving(module: nn.Module, *_: Any) -> None:
    unit = _unit(module)
    for each in unit.with_lenders():
        each.put_shards_back()


def _after_saving(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """Flat shards are cut anew along each parameter's rows, which is a collective."""
    for key in _flat_names(module):
        del state[prefix + key]
    cut: dict[FSDPParam, DTensor] = {}
    for name, fsdp_param in _unit(module).named[module].items():
        owner = owner_of(fsdp_param)
        unwatch(state.get(prefix + state_dict_name(name)))
        if fsdp_param.sharded is None and not owner.core.is_summoned():
            if fsdp_param not in cut:
                pairs = zip(owner.parameters, owner.core.gather_whole(), strict=True)
                cut.update((each, each.placing.cut(whole)) for each, whole in pairs)
            state[prefix + state_dict_name(name)] = cut[fsdp_param]


def _before_loading(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any, *outcome: Any) -> None:
    _strict, missing, _unexpected, errors = outcome
    _before_saving(module)
    for key in _flat_names(module):
        state[prefix + key] = private.parameters(module)[key]
    for name, fsdp_param in _unit(module).named[module].items():
        key = prefix + state_dict_name(name)
        if owner_of(fsdp_param).core.is_summoned():
            continue
        if fsdp_param.sharded is not None:
            value = state.get(key)
            if isinstance(value, torch.Tensor) and not isinstance(value, DTensor) and value.shape == fsdp_param.shape:
                state[key] = _cut(fsdp_param, value)
        elif key not in state:
            missing.append(key)
        elif not isinstance(value := state.pop(key), torch.Tensor) or value.shape != fsdp_param.shape:
            errors.append(f"{key} must be a tensor of shape {tuple(fsdp_param.shape)}")
        elif not _load_into_flat_shard(fsdp_param, whole_of(value)):
            errors.append(f"{key} is on the meta device. Call to_empty() before loading flat shards.")


def _cut(fsdp_param: FSDPParam, full: torch.Tensor) -> DTensor:
    if not is_wrapper(full):
        return fsdp_param.placing.cut(full)
    return make_dtensor(cut_shard(full, fsdp_param.placing, is_full=True), fsdp_param.placing.spec)


def _load_into_flat_shard(fsdp_param: FSDPParam, whole: torch.Tensor) -> bool:
    for shard in owner_of(fsdp_param).shards:
        for part in shard.slices:
            if part.parameter is fsdp_param and not shard.dtensor.is_meta:
                target = private.local_tensor(shard.dtensor).detach()[part.offset : part.offset + part.length]
                target.copy_(whole.detach().reshape(-1)[part.first : part.first + part.length])
                return True
    return False


def _after_loading(module: nn.Module, _keys: Any) -> None:
    """`assign=True` gives each name of a tied parameter its own tensor. An optimizer made next must see only one."""
    unit = _unit(module)
    for each in unit.with_lenders():
        each.settle(keep_ties=True)
    model_of(unit).uninitialised.note_loaded(unit)
