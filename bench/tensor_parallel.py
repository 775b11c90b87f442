"""Times the deep GPT's training step when it is both sharded and tensor-parallel, on 2 by 2 ranks."""

import statistics
import time
from typing import Any

from ranks import run_ranks

# isort: split
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import shoal
from architectures import SHAPES, VOCABULARY, Gpt
from training import ENGINES, WARM_UP_STEPS

COMPARED = ("FSDP2 on Gloo", "FSDP2 on Shoal", "Shoal")


def _split_and_shard(model: Gpt, fully_shard: Any) -> int:
    """Returns this rank's number among those that see different text."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tensor"))
    plan = {f"{part}_in": ColwiseParallel() for part in ("attention", "mlp")}
    for layer in model.layers:
        parallelize_module(layer, mesh["tensor"], plan | {name[:-2] + "out": RowwiseParallel() for name in plan})
        fully_shard(layer, mesh=mesh["shard"])
    fully_shard(model, mesh=mesh["shard"])
    return mesh.get_local_rank("shard")


def step_time(engine: str) -> dict[str, float]:
    """Rank 0's median step, and its last loss."""
    shape = SHAPES["deep"]

    def measure() -> dict[str, float]:
        torch.manual_seed(0)
        model = Gpt(shape)
        torch.manual_seed(_split_and_shard(model, shoal.fully_shard if engine == "Shoal" else fsdp.fully_shard))
        text = torch.randint(VOCABULARY, (shape.sequences, shape.tokens + 1))
        # DTensor's fused step takes one mesh at a time.
        meshes: dict[object, list[Any]] = {}
        for parameter in model.parameters():
            meshes.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        optimizer = torch.optim.AdamW([{"params": each} for each in meshes.values()], lr=1e-3, fused=True)
        seconds = []
        for _ in range(WARM_UP_STEPS + shape.timed_steps):
            dist.barrier()
            begin = time.perf_counter()
            loss = functional.cross_entropy(model(text[:, :-1]).flatten(end_dim=1), text[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.perf_counter() - begin)
        dist.barrier()
        return {"ms": 1e3 * statistics.median(seconds[WARM_UP_STEPS:]), "loss": loss.item()}

    return run_ranks(measure, 4, ENGINES[engine])
