"""Runs a function on several real ranks, forked from the test's process."""

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

_PR_SET_PDEATHSIG = 1
_GRACE_AFTER_FAILURE = 5


def run(body, size, *, backend="shoal", env=None, hosts=None, timeout=60, deadline=120, doomed=(), **init_arguments):
    """Calls `body(rank)` in `size` processes and returns their results, which must pickle, in rank order.

    The test fails, with every rank's traceback, if a rank raises, crashes or is still running after `deadline` seconds.

    backend: for the default group, which has `timeout` seconds and gets `init_arguments`. With None no group is made,
        and `body` can meet its peers through `store_path()`.
    env: environment variables for all ranks, or a function from a rank to its own.
    hosts: a host number for each rank, so that one machine stands in for several.
    doomed: ranks that the test kills or freezes. Their results are None.
    """

    def be_rank(rank):
        os.environ.update((env(rank) if callable(env) else env) or {})
        if hosts is not None:
            os.environ["SHOAL_HOST"] = f"host{hosts[rank]}"
        if backend is not None:
            store = dist.FileStore(store_path(), size)
            wait = timedelta(seconds=timeout)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=wait, **init_arguments)
        result = body(rank)
        if backend is not None and dist.is_initialized():
            if backend == "gloo":
                dist.barrier()  # Gloo fails a slow rank's last call if a fast one has left.
            dist.destroy_process_group()
        return result

    with tempfile.TemporaryDirectory(prefix="shoal-test-") as directory:
        pids = {rank: _fork(be_rank, rank, Path(directory)) for rank in range(size)}
        codes = _wait(pids, doomed, deadline)
        results, failures = [None] * size, []
        for rank in sorted(set(range(size)) - set(doomed)):
            report = Path(directory, f"report{rank}")
            if codes.get(rank) == 0 and report.exists():
                results[rank] = pickle.loads(report.read_bytes())
            elif codes.get(rank) == 1 and report.exists():
                failures.append(f"rank {rank} raised:\n{report.read_text()}")
            elif rank in codes:
                failures.append(f"rank {rank} ended with status {codes[rank]}")
            else:
                failures.append(f"rank {rank} was still running; its stacks are on standard error")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return results


def store_path():
    """In a rank, a path for a FileStore that all ranks of the run share."""
    return os.path.join(os.environ["TEST_RUN_DIRECTORY"], "store")


def _fork(be_rank, rank, directory):
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        return pid
    code = 1
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        faulthandler.register(signal.SIGUSR2, file=2)
        torch.set_num_threads(1)  # Remakes the thread pool, which new threads would otherwise race to do.
        os.environ["TEST_RUN_DIRECTORY"] = str(directory)
        (directory / f"report{rank}").write_bytes(pickle.dumps(be_rank(rank)))
        code = 0
    except BaseException:
        (directory / f"report{rank}").write_text(traceback.format_exc())
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def _wait(running, doomed, seconds):
    """Returns the exit status of each rank that ended by itself, and kills the others."""
    codes, deadline = {}, time.monotonic() + seconds
    try:
        while set(running) - set(doomed) and time.monotonic() < deadline:
            time.sleep(0.005)
            for rank, pid in list(running.items()):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    del running[rank]
                    codes[rank] = os.waitstatus_to_exitcode(status)
                    if codes[rank] and rank not in doomed:
                        deadline = min(deadline, time.monotonic() + _GRACE_AFTER_FAILURE)
        for rank in set(running) - set(doomed):
            os.kill(running[rank], signal.SIGUSR2)
            time.sleep(0.2)
    finally:
        for pid in running.values():
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return codes
