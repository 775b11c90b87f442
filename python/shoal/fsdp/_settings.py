"""Checks the arguments of fully_shard, and translates them for the engine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from shoal._C import fsdp as native
from shoal.fsdp._mesh import Groups

_BACKWARD_PREFETCH = {
    "pre": native.BackwardPrefetch.PRE,
    "post": native.BackwardPrefetch.POST,
    None: native.BackwardPrefetch.NONE,
}

# FSDP2 changed what reduce_dtype=None means. A model keeps its numerics when it switches to Shoal.
_REDUCES_IN_ORIGINAL_DTYPE = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 15)


@dataclass(frozen=True, kw_only=True)
class Settings:
    mesh: DeviceMesh
    mp_policy: MixedPrecisionPolicy
    offload_policy: OffloadPolicy
    ignored_params: frozenset[nn.Parameter]
    buffer_dtype: torch.dtype | None
    limit_all_gathers: bool
    use_orig_params: bool
    replicated: bool = False
    dp_mesh_dims: Any = None
    reshard_after_forward: bool | int | None = None
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None
    forward_prefetch: bool = True
    backward_prefetch: Literal["pre", "post"] | None = "pre"
    shared_weights: bool | None = None
    writes_weights: bool = False
    sync_buffers: bool | None = None
    # Whether the program named FSDP2.
    stands_in: bool = False

    def __post_init__(self) -> None:
        for name, kinds in {
            "mesh": (DeviceMesh,),
            "mp_policy": (MixedPrecisionPolicy,),
            "offload_policy": (OffloadPolicy,),
            "buffer_dtype": (torch.dtype, type(None)),
            "limit_all_gathers": (bool,),
            "use_orig_params": (bool,),
            "forward_prefetch": (bool,),
            "writes_weights": (bool,),
            "shared_weights": (bool, type(None)),
            "sync_buffers": (bool, type(None)),
        }.items():
            if not isinstance(getattr(self, name), kinds):
                raise TypeError(f"shoal: {name} must be a {kinds[0].__name__}, not {getattr(self, name)!r}")
        if self.dp_mesh_dims is not None and not hasattr(self.dp_mesh_dims, "shard_names"):
            raise TypeError(f"shoal: dp_mesh_dims must be a DataParallelMeshDims, not {self.dp_mesh_dims!r}")
        if self.mesh.get_coordinate() is None:
            raise ValueError(f"shoal: rank {self.mesh.get_rank()} is not in the mesh {self.mesh}")
        if self.backward_prefetch not in _BACKWARD_PREFETCH:
            raise ValueError(f"shoal: backward_prefetch must be 'pre', 'post' or None, not {self.backward_prefetch!r}")
        choice = self.reshard_after_forward
        if not (choice is None or isinstance(choice, bool) or (type(choice) is int and choice > 0)):
            raise ValueError(f"shoal: reshard_after_forward must be None, a bool or a group size, not {choice!r}")

    def keeps_dtype(self, name: str, parameter: nn.Parameter) -> bool:
        override = getattr(self.mp_policy, "param_dtype_override_fn", None)
        dtype = override(parameter) if override else None
        if dtype not in (None, self.mp_policy.param_dtype, parameter.dtype):
            raise ValueError(
                f"shoal: param_dtype_override_fn returned {dtype} for {name}. "
                "It must return None, param_dtype or the parameter's own dtype."
            )
        return dtype == parameter.dtype

    @property
    def reshard_size(self) -> int:
        size = self.reshard_after_forward
        return size if type(size) is int else 0

    @property
    def offloads(self) -> bool:
        return isinstance(self.offload_policy, CPUOffloadPolicy)

    def groups(self, mesh: DeviceMesh, dims: Any) -> Groups:
        return Groups(mesh, dims, replicated=self.replicated, reshard_size=self.reshard_size)

    def core(
        self, device: torch.device, parameters: Sequence[torch.Tensor], modules: Iterable[nn.Module]
    ) -> native.UnitOptions:
        param_dtype, reduce_dtype = self.mp_policy.param_dtype, self.mp_policy.reduce_dtype
        dtypes = [parameter.dtype for parameter in parameters if parameter.is_floating_point()]
        wanted = [each.grad_dtype or each.dtype for each in parameters if each.is_floating_point()]
        if reduce_dtype is None and (wanted != dtypes or (param_dtype and dtypes and _REDUCES_IN_ORIGINAL_DTYPE)):
            reduce_dtype = reduce(torch.promote_types, wanted)
        options = native.UnitOptions(device, param_dtype, reduce_dtype)
        choice = self.reshard_after_forward
        options.reshard_after_forward = False if self.replicated else choice if isinstance(choice, bool) else None
        options.reshard_size = self.reshard_size
        options.offload, options.pin_memory = self.offloads, getattr(self.offload_policy, "pin_memory", True)
        options.shared_weights = self.shared_weights
        embeddings = (each for each in modules if isinstance(each, (nn.Embedding, nn.EmbeddingBag)))
        options.writes_weights = self.writes_weights or any(each.max_norm is not None for each in embeddings)
        options.use_orig_params = self.use_orig_params
        options.limit_all_gathers = self.limit_all_gathers
        options.forward_prefetch = self.forward_prefetch
        options.backward_prefetch = _BACKWARD_PREFETCH[self.backward_prefetch]
        return options
