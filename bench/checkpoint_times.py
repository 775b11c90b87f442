"""Times shoal.save and shoal.load beside torch.distributed.checkpoint, on the same sharded model and AdamW state.

    python bench/checkpoint_times.py [--ranks 2] [--gigabytes 1] [--rounds 5] [--folder DIR]

Both flush their files to the disk, and both save over their previous checkpoint. The two take turns, and each figure is
the median of the rounds. A warm load finds the files in the page cache; for a cold one they are dropped from it first.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shoal

WIDTH = 1024
BYTES_PER_PARAMETER = 12


def build(gigabytes: float) -> tuple[nn.Module, torch.optim.Optimizer]:
    layers = max(round(gigabytes * 1e9 / BYTES_PER_PARAMETER / (WIDTH * (WIDTH + 1))), 1)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    for module in (*model, model):
        shoal.fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def save_with_torch(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)


def load_with_torch(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


def drop_from_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(rank: int, arguments: argparse.Namespace, folder: Path) -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    dist.init_process_group("shoal", init_method=f"file://{folder}/store", rank=rank, world_size=arguments.ranks)
    model, optimizer = build(arguments.gigabytes)
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)

    def timed(action: str, name: str, function: Callable[..., object]) -> None:
        dist.barrier()
        started = time.perf_counter()
        function(folder / name, model, optimizer)
        dist.barrier()
        seconds[action, name].append(time.perf_counter() - started)

    for _ in range(1 + arguments.rounds):
        for name, save, load in (("torch", save_with_torch, load_with_torch), ("shoal", shoal.save, shoal.load)):
            timed("save", name, save)
            timed("warm load", name, load)
            drop_from_cache(folder / name)
            timed("cold load", name, load)

    if rank == 0:
        size = sum(path.stat().st_size for path in (folder / "shoal").rglob("*.safetensors"))
        print(f"{size / 1e9:.2f} GB on {arguments.ranks} ranks\n{'':10} {'torch, s':>9} {'shoal, s':>9} {'ratio':>6}")
        for action in ("save", "warm load", "cold load"):
            theirs, ours = (statistics.median(seconds[action, name][1:]) for name in ("torch", "shoal"))
            print(f"{action:10} {theirs:9.3f} {ours:9.3f} {theirs / ours:6.2f}")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="a folder on the disk to measure (default: the temporary folder)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        torch.multiprocessing.start_processes(
            measure, (arguments, Path(folder).resolve()), arguments.ranks, start_method="fork"
        )


if __name__ == "__main__":
    main()
