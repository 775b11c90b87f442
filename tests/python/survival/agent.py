"""Restarts all ranks after a death, as torchrun's agent does, but by forks, so that a try takes milliseconds."""

import ctypes
import os
import pickle
import signal
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import harness

_PR_SET_PDEATHSIG = 1


class JobFailed(Exception):
    """It has what the ranks raised."""


def once(name):
    """True only for the first process of the job to ask."""
    try:
        Path(os.environ["TEST_RUN_DIRECTORY"], f"once-{name}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die_once(name="death"):
    if once(name):
        os.kill(os.getpid(), signal.SIGKILL)


def attempt():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def init(seconds=60):
    """A TCPStore's client that comes before its server waits half a second."""
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group(
        "shoal", init_method=f"file://{harness.store_path()}{attempt()}", timeout=timedelta(seconds=seconds), **place
    )


def run(body, sizes, *, restarts=10, env=None, deadline=120):
    """Returns each rank's result of `body(rank)`. `sizes` is a number, or has one for each of the first tries."""
    sizes = [sizes] if isinstance(sizes, int) else sizes

    def be_agent(_):
        for number in range(restarts + 1):
            results = _try(body, sizes[min(number, len(sizes) - 1)], number)
            if results is not None:
                return results
        return JobFailed("there were too many deaths")

    (outcome,) = harness.run(be_agent, 1, backend=None, env=env, deadline=deadline)
    if isinstance(outcome, JobFailed):
        raise outcome
    return outcome


def _try(body, size, number):
    variables = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "TORCHELASTIC_RESTART_COUNT": number}
    reports = [Path(os.environ["TEST_RUN_DIRECTORY"], f"try{number}-{rank}") for rank in range(size)]
    running = {os.fork() or _be_rank(body, rank, variables, reports[rank]) for rank in range(size)}
    codes, end = [], float("inf")
    while running and time.monotonic() < end:
        time.sleep(0.002)
        for process in list(running):
            if (ended := os.waitpid(process, os.WNOHANG))[0]:
                running.remove(process)
                codes.append(os.waitstatus_to_exitcode(ended[1]))
                # The others are killed wherever they have got to. An error may follow from a death not yet seen.
                end = min(end, time.monotonic() + (0 if codes[-1] < 0 else 1 if codes[-1] else float("inf")))
    for process in running:
        os.kill(process, signal.SIGKILL)
        os.waitpid(process, 0)
    if min(codes) < 0:
        return None if min(codes) in (-signal.SIGKILL, -signal.SIGALRM) else JobFailed(f"a rank crashed: {codes}")
    outcomes = [pickle.loads(each.read_bytes()) for each in reports if each.exists()]
    return JobFailed("\n".join(each for each in outcomes if isinstance(each, str))) if any(codes) else outcomes


def _be_rank(body, rank, variables, report):
    code = 1
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.environ.update(
            {name: str(value) for name, value in (variables | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        )
        torch.set_num_threads(1)  # As in harness.py.
        result = body(rank)
        signal.setitimer(signal.ITIMER_REAL, 0)
        report.write_bytes(pickle.dumps(result))
        code = 0
    except BaseException:
        report.write_bytes(pickle.dumps(traceback.format_exc()))
    finally:
        sys.stderr.flush()
        os._exit(code)
