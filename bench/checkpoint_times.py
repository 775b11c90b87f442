"""Times shoal.save and shoal.load beside torch.distributed.checkpoint, on the same sharded model and AdamW state.

    python bench/checkpoint_times.py [--ranks 2] [--gigabytes 1] [--launches 5] [--folder DIR] [--s3 | --tensors 20000]

Each figure is the median of the launches. A launch has new processes, which first do everything with a tiny model.

Both flush their files to the disk, and both save over their previous checkpoint. A warm load finds the files in the
page cache; for a cold one they are dropped from it first.

With --s3 each launch has a new SeaweedFS server on loopback, and only Shoal has a previous checkpoint to delete. A
plain copy, in which each rank moves as many bytes from and to memory in parallel requests, shows what the server gives.
The stall is how long async_save takes to return. PyTorch's settings are those of torch 2.16.

With --tensors the model has that many tiny parameters, and the figures are Shoal's processor time on each rank.
"""

import argparse
import contextlib
import json
import os
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # An optimizer imports it, which would otherwise happen in every launch.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shoal
from s3_servers import BUCKET, keep_clients_on_loopback, plain_client, serve

WIDTH = 1024
BYTES_PER_PARAMETER = 12
COPY_BYTES = 16 << 20
COPY_THREADS = 8
TORCH_WRITER: dict[str, Any] = {"thread_count": 16, "sync_files": False}
TORCH_READER: dict[str, Any] = {"max_batch_bytes": 32 << 20}

Job = tuple[nn.Module, torch.optim.Optimizer]


def build(layers: int, width: int) -> Job:
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    for module in (*model, model) if width == WIDTH else (model,):
        shoal.fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        moments = {name: parameter.detach().clone() for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    return model, optimizer


def bytes_of(job: Job) -> int:
    return BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in job[0].parameters())


def save_with_torch(path: Path | str, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    writer = dcp.FileSystemWriter(path) if isinstance(path, Path) else dcp.FsspecWriter(path, **TORCH_WRITER)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, storage_writer=writer)


def load_with_torch(path: Path | str, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    reader = dcp.FileSystemReader(path) if isinstance(path, Path) else dcp.FsspecReader(path, **TORCH_READER)
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, storage_reader=reader)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


def drop_from_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Launch:
    """One rank's side of it. A later figure replaces an earlier one."""

    def __init__(self, number: int, folder: Path, clock: Callable[[], float]) -> None:
        self.folder = folder
        self.seconds: dict[str, float] = {}
        self._number, self._clock = number, clock

    @contextlib.contextmanager
    def timing(self, action: str, name: str) -> Iterator[None]:
        dist.barrier()
        started = self._clock()
        yield
        dist.barrier()
        self.seconds[f"{action}: {name}"] = self._clock() - started

    def in_turn(self, ways: dict[str, Any]) -> list[tuple[str, Any]]:
        """Each launch begins with another."""
        items, first = list(ways.items()), self._number % len(ways)
        return items[first:] + items[:first]


WAYS: dict[str, tuple[Callable[..., object], Callable[..., object]]] = {
    "torch": (save_with_torch, load_with_torch),
    "shoal": (shoal.save, shoal.load),
}


def on_disk(launch: Launch, job: Job) -> None:
    for name, (save, load) in launch.in_turn(WAYS):
        save(path := launch.folder / name, *job)
        with launch.timing("save", name):
            save(path, *job)
        with launch.timing("warm load", name):
            load(path, *job)
        drop_from_cache(path)
        with launch.timing("cold load", name):
            load(path, *job)


def plain_copy(share: int) -> tuple[Callable[..., object], Callable[..., object]]:
    client, data = plain_client(os.environ["AWS_ENDPOINT_URL"]), bytearray(os.urandom(COPY_BYTES))
    parts = {f"copy/{dist.get_rank()}-{first}": bytes(data[: share - first]) for first in range(0, share, COPY_BYTES)}

    def for_all_parts(request: Callable[[str], object]) -> None:
        with ThreadPoolExecutor(COPY_THREADS) as pool:
            list(pool.map(request, parts))

    return (
        lambda *_: for_all_parts(lambda key: client.put_object(Bucket=BUCKET, Key=key, Body=parts[key])),
        lambda *_: for_all_parts(lambda key: len(client.get_object(Bucket=BUCKET, Key=key)["Body"].read())),
    )


def in_store(launch: Launch, job: Job) -> None:
    on_its_disk = str(launch.folder / "shoal")
    # The first copy of the state also pays for fresh memory.
    shoal.async_save(on_its_disk, *job).wait()
    for name, path in launch.in_turn({"shoal": f"s3://{BUCKET}/shoal", "shoal to disk": on_its_disk}):
        with launch.timing("stall", name):
            saving = shoal.async_save(path, *job)
        saving.wait()
    ways = WAYS | {"plain copy": plain_copy(bytes_of(job) // dist.get_world_size())}
    for name, (save, load) in launch.in_turn(ways):
        # No save pays for flushing the one before it.
        os.sync()
        drop_from_cache(launch.folder)
        with launch.timing("save", name):
            save(f"s3://{BUCKET}/{name}", *job)
        with launch.timing("load", name):
            load(f"s3://{BUCKET}/{name}", *job)


def with_tiny_tensors(launch: Launch, job: Job) -> None:
    for name, parts in {"weights": job[:1], "with AdamW": job}.items():
        for action, function in zip(("save", "load"), WAYS["shoal"], strict=True):
            with launch.timing(f"{action} on rank {dist.get_rank()}", name):
                function(launch.folder / "shoal", *parts)


def measure(rank: int, arguments: argparse.Namespace, number: int, folder: Path) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    dist.init_process_group("shoal", init_method=f"file://{folder}/store", rank=rank, world_size=arguments.ranks)
    launch = Launch(number, folder, time.process_time if arguments.tensors else time.perf_counter)
    run = with_tiny_tensors if arguments.tensors else in_store if arguments.s3 else on_disk
    layers = max(round(arguments.gigabytes * 1e9 / BYTES_PER_PARAMETER / (WIDTH * (WIDTH + 1))), 1)
    run(launch, build(1, 4))
    run(launch, build(arguments.tensors // 2, 4) if arguments.tensors else build(layers, WIDTH))
    if rank == 0 or arguments.tensors:
        (folder / f"{rank}.json").write_text(json.dumps(launch.seconds))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--launches", type=int, default=5)
    parser.add_argument("--folder", help="a folder on the disk to measure (default: the temporary folder)")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--s3", action="store_true", help="save to SeaweedFS, whose weed must be on the PATH")
    kinds.add_argument("--tensors", type=int, help="measure the processor time of this many tiny parameters")
    arguments = parser.parse_args()
    keep_clients_on_loopback()
    seconds: dict[str, list[float]] = defaultdict(list)
    for number in range(arguments.launches):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, contextlib.ExitStack() as stack:
            if arguments.s3:
                os.environ["AWS_ENDPOINT_URL"] = stack.enter_context(serve("seaweedfs", folder))
            torch.multiprocessing.start_processes(
                measure, (arguments, number, Path(folder).resolve()), arguments.ranks, start_method="fork"
            )
            for report in Path(folder).glob("*.json"):
                for title, figure in json.loads(report.read_text()).items():
                    seconds[title].append(figure)
    for title, figures in sorted(seconds.items()):
        print(f"{title:28} {statistics.median(figures):7.3f} s, of", *(f"{each:.3f}" for each in figures))


if __name__ == "__main__":
    main()
