"""What the same bits on any number of ranks cost, over plain accumulation, on a GPT with 2 ranks."""

import os
import socket
import statistics
import sys
import time
from collections.abc import Iterable

from ranks import FORK

# isort: split
import torch
import torch.distributed as dist
from torch.nn import functional

import shoal
from architectures import VOCABULARY, Gpt, Shape

COUNT = 8
PLAIN, UNSYNCED, ORDERED = "Plain accumulation", "Accumulation without sync", "microbatches"


def _train(way: str, shape: Shape) -> float:
    """The median step in ms. The first call of microbatches changes the norm and AdamW, so each way has a job."""
    dist.init_process_group("shoal")
    with torch.device("meta"):
        model = Gpt(shape)
    for unit in (*model.layers, model):
        shoal.fully_shard(unit)
    shoal.materialize(model)
    optimizer, seconds = shoal.AdamW(model.parameters()), []
    text = torch.randint(VOCABULARY, (COUNT, shape.sequences, shape.tokens + 1))
    own = range(dist.get_rank(), COUNT, dist.get_world_size())
    for step in range(4):
        began = time.perf_counter()
        indices: Iterable[int] = shoal.microbatches(model, COUNT, seed=step) if way == ORDERED else own
        for index in indices:
            if way == UNSYNCED:
                model.set_requires_gradient_sync(index == own[-1])  # type: ignore[operator]
            rows = text[index]
            functional.cross_entropy(model(rows[:, :-1]).flatten(end_dim=1), rows[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    dist.destroy_process_group()
    return 1000 * statistics.median(seconds[1:])


def _launch(way: str, shape: Shape, hosts: int) -> float:
    results = FORK.SimpleQueue()
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    def be_rank(rank: int) -> None:
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ["SHOAL_HOST"] = f"host{rank % hosts}"
        results.put(_train(way, shape))

    ranks = [FORK.Process(target=be_rank, args=(rank,), daemon=True) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    if any(each.exitcode for each in ranks):
        sys.exit("A rank failed.")
    return float(max(results.get(), results.get()))


def times(shape: Shape, hosts: int) -> dict[str, float]:
    """Two hosts are simulated, and talk over loopback."""
    shoal.microbatches, torch.optim.AdamW([torch.zeros(1)])  # Imports, before the fork.
    return {way: _launch(way, shape, hosts) for way in (PLAIN, UNSYNCED, ORDERED)}
