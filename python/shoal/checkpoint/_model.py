"""A module's tensors, and the slices of them that this rank holds."""

import contextlib
import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shoal._C import checkpoint as native
from shoal._C.checkpoint import ShardSlice
from shoal._torch import fsdp2, private
from shoal._torch.dtensors import Region, local_of, region_of
from shoal._torch.wrappers import inner_tensors, is_wrapper, skeleton_of
from shoal.checkpoint import _engine
from shoal.checkpoint._chunks import Chunks, chunks_of, has_chunks
from shoal.checkpoint._engine import WRAPPERS, clean

# By mesh, placements and shape, of which a model has few.
_Regions = dict[object, Region]


@dataclass
class ModelTensor:
    """A parameter or buffer as the model and the optimizer know it."""

    tensor: torch.Tensor
    name: str
    slices: list[ShardSlice]
    is_parameter: bool
    is_flat: bool = False
    is_shoals: bool = False
    # For one of the inner tensors of a subclass: this rank's values, whether the subclass requires a gradient, and its
    # own names if this item stands for it.
    inner: torch.Tensor | None = None
    is_trained: bool = False
    subclass_names: list[str] = field(default_factory=list)
    # If it says by itself which chunks it holds. `inner` then has them packed.
    chunks: Chunks | None = None

    def names(self) -> list[str]:
        return [name for part in self.slices for name in part.names]

    def values(self) -> torch.Tensor:
        if self.inner is None:
            return local(self.tensor, self.name)
        return local(self.inner, self.name).detach().requires_grad_(self.is_trained and self.inner.is_floating_point())

    def describe(self, *, resizable: bool = False) -> native.LocalTensor:
        values, is_dtensor = self.values(), isinstance(self.tensor, DTensor)
        # Integers need no gradient, and must not pass for frozen if they are trained.
        is_parameter = self.is_parameter and (not self.is_trained or values.requires_grad)
        described = native.LocalTensor(
            values, self.slices, is_parameter, self.is_flat or is_dtensor or bool(self.chunks)
        )
        if resizable:
            described.resizable = True
        if self.chunks or (isinstance(self.tensor, DTensor) and self.tensor.device_mesh.size() < dist.get_world_size()):
            described.may_have_copies = True
        # Only the engine knows the mesh of a flat shard.
        if self.is_flat or any(each.is_replicate() for each in getattr(self.tensor, "placements", ())):
            described.has_replicas = True
        return described

    def place(self) -> list[Any]:
        """Which elements this rank holds, as JSON gives it back. A whole tensor has one place, DTensor or not."""
        regions = (part.region or [[(0, size)] * (size > 0) for size in part.shape] for part in self.slices)
        return [
            [part.first, part.count, [list(map(list, runs)) for runs in region]]
            for part, region in zip(self.slices, regions, strict=True)
        ]


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Describing makes several objects for each tensor, and the collections that they set off would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def unwrap(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = private.children(model).get(private.COMPILED)
    return model if compiled is None else unwrap(compiled)


def plain(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """This rank's tensor, which must be no subclass."""
    inner = local_of(tensor)
    if type(inner).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or nn.parameter.is_lazy(inner):
        raise TypeError(f"{name} is a {type(inner).__name__}; a checkpoint holds a subclass only by __tensor_flatten__")
    return inner


def local(tensor: torch.Tensor, name: str) -> torch.Tensor:
    return plain(tensor, name).detach().requires_grad_(tensor.requires_grad)


def model_tensors(model: nn.Module) -> list[ModelTensor]:
    fsdp2.put_shards_back(model)
    items: list[ModelTensor] = []
    regions: _Regions = {}
    for shard, parts in _engine.shards(model):
        if len(parts) > 1 or tuple(parts[0].shape) != shard.shape:
            items.append(ModelTensor(shard, parts[0].names[0], parts, True, is_flat=True, is_shoals=True))
        else:
            items += _items_of(shard, parts[0].names, True, regions, is_shoals=True)

    managed = {id(item.tensor) for item in items}
    others: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for prefix, module in named_modules(model):
        for key, tensor in (*private.parameters(module).items(), *private.buffers(module).items()):
            if tensor is not None and id(tensor) not in managed and key not in private.transient_buffers(module):
                others.setdefault(id(tensor), (tensor, []))[1].append(prefix + key)
    for tensor, names in others.values():
        items += _items_of(tensor, names, isinstance(tensor, nn.Parameter), regions)
    return items


def by_name(items: list[ModelTensor]) -> dict[str, ModelTensor]:
    return {name: item for item in items for name in item.names()}


def accelerator_of(items: list[ModelTensor]) -> torch.device | None:
    """Where the model computes, if not on the CPU. Offloaded shards lie on the CPU, but their mesh tells."""
    for item in items:
        device = item.tensor.device
        kind = private.spec(item.tensor).mesh.device_type if isinstance(item.tensor, DTensor) else device.type
        if kind not in ("cpu", "meta"):
            return device if kind == device.type else torch.device(kind, torch.accelerator.current_device_index())
    return None


def stateful_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that have get_extra_state."""
    return {
        clean(name): module
        for name, module in model.named_modules(remove_duplicate=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def forget_passes(model: nn.Module) -> None:
    """Drops what came of the weights that a load replaces: gathered copies, and gradients, reduced or not."""
    _engine.forget_passes(model)
    fsdp2.forget_passes(model)
    parameters = list(model.parameters())
    for parameter in parameters:
        parameter.grad = None
        if getattr(own := local_of(parameter), "_precomputed_scale", None) is not None:
            own._precomputed_scale = None  # type: ignore[attr-defined]  # Of torchao's float8 weights.
    # As after load_state_dict, the backward of an earlier forward raises if it needs the old weights.
    torch.autograd.graph.increment_version(parameters)


def original_class(module: nn.Module) -> type[nn.Module]:
    """The module's class before it was sharded."""
    return next(
        kind for kind in type(module).__mro__ if issubclass(kind, nn.Module) and not issubclass(kind, FSDPModule)
    )


def without_wrappers(module: nn.Module) -> nn.Module:
    inner = next((child for name, child in private.children(module).items() if name in WRAPPERS), None)
    return module if inner is None else without_wrappers(inner)


def allocate(model: nn.Module, unfilled: list[str] | None = None) -> None:
    """Gives memory to whatever is on the meta device, and values to the buffers that no file will fill.

    Those that nothing gives a value are an error, or with `unfilled` are named there and stay as they are.
    """
    items = model_tensors(model)
    device = accelerator_of(items) or torch.device("cpu")
    for prefix, module in named_modules(model):
        names = _compute_buffers(model, prefix, module, device)
        refuse_unfilled(names) if unfilled is None else unfilled.extend(names)
    _engine.allocate_shards(model)
    for item in model_tensors(model):
        if item.tensor.is_meta:
            empty = torch.empty_like(item.tensor, device=device)
            if item.is_parameter:
                empty = nn.Parameter(empty, item.tensor.requires_grad)
            empty.__dict__.update(item.tensor.__dict__)
            # Swapping keeps ties, and keeps the parameter that an optimizer may already hold.
            torch.utils.swap_tensors(item.tensor, empty)


def refuse_unfilled(buffers: list[str]) -> None:
    if buffers:
        raise ValueError(
            f"the buffer {buffers[0]} is on the meta device and is not persistent, so nothing gives it a value. "
            "Make it on a real device, or fill it in its module's reset_parameters()"
        )


def _compute_buffers(model: nn.Module, prefix: str, module: nn.Module, device: torch.device) -> list[str]:
    """Has the module's own initialiser fill non-persistent buffers, such as rotary frequencies. Names the rest."""
    blanks = {
        key: torch.zeros_like(buffer, device=device)
        for key, buffer in private.buffers(module).items()
        if key in private.transient_buffers(module) and buffer is not None and buffer.is_meta
    }
    if not blanks:
        return []
    originals = dict(private.buffers(module))
    versions = {key: private.version(blank) for key, blank in blanks.items()}
    private.buffers(module).update(blanks)
    ancestors = [owner for path, owner in named_modules(model) if prefix.startswith(path)]
    pretrained: list[Any] = [owner for owner in ancestors if hasattr(owner, "_init_weights")]
    with torch.no_grad():
        if pretrained:
            pretrained[-1]._init_weights(module)
        elif callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    unfilled = []
    for key, blank in blanks.items():
        now = private.buffers(module)[key]
        if now is None or now.is_meta or (now is blank and private.version(blank) == versions[key]):
            private.buffers(module)[key] = originals[key]
            unfilled.append(prefix + key)
    return unfilled


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module with the prefix of its tensors' names in a checkpoint."""
    for name, module in model.named_modules(remove_duplicate=False):
        yield (f"{cleaned}." if (cleaned := clean(name)) else ""), module


def slice_of(tensor: torch.Tensor, names: list[str], regions: _Regions | None = None) -> ShardSlice:
    if has_chunks(tensor):
        region = (chunks := chunks_of(tensor, names[0])).region()
        return ShardSlice(
            names, chunks.global_shape, 0, math.prod(sum(n for _, n in runs) for runs in region), 0, region
        )
    if not isinstance(tensor, DTensor):
        return ShardSlice(names, tuple(tensor.shape), 0, tensor.numel(), 0, [])
    spec, own, regions = private.spec(tensor), private.local_tensor(tensor), {} if regions is None else regions
    key = id(spec.mesh), spec.placements, spec.shape, own.shape
    if (known := regions.get(key)) is None:
        if any(placement.is_partial() for placement in spec.placements):
            raise ValueError(f"{names[0]} is placed as {spec.placements}, so no rank has its values. Redistribute it")
        known = regions[key] = region_of(spec)
        if own.numel() != math.prod(sum(length for _, length in runs) for runs in known):
            raise ValueError(
                f"this rank's part of {names[0]}, {tuple(own.shape)}, is not what {spec.placements} gives it"
            )
    return ShardSlice(names, tuple(spec.shape), 0, own.numel(), 0, known)


def _items_of(
    tensor: torch.Tensor, names: list[str], is_parameter: bool, regions: _Regions, *, is_shoals: bool = False
) -> list[ModelTensor]:
    """A tensor subclass is stored as its inner tensors. The first of the results stands for it."""
    own = local_of(tensor)
    if has_chunks(tensor):
        item = ModelTensor(tensor, names[0], [slice_of(tensor, names)], is_parameter, is_trained=tensor.requires_grad)
        item.chunks = chunks_of(tensor, names[0])
        item.inner = item.chunks.packed(tensor)
        return [item]
    if not is_wrapper(own) or skeleton_of(own) is None:
        plain(tensor, names[0])
        return [ModelTensor(tensor, names[0], [slice_of(tensor, names, regions)], is_parameter, is_shoals=is_shoals)]
    inner = {path: each for path, each in inner_tensors(own).items() if not path.endswith("._precomputed_scale")}
    items: list[ModelTensor] = []
    for path, values in sorted(inner.items(), key=lambda pair: pair[1].shape != own.shape):
        is_all = len(inner) == 1 and values.shape == own.shape and values.dtype == own.dtype
        inner_names = names if is_all else [name + path for name in names]
        spread = tensor if is_all else _engine.spread_inner(tensor, names[0], path, values)
        part = slice_of(spread, inner_names)
        item = ModelTensor(
            spread if items else tensor, inner_names[0], [part], is_parameter, is_shoals=is_shoals, inner=values
        )
        item.is_trained, item.subclass_names = tensor.requires_grad, [] if items else names
        items.append(item)
    return items
