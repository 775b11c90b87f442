"""Keeps state dicts the same for every strategy: DTensors under the parameters' own names."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._torch import private
from shoal.fsdp._checkpointing import state_dict_name
from shoal.fsdp._dtensors import make_dtensor
from shoal.fsdp._encodings import cut_shard
from shoal.fsdp._parameters import Managed
from shoal.fsdp._tree import tree_of
from shoal.fsdp._uninitialised import unwatch
from shoal.fsdp._unit import Unit, owner_of, unit_of
from shoal.fsdp._wrappers import is_wrapper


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
    for each in (unit, *unit.lenders):
        each.put_shards_back()


def _after_saving(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """Flat shards are cut anew along each parameter's rows, which is a collective."""
    for key in _flat_names(module):
        del state[prefix + key]
    cut: dict[Managed, DTensor] = {}
    for name, managed in _unit(module).named[module].items():
        owner = owner_of(managed)
        unwatch(state.get(prefix + state_dict_name(name)))
        if managed.sharded is None and not owner.summoned:
            if managed not in cut:
                pairs = zip(owner.parameters, owner.core.gather_whole(), strict=True)
                cut.update((each, each.placing.cut(whole)) for each, whole in pairs)
            state[prefix + state_dict_name(name)] = cut[managed]


def _before_loading(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any, *outcome: Any) -> None:
    _strict, missing, _unexpected, errors = outcome
    _before_saving(module)
    for key in _flat_names(module):
        state[prefix + key] = private.parameters(module)[key]
    for name, managed in _unit(module).named[module].items():
        key = prefix + state_dict_name(name)
        if owner_of(managed).summoned:
            continue
        if managed.sharded is not None:
            value = state.get(key)
            if isinstance(value, torch.Tensor) and not isinstance(value, DTensor) and value.shape == managed.shape:
                state[key] = _cut(managed, value)
        elif key not in state:
            missing.append(key)
        elif not isinstance(value := state.pop(key), torch.Tensor) or value.shape != managed.shape:
            errors.append(f"{key} must be a tensor of shape {tuple(managed.shape)}")
        elif not _load_into_flat_shard(managed, value.full_tensor() if isinstance(value, DTensor) else value):
            errors.append(f"{key} is on the meta device. Call to_empty() before loading flat shards.")


def _cut(managed: Managed, full: torch.Tensor) -> DTensor:
    if not is_wrapper(full):
        return managed.placing.cut(full)
    return make_dtensor(cut_shard(full, managed.placing, is_full=True), managed.placing.spec)


def _load_into_flat_shard(managed: Managed, whole: torch.Tensor) -> bool:
    for shard, dtensor in zip(owner_of(managed).shards, owner_of(managed).dtensors, strict=True):
        for part in shard.slices:
            if part.parameter is managed and not dtensor.is_meta:
                target = private.local_tensor(dtensor).detach()[part.offset : part.offset + part.length]
                target.copy_(whole.detach().reshape(-1)[part.first : part.first + part.length])
                return True
    return False


def _after_loading(module: nn.Module, _keys: Any) -> None:
    """`assign=True` gives each name of a tied parameter its own tensor. An optimizer made next must see only one."""
    unit = _unit(module)
    for each in (unit, *unit.lenders):
        each.settle(keep_ties=True)
    tree_of(unit).uninitialised.note_loaded(unit)
