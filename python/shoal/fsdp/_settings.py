"""Checks the arguments of fully_shard, and translates them for the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor, Shard

from shoal._C import fsdp as native
from shoal.fsdp._mesh import Groups
from shoal.fsdp._parameters import is_dense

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
    reshard_after_forward: bool | int | None = None
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None
    forward_prefetch: bool = True
    backward_prefetch: Literal["pre", "post"] | None = "pre"
    shared_weights: bool | None = None
    writes_weights: bool = False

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
        }.items():
            if not isinstance(getattr(self, name), kinds):
                raise TypeError(f"shoal: {name} must be a {kinds[0].__name__}, not {getattr(self, name)!r}")
        if self.mesh.ndim > 2:
            raise ValueError(
                f"shoal: the mesh must have one dimension, or two for hybrid sharding, not {self.mesh.ndim}"
            )
        if self.mesh.get_coordinate() is None:
            raise ValueError(f"shoal: rank {self.mesh.get_rank()} is not in the mesh {self.mesh}")
        if self.backward_prefetch not in _BACKWARD_PREFETCH:
            raise ValueError(f"shoal: backward_prefetch must be 'pre', 'post' or None, not {self.backward_prefetch!r}")
        choice, size = self.reshard_after_forward, self.mesh.shape[-1]
        divides = type(choice) is int and choice > 0 and size % choice == 0
        if not (choice is None or isinstance(choice, bool) or divides):
            raise ValueError(
                f"shoal: reshard_after_forward must be None, a bool or a group size that divides {size}, not {choice!r}"
            )

    def shards(self, name: str, parameter: nn.Parameter) -> bool:
        """Whether a parameter that no unit has yet is sharded or left as it is. Raises if neither is right."""
        if parameter in self.ignored_params:
            return False
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"shoal: parameter {name} has no shape yet. Run one forward before sharding.")
        if isinstance(parameter, DTensor):
            raise NotImplementedError(
                f"shoal: parameter {name} is already a DTensor, from tensor parallelism or PyTorch's fully_shard. "
                "Shoal cannot shard it further. Pass it in ignored_params, or use PyTorch's fully_shard for this model."
            )
        if not is_dense(parameter):
            if not parameter.requires_grad:
                return False
            raise NotImplementedError(
                f"shoal: parameter {name} is sparse or a tensor subclass, so it cannot be cut into rows. "
                "Freeze it, or pass it in ignored_params and reduce its gradient yourself."
            )
        if parameter.requires_grad and getattr(parameter, "grad_dtype", parameter.dtype) != parameter.dtype:
            raise NotImplementedError(f"shoal: parameter {name} sets grad_dtype. Use mp_policy.reduce_dtype instead.")
        placement = self.shard_placement_fn(parameter) if self.shard_placement_fn else None
        if placement is not None and not (type(placement) is Shard and placement.dim in (0, -parameter.dim())):
            raise NotImplementedError(
                f"shoal: shard_placement_fn returned {placement} for {name}, but Shoal shards only on dimension 0 of "
                "the unit's mesh. Return None or Shard(0)."
            )
        return True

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

    def groups(self) -> Groups:
        return Groups(self.mesh, replicated=self.replicated, reshard_size=self.reshard_size)

    def core(self, device: torch.device, parameters: Sequence[nn.Parameter]) -> native.UnitOptions:
        param_dtype, reduce_dtype = self.mp_policy.param_dtype, self.mp_policy.reduce_dtype
        dtypes = [parameter.dtype for parameter in parameters if parameter.is_floating_point()]
        if reduce_dtype is None and param_dtype is not None and dtypes and _REDUCES_IN_ORIGINAL_DTYPE:
            reduce_dtype = reduce(torch.promote_types, dtypes)
        options = native.UnitOptions(device, param_dtype, reduce_dtype)
        choice = self.reshard_after_forward
        options.reshard_after_forward = choice if isinstance(choice, bool) else None
        options.reshard_size = self.reshard_size
        options.offload, options.pin_memory = self.offloads, getattr(self.offload_policy, "pin_memory", True)
        options.shared_weights = self.shared_weights
        options.use_orig_params = self.use_orig_params
        options.limit_all_gathers = self.limit_all_gathers
        options.forward_prefetch = self.forward_prefetch
        options.backward_prefetch = _BACKWARD_PREFETCH[self.backward_prefetch]
        return options
