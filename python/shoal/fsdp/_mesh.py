"""Turns a DeviceMesh into the groups that the engine uses, and into DTensor layouts."""

import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from shoal._C import fsdp as native

# By a mesh's last group, so that all units use the same ones and they end with it, and then by their ranks.
_regroupings: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, dist.ProcessGroup]]
_regroupings = weakref.WeakKeyDictionary()


def default_mesh() -> DeviceMesh:
    """All ranks, on the accelerator if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not dist.is_initialized():
        dist.init_process_group(None if accelerator else "shoal")
    return init_device_mesh(accelerator.type if accelerator else "cpu", (dist.get_world_size(),))


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def make_dtensor(local: torch.Tensor, spec: DTensorSpec) -> DTensor:
    """Unlike DTensor.from_local, holds `local` itself, whose storage the engine moves."""
    return DTensor(local, spec, requires_grad=False)


def _regroup(mesh: DeviceMesh, size: int) -> dist.ProcessGroup:
    """This rank's group, when the mesh's ranks are taken `size` at a time."""
    ranks = mesh.mesh.reshape(-1, size)
    made, key = _regroupings.setdefault(mesh.get_group(mesh.ndim - 1), {}), str(ranks.tolist())
    if key not in made:
        made[key] = DeviceMesh(mesh.device_type, ranks).get_group(1)
    return made[key]


class Groups:
    """Where one unit lives. The last dimension of the mesh shards it, unless it is replicated."""

    def __init__(self, mesh: DeviceMesh, *, replicated: bool, reshard_size: int) -> None:
        self.mesh = mesh
        self.device = _device_of(mesh)
        self.shard = None if replicated else mesh.get_group(mesh.ndim - 1)
        self.replicas = None
        if replicated and mesh.ndim == 1:
            self.replicas = mesh.get_group()
        elif replicated:
            self.replicas = mesh._flatten().get_group() if mesh.mesh_dim_names else _regroup(mesh, mesh.size())
        elif mesh.ndim == 2:
            self.replicas = mesh.get_group(0)
        self.reshard = None
        if self.shard is not None and native.needs_reshard_group(reshard_size, mesh.shape[-1]):
            self.reshard = _regroup(mesh, reshard_size)

    def core(self) -> native.Mesh:
        return native.Mesh(self.device, self.shard, self.replicas, self.reshard)

    def spec(self, shape: Sequence[int], dtype: torch.dtype) -> DTensorSpec:
        last = Shard(0) if self.shard is not None and shape else Replicate()
        meta = TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), dtype)
        return DTensorSpec(self.mesh, (*[Replicate()] * (self.mesh.ndim - 1), last), meta)

    def cut(self, whole: torch.Tensor) -> DTensor:
        """A copy of this rank's rows of `whole`, without communication."""
        spec = self.spec(whole.shape, whole.dtype)
        return make_dtensor(own_rows(whole.detach(), spec).clone(memory_format=torch.contiguous_format), spec)


def own_rows(whole: torch.Tensor, spec: DTensorSpec) -> torch.Tensor:
    if not spec.placements[-1].is_shard():
        return whole
    first, count = native.owned_rows(len(whole), spec.mesh.shape[-1], spec.mesh.get_local_rank(spec.mesh.ndim - 1))
    return whole[first : first + count]


def all_reduce_max(tensor: torch.Tensor, mesh: DeviceMesh, label: str) -> None:
    device = _device_of(mesh)
    for group in mesh.get_all_groups():
        native.Mesh(device, group, None, None).maximum(device, label, tensor)


def _device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())
