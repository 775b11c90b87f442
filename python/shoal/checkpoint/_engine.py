"""What checkpoints ask of the sharding engine: a model's shards, whether they are cut by rows or flat."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shoal._C.checkpoint import ShardSlice
from shoal._torch import private
from shoal._torch.dtensors import make_dtensor, make_spec
from shoal.fsdp._model import before_writes, model_of
from shoal.fsdp._parameters import FSDPParam, fsdp_param_at, fsdp_param_in, fsdp_param_of, keys_of
from shoal.fsdp._unit import Unit, owner_of, units_in

# What torch.compile and activation checkpointing put into names. A checkpoint does not depend on either.
WRAPPERS = (private.COMPILED, private.CHECKPOINTED)


def clean(name: str) -> str:
    if WRAPPERS[0] not in name and WRAPPERS[1] not in name:
        return name
    return ".".join(step for step in name.split(".") if step not in WRAPPERS)


def shards(model: nn.Module) -> list[tuple[torch.Tensor, list[ShardSlice]]]:
    """The tensors that the optimizer steps. A slice's elements count only in a flat shard; others have placements."""
    for unit in _units_behind(model):
        if unit.core.is_summoned():
            raise RuntimeError("shoal: a checkpoint cannot be saved or loaded inside summon_full_params")
        unit.settle()
    names: dict[FSDPParam, list[str]] = {}
    found: dict[FSDPParam, torch.Tensor] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for key, parameter in private.parameters(module).items():
            if fsdp_param := fsdp_param_at(private.parameters(module), key):
                names.setdefault(fsdp_param, []).append(clean(f"{path}.{key}".removeprefix(".")))
                if parameter is not None:
                    found[fsdp_param] = parameter

    def slices(shard: FSDPParam) -> list[ShardSlice]:
        return [
            ShardSlice(names.get(each) or [*map(clean, each.names)], tuple(each.shape), first, length, offset, [])
            for each, first, length, offset in shard.slices
        ]

    reached = {each for fsdp_param in found for each, *_ in fsdp_param.slices}
    if outside := [
        own[0] for fsdp_param, own in names.items() if fsdp_param not in found and fsdp_param not in reached
    ]:
        raise ValueError(
            f"shoal: {outside[0]} lies in the flat shard of a module around this {type(model).__name__}. Pass that "
            "module, or make this one a unit of its own"
        )
    return [(each, slices(fsdp_param)) for fsdp_param, each in found.items()]


def spread_inner(tensor: torch.Tensor, name: str, path: str, values: torch.Tensor) -> torch.Tensor:
    """One of the inner tensors of a subclass, as a DTensor if `tensor` is one around that subclass."""
    if not isinstance(tensor, DTensor):
        return values
    fsdp_param = fsdp_param_of(tensor)
    encoding = fsdp_param.codec.encoding if fsdp_param and fsdp_param.codec else None
    if (
        fsdp_param is None
        or encoding is None
        or path not in encoding.whole_shapes
        or fsdp_param.placing.outer is not None
    ):
        raise TypeError(f"shoal: only shoal.fully_shard, on its own, can tell how the parts of {name} lie on the ranks")
    dim = encoding.dims[path]
    cut = Replicate() if dim is None or values.dim() == 0 else Shard(dim)
    placements = [cut if each.is_shard() else each for each in tensor.placements]
    spec = make_spec(tensor.device_mesh, placements, encoding.whole_shapes[path], values.dtype)
    return make_dtensor(values.detach(), spec)


def forget_passes(model: nn.Module) -> None:
    """For a load: drops the gathered copies of the old weights, and their gradients that were not reduced yet."""
    for unit in (units := _units_behind(model)):
        unit.core.discard_unsynced_gradients()
        unit.core.reshard()
    before_writes(units)


def allocate_shards(model: nn.Module) -> None:
    """Gives memory to the shards that are on the meta device, for a load that will fill them."""
    for unit in units_in(model):
        unit.allocate_shards(in_place=True)
        model_of(unit).uninitialised.note_loaded(unit)


def _units_behind(model: nn.Module) -> list[Unit]:
    """Those in it, and for a part of a sharded model those around it that hold its parameters."""
    places = [fsdp_param_in(private.parameters(module), key) for module in model.modules() for key in keys_of(module)]
    return list(dict.fromkeys([*units_in(model), *(owner_of(fsdp_param) for fsdp_param in places if fsdp_param)]))
