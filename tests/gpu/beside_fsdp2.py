"""Step time and peak GPU memory of shoal.fully_shard beside FSDP2, each in fresh processes on the same backend."""

import statistics
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
from gpu_ranks import Transformer, random_tokens, run_on_gpu
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import shoal.fsdp

ENGINES = {"fsdp2": fsdp, "shoal": shoal.fsdp}
# The first keeps the GPU busy, and the second the CPU.
SHAPES = {
    "wide": ({"width": 2048, "heads": 16, "layers": 8}, (8, 1025)),
    "deep": ({"width": 256, "heads": 4, "layers": 32}, (4, 129)),
}
PLACEMENTS = [("nccl", 1), ("shoal", 2)]
WARM_UP_STEPS, TIMED_STEPS = 3, 9
LOSS_TOLERANCE = 0.02


def measure(engine, shape, rank):
    sizes, batch = SHAPES[shape]
    with torch.device("cuda"):
        model = Transformer(**sizes)
    policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model.shard(engine.fully_shard, mesh=init_device_mesh("cuda", (dist.get_world_size(),)), mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens = random_tokens(dist.get_world_size(), *batch)[rank]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()

    seconds = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    memory = torch.cuda.max_memory_allocated() / 2**20, torch.cuda.max_memory_reserved() / 2**20
    return 1000 * statistics.median(seconds[WARM_UP_STEPS:]), *memory, loss.item()


def main():
    print(f"torch {torch.__version__}; median step and peak memory of rank 0")
    print("shape  backend  ranks  engine  step ms  allocated MiB  reserved MiB    loss", flush=True)
    for shape in SHAPES:
        for backend, size in PLACEMENTS:
            losses = []
            for name, engine in ENGINES.items():
                step, allocated, reserved, loss = run_on_gpu(partial(measure, engine, shape), size, backend)[0]
                figures = f"{step:9.1f}{allocated:15.0f}{reserved:14.0f}{loss:8.4f}"
                print(f"{shape:7}{backend:9}{size:5}  {name:6}{figures}", flush=True)
                losses.append(loss)
            if not abs(losses[0] - losses[1]) < LOSS_TOLERANCE:
                sys.exit("The two engines reached different losses.")


if __name__ == "__main__":
    main()
