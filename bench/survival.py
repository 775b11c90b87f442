"""What a death costs, and what protection costs while nobody dies, on the wide GPT with 2 ranks."""

import importlib.util
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ranks import FORK

# isort: split
import torch
import torch.distributed as dist
from torch.nn import functional

import shoal
from architectures import SHAPES, VOCABULARY, Gpt
from namespaces import Network
from training import proportional_bytes

JOB = Path(__file__).with_name("surviving_job.py")
OPTIMIZERS: dict[str, Callable[[Iterable[torch.Tensor]], torch.optim.Optimizer]] = {
    "shoal.AdamW": shoal.AdamW,
    "AdamW, fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "SGD with momentum": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
}


class Step(NamedTuple):
    number: float
    began: float
    ended: float


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _command(way: str, folder: Path) -> list[str]:
    if way == "torchft":
        return [sys.executable, str(JOB.with_name("torchft_launcher.py")), str(folder)]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1000"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={_free_port()}"]
    spares = ["--spares", "1"] if way == "memory" else []
    launcher = torchrun if way == "checkpoints" else ["shoal", "run", "-n", "2", *spares, sys.executable]
    return [*launcher, str(JOB), str(folder), way]


def run_with_kills(way: str, interval: float, kills: int, seconds: float) -> tuple[list[Step], list[float]]:
    """Returns the steps and the moments of the kills, counted from the end of the third step. Ranks die in turn."""
    with tempfile.TemporaryDirectory() as name:
        folder, moments = Path(name), []
        log = folder / "log"
        log.touch()
        with subprocess.Popen(command := _command(way, folder), stderr=subprocess.DEVNULL) as job:
            try:
                deadline = time.monotonic() + 120
                while log.read_text().count("\n") < 3:
                    if job.poll() is not None or time.monotonic() > deadline:
                        sys.exit(f"The job did not start. Try: {' '.join(command)}")
                    time.sleep(0.1)
                first, _, start = map(float, log.read_text().splitlines()[2].split())
                for kill in range(kills):
                    time.sleep(start + (kill + 0.5) * interval - time.monotonic())
                    moments.append(time.monotonic() - start)
                    os.kill(int((folder / f"process-{kill % 2}").read_text()), signal.SIGKILL)
                time.sleep(start + seconds - time.monotonic())
                lines = [[float(word) for word in line.split()] for line in log.read_text().splitlines()[3:]]
            finally:
                job.terminate()
    return [Step(number - first, began - start, ended - start) for number, began, ended in lines], moments


def pause() -> dict[str, float]:
    """Median seconds from a kill until the next step begins, and until it ends."""
    steps, kills = run_with_kills("memory", 3, 4, 13)
    firsts = [(next(step for step in steps if step.began > kill), kill) for kill in kills]
    return {
        "until a step begins": statistics.median(step.began - kill for step, kill in firsts),
        "until it ends": statistics.median(step.ended - kill for step, kill in firsts),
    }


def progress() -> dict[str, list[tuple[float, float]]]:
    """Each step's end and its number, over 30 s."""
    ways = {"Undisturbed": ("nothing", 0), "Shoal": ("memory", 2), "torchrun and checkpoints": ("checkpoints", 2)}
    if importlib.util.find_spec("torchft"):
        ways["torchft"] = ("torchft", 2)
    runs = {name: run_with_kills(way, 15, kills, 30)[0] for name, (way, kills) in ways.items()}
    return {name: [(step.ended, step.number) for step in steps] for name, steps in runs.items()}


def throughput() -> dict[str, float]:
    """The steps that one protected job makes in 30 s."""
    runs = {name: run_with_kills("memory", 15, kills, 30)[0] for name, kills in (("Undisturbed", 0), ("Killed", 2))}
    return {name: steps[-1].number for name, steps in runs.items()}


def _train(optimizer_name: str, redundancy: int, rounds: int, *, protects: bool) -> list[float]:
    """The seconds of each round. Of several, every second is protected, and a single one is if `protects`."""
    dist.init_process_group("shoal")
    torch.manual_seed(0)
    shape, steppers = SHAPES["wide"], []
    text = torch.randint(VOCABULARY, (shape.sequences, shape.tokens + 1))
    for is_protected in (False, True) if rounds > 1 else (protects,):
        with torch.device("meta"):
            model = Gpt(shape)
        for unit in (*model.layers, model):
            shoal.fully_shard(unit)
        shoal.materialize(model)
        optimizer = OPTIMIZERS[optimizer_name](model.parameters())
        run: Any = shoal.protect(model, optimizer, redundancy=redundancy) if is_protected else optimizer
        steppers.append((model, optimizer, run))

    def take(steps: int, model: Gpt, optimizer: torch.optim.Optimizer, run: Any) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            functional.cross_entropy(model(text[:, :-1]).flatten(end_dim=1), text[:, 1:].flatten()).backward()
            run.step()
            optimizer.zero_grad()
        return time.perf_counter() - began

    if rounds > 1:
        # A copy then leaves with a round's first step, and does not travel in the other model's time.
        take(redundancy - 1, *steppers[-1])
    seconds = [take(max(5, redundancy), *stepper) for stepper in steppers * rounds]
    dist.destroy_process_group()
    return seconds


def _launch(body: Callable[[], list[float]], network: Network | None, *, samples: bool) -> tuple[list[float], int]:
    """Returns rank 0's result, and the most memory that the ranks added."""
    results, ready, port = FORK.SimpleQueue(), FORK.Barrier(3), _free_port()

    def be_rank(rank: int) -> None:
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        if network is not None:
            network.enter(rank)
        ready.wait(60)
        ready.wait(60)
        result = shoal.survive(body)()
        if rank == 0:
            results.put(result)

    shoal.survive, torch.optim.AdamW([torch.zeros(1)])  # Imports, before the fork.
    ranks = [FORK.Process(target=be_rank, args=(rank,), daemon=True) for rank in range(2)]
    for each in ranks:
        each.start()
    ready.wait(60)
    base = peak = sum(proportional_bytes(each.pid or 0) for each in ranks)
    ready.wait(60)
    while any(each.is_alive() for each in ranks):
        ranks[0].join(0.01 if samples else 1)
        if samples:
            peak = max(peak, sum(proportional_bytes(each.pid or 0) for each in ranks))
    if any(each.exitcode for each in ranks):
        sys.exit("A rank failed.")
    return results.get(), peak - base


def cost(optimizer: str, redundancy: int = 0, network: Network | None = None) -> dict[str, float]:
    """Protected over unprotected. For the time, one job trains two models in turns."""
    rounds = _launch(lambda: _train(optimizer, redundancy, 5, protects=True), network, samples=False)[0][2:]
    without, within = (
        _launch(lambda on=on: _train(optimizer, redundancy, 1, protects=on), network, samples=True)[1]  # type: ignore[misc]
        for on in (False, True)
    )
    ratios = (protected / plain for plain, protected in zip(rounds[::2], rounds[1::2], strict=True))
    return {"time": statistics.median(ratios), "memory": within / without}
