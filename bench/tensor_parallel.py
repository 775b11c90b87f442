"""Times the deep GPT's training step when it is both sharded and tensor-parallel, on 2 by 2 ranks."""

from typing import Any

from training import Step, time_in_turns

# isort: split
import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import shoal
from architectures import SHAPES, VOCABULARY, Gpt

_SHAPE = SHAPES["deep"]


def _split_and_shard(model: Gpt, fully_shard: Any) -> int:
    """Returns this rank's number among those that see different text."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tensor"))
    plan = {f"{part}_in": ColwiseParallel() for part in ("attention", "mlp")}
    for layer in model.layers:
        parallelize_module(layer, mesh["tensor"], plan | {name[:-2] + "out": RowwiseParallel() for name in plan})
        fully_shard(layer, mesh=mesh["shard"])
    fully_shard(model, mesh=mesh["shard"])
    return mesh.get_local_rank("shard")


def _make_step(engine: str) -> Step:
    torch.manual_seed(0)
    model = Gpt(_SHAPE)
    torch.manual_seed(_split_and_shard(model, shoal.fully_shard if engine == "Shoal" else fsdp.fully_shard))
    text = torch.randint(VOCABULARY, (_SHAPE.sequences, _SHAPE.tokens + 1))
    # DTensor's fused step takes one mesh at a time.
    meshes: dict[object, list[Any]] = {}
    for parameter in model.parameters():
        meshes.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": each} for each in meshes.values()], lr=1e-3, fused=True)

    def step() -> torch.Tensor:
        loss = functional.cross_entropy(model(text[:, :-1]).flatten(end_dim=1), text[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def step_times() -> dict[str, dict[str, float]]:
    return time_in_turns(("FSDP2 on Gloo", "FSDP2 on Shoal", "Shoal"), _make_step, _SHAPE.timed_steps, 4)
