"""Run by torchrun on 4 ranks: PyTorch's own parallelisms on Shoal, each against one process. It never imports Shoal."""

import copy
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANKS = 4


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6), nn.Linear(6, 7))


def batch(step):
    return torch.randn(2 * RANKS, 6, generator=torch.Generator().manual_seed(step))


def train(model, part=0, parts=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for step in range(3):
        model(batch(step).chunk(parts)[part]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def check(model):
    for actual, expected in zip(model.parameters(), train(make_model()).parameters(), strict=True):
        torch.testing.assert_close(actual.full_tensor() if isinstance(actual, DTensor) else actual, expected)


def sharded(mesh):
    model = make_model()
    return [fully_shard(module, mesh=mesh) for module in (model[0], model[2], model)]


def ddp(rank):
    check(train(nn.parallel.DistributedDataParallel(make_model()), rank, RANKS))


def ddp_with_a_hook_that_waits_in_callbacks(rank):
    model = nn.parallel.DistributedDataParallel(make_model())
    state = powerSGD_hook.PowerSGDState(None, 6, start_powerSGD_iter=2, min_compression_rate=0.1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    weights = [torch.empty(8, 6) for _ in range(RANKS)]
    dist.all_gather(weights, train(model, rank, RANKS).module[0].weight.detach())
    assert all(torch.equal(weight, weights[0]) for weight in weights)


def fsdp2(rank):
    check(train(sharded(init_device_mesh("cpu", (RANKS,)))[-1], rank, RANKS))


def fsdp2_in_the_groups_memory(rank):
    modules = sharded(init_device_mesh("cpu", (RANKS,)))
    for module in modules:
        module.set_allocate_memory_from_process_group_for_comm(True)
    check(train(modules[-1], rank, RANKS))


def hybrid_fsdp2(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    check(train(sharded(mesh)[-1], rank, RANKS))


def tensor_parallelism(rank):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    check(train(parallelize_module(make_model(), init_device_mesh("cpu", (RANKS,)), plan)))


def pipelining(rank):
    torch.manual_seed(0)
    reference = nn.Sequential(*(nn.Linear(6, 6) for _ in range(RANKS)))
    layer = copy.deepcopy(reference[rank])
    schedule = Schedule1F1B(PipelineStage(layer, rank, RANKS, torch.device("cpu")), RANKS, loss_fn=nn.MSELoss())
    schedule.step(*([batch(0)] if rank == 0 else []), **({"target": batch(1)} if rank == RANKS - 1 else {}))
    nn.MSELoss()(reference(batch(0)), batch(1)).backward()
    torch.testing.assert_close(layer.weight.grad, reference[rank].weight.grad)


def distributed_checkpoint(rank):
    dcp.save(train(sharded(init_device_mesh("cpu", (RANKS,)))[-1], rank, RANKS).state_dict(), checkpoint_id=sys.argv[1])
    model = sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))[-1]
    dcp.load(model.state_dict(), checkpoint_id=sys.argv[1])
    check(model)


if __name__ == "__main__":
    dist.init_process_group("shoal")
    for scenario in (
        *(ddp, ddp_with_a_hook_that_waits_in_callbacks, fsdp2, fsdp2_in_the_groups_memory, hybrid_fsdp2),
        *(tensor_parallelism, pipelining, distributed_checkpoint),
    ):
        scenario(dist.get_rank())
    # The process exits with its groups alive, a receive that nobody answers and a call that nobody waits for.
    dist.irecv(torch.ones(1), dist.get_rank(), tag=1).get_future().then(lambda _: None)
    dist.all_reduce(torch.ones(100_000), async_op=True).get_future().then(lambda _: print("all scenarios passed"))
