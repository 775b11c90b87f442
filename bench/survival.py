"""What a death costs, and what protection costs while nobody dies, on the wide GPT with 2 ranks."""

import contextlib
import importlib.util
import math
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ranks import FORK

# isort: split
import psutil
import torch
import torch.distributed as dist
from torch.nn import functional

import shoal
from architectures import SHAPES, VOCABULARY, Gpt
from namespaces import Network
from training import proportional_bytes

JOB = Path(__file__).with_name("surviving_job.py")
SECONDS, KILLS = 60, 3
OPTIMIZERS: dict[str, Callable[[Iterable[torch.Tensor]], torch.optim.Optimizer]] = {
    "shoal.AdamW": shoal.AdamW,
    "torch's AdamW": torch.optim.AdamW,
    "SGD with momentum": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
}


class Step(NamedTuple):
    number: float
    began: float
    ended: float


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _command(way: str, folder: Path, steps_between_saves: int) -> list[str]:
    if way == "torchft":
        return [sys.executable, str(JOB.with_name("torchft_launcher.py")), str(folder)]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1000"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={_free_port()}"]
    spares = ["--spares", "1"] if way == "memory" else []
    launcher = torchrun if way == "checkpoints" else ["shoal", "run", "-n", "2", *spares, sys.executable]
    return [*launcher, str(JOB), str(folder), way, str(steps_between_saves)]


def run_with_kills(way: str, kills: Iterable[float], seconds: float, saves: int = 0) -> tuple[list[Step], list[float]]:
    """Returns the steps and the moments of the kills, counted from the end of the third step. Ranks die in turn.

    `saves` is the number of steps between two checkpoints. A kill that finds its rank still dead is left out.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, moments = Path(name), []
        log = folder / "log"
        log.touch()
        with subprocess.Popen(command := _command(way, folder, saves), stderr=subprocess.DEVNULL) as job:
            try:
                deadline = time.monotonic() + 120
                while log.read_text().count("\n") < 3:
                    if job.poll() is not None or time.monotonic() > deadline:
                        sys.exit(f"The job did not start. Try: {' '.join(command)}")
                    time.sleep(0.1)
                first, _, start = map(float, log.read_text().splitlines()[2].split())
                for number, moment in enumerate(kills):
                    time.sleep(max(start + moment - time.monotonic(), 0))
                    victim = int((folder / f"process-{number % 2}").read_text())
                    with contextlib.suppress(OSError):
                        if name in Path(f"/proc/{victim}/cmdline").read_text():
                            os.kill(victim, signal.SIGKILL)
                            moments.append(time.monotonic() - start)
                time.sleep(max(start + seconds - time.monotonic(), 0))
                lines = [[float(word) for word in line.split()] for line in log.read_text().splitlines()[3:]]
            finally:
                job.terminate()
    return [Step(number - first, began - start, ended - start) for number, began, ended in lines], moments


def pause() -> dict[str, float]:
    """Median seconds from a kill until the next step begins, and until it ends."""
    steps, kills = run_with_kills("memory", [2.5 * number + random.random() for number in range(1, 5)], 13)
    firsts = [(next(step for step in steps if step.began > kill), kill) for kill in kills]
    return {
        "until a step begins": statistics.median(step.began - kill for step, kill in firsts),
        "until it ends": statistics.median(step.ended - kill for step, kill in firsts),
    }


def best_interval(seconds_between_kills: float) -> int:
    """The steps between two checkpoints that lose the least, by Young's formula, from what a save costs here."""
    every = 4
    plain, saving = (run_with_kills("checkpoints", [], 8, saves)[0][-1] for saves in (0, every))
    step = plain.ended / plain.number
    save = max(every * (saving.ended / saving.number - step), 0)
    return max(round(math.sqrt(2 * save * seconds_between_kills) / step), 1)


def progress(seed: int, saves: int) -> dict[str, Any]:
    """For each way, its steps in a second undisturbed, and each step's end and number under the same kills.

    One kill falls at a random moment of each of the run's equal parts.
    """
    chance = random.Random(seed)
    kills = [(part + chance.random()) * SECONDS / KILLS for part in range(KILLS)]
    ways = {"Shoal": "memory", "torchrun and checkpoints": "checkpoints"}
    if importlib.util.find_spec("torchft"):
        ways["torchft"] = "torchft"
    results = {}
    for name, way in ways.items():
        calm = run_with_kills(way, [], SECONDS / 5, saves)[0][-1]
        curve = [(step.ended, step.number) for step in run_with_kills(way, kills, SECONDS, saves)[0]]
        results[name] = {"undisturbed": calm.number / calm.ended, "curve": curve}
    return results


def _job_memory(launcher: psutil.Process) -> int:
    """A memory file counts whole, whether or not any process has mapped it. The spare counts too."""
    files, private = {}, 0
    for process in (launcher, *launcher.children(recursive=True)):
        with contextlib.suppress(OSError, IndexError):
            private += 1024 * int(
                Path(f"/proc/{process.pid}/smaps_rollup").read_text().split("Pss_Anon:")[1].split()[0]
            )
            for file in Path(f"/proc/{process.pid}/fd").iterdir():
                if "memfd:" in os.readlink(file):
                    facts = file.stat()
                    files[facts.st_ino] = 512 * facts.st_blocks
    return private + sum(files.values())


def recovery_memory(way: str) -> dict[str, float]:
    """The peaks in MiB while the job trains, and from a kill at a random moment until it has trained again."""
    samples: list[tuple[float, int]] = []
    is_over = threading.Event()

    def sample() -> None:
        while not is_over.wait(0.005):
            with contextlib.suppress(psutil.NoSuchProcess):
                samples.extend((time.monotonic(), _job_memory(each)) for each in psutil.Process().children())

    (sampler := threading.Thread(target=sample)).start()
    try:
        run_with_kills(way, [kill := 3 + random.random()], 7)
    finally:
        is_over.set()
        sampler.join()
    killed = samples[-1][0] - 7 + kill
    return {
        "training": max(size for moment, size in samples if killed - 3 < moment < killed - 0.5) / 2**20,
        "recovery": max(size for moment, size in samples if moment > killed - 0.5) / 2**20,
    }


def _steps(optimizer_name: str, redundancy: int, *, is_protected: bool) -> Iterator[None]:
    """Makes a step for each item after the first."""
    shape = SHAPES["wide"]
    text = torch.randint(VOCABULARY, (shape.sequences, shape.tokens + 1))
    with torch.device("meta"):
        model = Gpt(shape)
    for unit in (*model.layers, model):
        shoal.fully_shard(unit)
    shoal.materialize(model)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    for _ in shoal.protect(model, optimizer, redundancy=redundancy).steps(10**6) if is_protected else range(10**6):
        yield
        functional.cross_entropy(model(text[:, :-1]).flatten(end_dim=1), text[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


def _train(optimizer_name: str, redundancy: int, rounds: int, *, protects: bool) -> list[float]:
    """The seconds of each round. Of several, every second is protected, and a single one is if `protects`."""
    dist.init_process_group("shoal")
    torch.manual_seed(0)
    jobs = [
        _steps(optimizer_name, redundancy, is_protected=on) for on in ((False, True) if rounds > 1 else (protects,))
    ]

    def take(steps: int, job: Iterator[None]) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            next(job)
        return time.perf_counter() - began

    for job in jobs:
        next(job)
    if rounds > 1:
        # A copy then leaves with a round's first step, and does not travel in the other model's time.
        take(redundancy - 1, jobs[-1])
    seconds = [take(max(5, redundancy), job) for job in jobs * rounds]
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
