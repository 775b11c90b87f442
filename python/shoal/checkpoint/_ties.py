"""Undoes a tie that a Hugging Face model makes by default, for files that hold two different tensors."""

import copy
import warnings
from typing import Any, NamedTuple

import torch
import torch.distributed.fsdp as fsdp2
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from shoal import fsdp
from shoal._torch import private
from shoal.checkpoint._engine import allocate_shards
from shoal.checkpoint._hugging_face._skeleton import base_layer, is_pretrained
from shoal.checkpoint._model import ModelTensor, local, named_modules, without_wrappers
from shoal.fsdp._parameters import fsdp_param_of


class Tie(NamedTuple):
    """The parameter `key` of `owner`, which is the tensor of `item`."""

    owner: nn.Module
    key: str
    item: ModelTensor
    # The models' records of their ties that list it, each with its name there.
    records: list[tuple[dict[str, str], str]]


def separable_ties(model: nn.Module, items: list[ModelTensor]) -> dict[str, Tie]:
    tied = {name: item for item in items for part in item.slices if len(part.names) > 1 for name in part.names}
    if not tied:
        return {}
    prefixes: dict[nn.Module, set[str]] = {}
    for prefix, module in named_modules(model):
        prefixes.setdefault(module, set()).add(prefix)
    is_sharded = any(isinstance(module, fsdp2.FSDPModule) for module in prefixes)

    ties: dict[str, Tie] = {}
    for module in filter(is_pretrained, prefixes):
        record = vars(module).get("all_tied_weights_keys", {})
        for target in record:
            path, _, key = target.rpartition(".")
            try:
                owner = without_wrappers(base_layer(module.get_submodule(path)))
            except AttributeError:
                continue
            name = min(prefixes[owner]) + key
            item = tied.get(name)
            if item is None or item.is_flat or len(prefixes[owner]) > 1 or key not in private.parameters(owner):
                continue
            if item.inner is not None:
                continue
            if not isinstance(item.tensor, DTensor) or (is_sharded and _can_be_replaced(owner, item.tensor)):
                ties.setdefault(name, Tie(owner, key, item, [])).records.append((record, target))
    return ties


def untie(model: nn.Module, ties: dict[str, Tie]) -> list[tuple[torch.Tensor, torch.Tensor, str]]:
    """Each gets a parameter with the values that it has now. Returns the old parameter, the new one and its name."""
    made = []
    for name, (owner, key, item, records) in sorted(ties.items()):
        old = item.tensor
        if isinstance(old, DTensor):
            new = _shard_anew(model, owner, key, item)
        else:
            new = nn.Parameter(old.detach().clone(), old.requires_grad)
            private.parameters(owner)[key] = new
        for record, target in records:
            del record[target]
        made.append((old, new, name))
        if isinstance(old, DTensor):
            warnings.warn(
                f"{name} is tied in the model but not in the files, so it became a unit of its own, which computes in "
                f"{old.dtype}. To choose its settings, give it a parameter of its own before sharding",
                stacklevel=2,
            )
    return made


def _can_be_replaced(owner: nn.Module, shard: DTensor) -> bool:
    """A unit's parameters are fixed, so its module gives way to a copy that is a unit itself."""
    parameters = [parameter for parameter in private.parameters(owner).values() if parameter is not None]
    is_bound = isinstance(owner, fsdp2.FSDPModule) or "forward" in vars(owner)
    *outer, last = shard.placements
    fsdp_param = fsdp_param_of(shard)
    by_rows = all(each.is_replicate() for each in outer) and (last.is_replicate() or last.is_shard(0))
    if not by_rows or (fsdp_param and fsdp_param.placing.outer is not None):
        return False
    return len(parameters) == 1 and not private.children(owner) and not private.buffers(owner) and not is_bound


def _shard_anew(model: nn.Module, owner: nn.Module, key: str, item: ModelTensor) -> Any:
    old: Any = item.tensor
    fresh = object.__new__(type(owner))
    vars(fresh).update({name: copy.copy(v) if isinstance(v, dict | set) else v for name, v in vars(owner).items()})
    private.parameters(fresh)[key] = nn.Parameter(
        torch.empty(old.shape, dtype=old.dtype, device="meta"), old.requires_grad
    )

    # Naming the dtype has the unit cast its inputs, which the units before it may give in a narrower one.
    options: dict[str, Any] = {"mesh": old.device_mesh, "mp_policy": fsdp2.MixedPrecisionPolicy(param_dtype=old.dtype)}
    values = local(old, item.name)
    if values.device.type not in ("meta", old.device_mesh.device_type):
        options["offload_policy"] = fsdp2.CPUOffloadPolicy()
    if not item.is_shoals:
        fsdp2.fully_shard(fresh, **options)
    elif all(isinstance(placement, Replicate) for placement in old.placements):
        fsdp.replicate(fresh, **options)
    else:
        fsdp.fully_shard(fresh, **options)
    if not values.is_meta:
        allocate_shards(fresh) if item.is_shoals else fresh.to_empty(device=values.device)
        local(getattr(fresh, key), item.name).detach().copy_(values.detach())

    for parent in list(model.modules()):
        private.children(parent).update(
            {name: fresh for name, child in private.children(parent).items() if child is owner}
        )
    return getattr(fresh, key)
