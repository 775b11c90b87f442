"""Random ways to lay a model over a mesh, and a model that computes the same in all of them."""

import functools
import math
import random
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import shoal

HAS_DP_MESH_DIMS = hasattr(fsdp, "DataParallelMeshDims")
DATA_DIMS = ("replicate", "shard", "context")


class Layer(nn.Module):
    """Uses its parameters whole, however tensor parallelism has cut them."""

    def __init__(self, inputs, outputs, depth):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(*depth, outputs, inputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        weight, bias = map(self.assemble, (self.weight, self.bias))
        return torch.tanh(x @ weight.reshape(-1, *weight.shape[-2:]).sum(0).T + bias)

    @staticmethod
    def assemble(parameter):
        if not isinstance(parameter, DTensor):
            return parameter
        assert parameter.to_local().is_contiguous()
        if any(each.is_shard() for each in parameter.placements):
            return parameter.full_tensor()
        # Each rank finds only its share of the gradient, as for a sequence-parallel norm.
        mesh = parameter.device_mesh
        copies = math.prod(mesh[name].size() for name in mesh.mesh_dim_names if name not in DATA_DIMS)
        local = parameter.to_local(grad_placements=[Partial()] * mesh.ndim)
        return local.detach() + (local - local.detach()) / copies


def make_model(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    widths = [5, *(chance.choice([1, 3, 4, 6, 7, 8, 12]) for _ in range(3))]
    depths = [chance.choice([(), (), (1,), (3,), (4,)]) for _ in range(3)]
    return nn.Sequential(*(Layer(widths[index], widths[index + 1], depth) for index, depth in enumerate(depths)))


@functools.cache
def make_mesh(sizes):
    return init_device_mesh("cpu", tuple(size for _, size in sizes), mesh_dim_names=tuple(name for name, _ in sizes))


def mesh_shapes(world):
    shapes = [[("shard", world)], [("shard", 1), ("tensor", world)]]
    for first in (size for size in range(2, world) if world % size == 0):
        pairs = [("shard", "tensor"), ("shard", "tensor"), ("tensor", "shard"), ("replicate", "shard")]
        pairs += [("shard", "context")] * HAS_DP_MESH_DIMS
        shapes += [[(outer, first), (inner, world // first)] for outer, inner in pairs]
        shapes += [[("replicate", first), ("shard", 1), ("tensor", world // first)]]
    if world == 8:
        shapes = [[("replicate", 2), ("shard", 2), ("tensor", 2)], [("shard", 2), ("expert", 2), ("tensor", 2)]]
        shapes += [[("shard", 2), ("context", 2), ("tensor", 2)]] * HAS_DP_MESH_DIMS
    return [tuple(shape) for shape in shapes]


class Layout(NamedTuple):
    """A description that all ranks draw alike."""

    sizes: tuple
    on_full_mesh: bool
    # For each parameter: its placements on the other dimensions, or None if it is plain, and the dimension to shard.
    parameters: list
    reshard_after_forward: bool | None

    @classmethod
    def draw(cls, chance, model):
        sizes = chance.choice(mesh_shapes(dist.get_world_size()))
        on_full_mesh = "context" in dict(sizes) or (HAS_DP_MESH_DIMS and chance.random() < 0.4)
        others = [name for name, _ in sizes if name not in DATA_DIMS]
        parameters = []
        for parameter in model.parameters():
            choices = [Replicate(), *map(Shard, range(parameter.dim()))]
            is_plain = not on_full_mesh and (not others or chance.random() < 0.25)
            placed = None if is_plain else {name: chance.choice(choices) for name in others}
            parameters.append((placed, chance.randrange(-parameter.dim(), parameter.dim())))
        return cls(sizes, on_full_mesh, parameters, chance.choice([None, True, False]))

    @property
    def data_mesh(self):
        return make_mesh(self.sizes)[tuple(name for name, _ in self.sizes if name in DATA_DIMS)]

    def shares(self):
        """This rank's number among those that see different data, and how many there are."""
        return self.data_mesh.mesh.flatten().tolist().index(dist.get_rank()), self.data_mesh.size()

    def apply(self, model, fully_shard=shoal.fully_shard, **options):
        mesh, dims = make_mesh(self.sizes), {}
        for (name, parameter), (placed, dim) in zip(list(model.named_parameters()), self.parameters, strict=True):
            if placed is not None:
                own = mesh if self.on_full_mesh else mesh[tuple(placed)]
                placements = [placed.get(each, Replicate()) for each in own.mesh_dim_names]
                parameter = nn.Parameter(distribute_tensor(parameter.detach(), own, placements, src_data_rank=None))
                index, key = name.split(".")
                setattr(model[int(index)], key, parameter)
            dims[parameter] = Shard(dim)
        options |= {"mesh": self.data_mesh, "shard_placement_fn": dims.get}
        if self.on_full_mesh:
            names = mesh.mesh_dim_names
            shard = tuple(name for name in names if name in DATA_DIMS[1:])
            options |= {
                "mesh": mesh,
                "dp_mesh_dims": fsdp.DataParallelMeshDims(shard, "replicate" if "replicate" in names else None),
            }
        for module in (model[0], model[1], model):
            fully_shard(module, reshard_after_forward=self.reshard_after_forward, **options)
        return model
