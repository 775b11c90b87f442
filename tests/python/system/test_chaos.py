"""A random rank is killed, frozen or misled at a random moment. No rank may hang, be wrong or blame the wrong one."""

import ctypes
import random
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from workloads import advance, blamed, collectives, training, with_a_straggler

from harness import run
from transports import LIBFABRIC, skip_without_libfabric

# Long enough that a healthy rank on a busy machine is not taken for a frozen one.
FREEZE_TIMEOUT = timedelta(seconds=2)
FAULTS = ("kill", "freeze", "mislead")
WORKLOADS = (collectives, training)


def pytest_generate_tests(metafunc):
    full = metafunc.config.getoption("--full-length", False)
    trials = {"plain": 500 if full else 12, "key": 100 if full else 3, "libfabric": 100 if full else 3}
    metafunc.parametrize("network, seed", [(name, seed) for name, count in trials.items() for seed in range(count)])


def signal_self_after(seconds, number):
    """Through a kernel timer, so that the signal lands wherever this process then is."""
    libc, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    event = (ctypes.c_int * 16)(0, 0, number)
    assert libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    assert libc.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, 0, 1 + int(seconds * 1e9)), None) == 0


def odd_call(kind, astray):
    """A call in which a rank that is `astray` differs in one way."""
    tensor = torch.ones(70_001 if astray and kind == "count" else 1234, dtype=torch.float16)
    if astray and kind == "dtype":
        tensor = tensor.bfloat16()
    try:
        if kind == "root" or (astray and kind == "collective"):
            dist.broadcast(tensor, int(astray))
        else:
            dist.all_reduce(tensor, dist.ReduceOp.MAX if astray and kind == "reduction" else dist.ReduceOp.SUM)
    finally:
        assert (tensor == 1).all(), "a mismatched call delivered data"
    raise AssertionError("a mismatched call succeeded")


def test_chaos(network, seed, key_file):
    draw = random.Random(seed)
    fault, workload = FAULTS[seed % 3], WORKLOADS[seed // 3 % 2]
    size = draw.randint(2, 7)
    victim, calm_steps, delay = draw.randrange(size), draw.randrange(6), draw.random() ** 2 * 0.02
    hosts = draw.choice([[0] * size, list(range(size)), *([draw.randrange(n) for _ in range(size)] for n in (3, 5))])
    slip = draw.choice(["count", "dtype", "reduction", "collective", "root", "extra call"])
    env = {"SHOAL_SHARED_WEIGHTS": draw.choice(["0", ""])}
    if network == "key":
        env |= {"SHOAL_KEY_FILE": str(key_file)}
    if network == "libfabric":
        skip_without_libfabric()
        env |= LIBFABRIC
    if network in ("key", "libfabric"):
        hosts = hosts if len(set(hosts)) > 1 else [rank % 2 for rank in range(size)]
    print(f"{fault} ({slip=}) of rank {victim} in {workload.__name__}, on {hosts=}, after {calm_steps} steps")

    def body(rank):
        steps = with_a_straggler(workload(seed), seed)
        dist.barrier()
        if fault == "freeze":
            dist.group.WORLD.set_timeout(FREEZE_TIMEOUT)
        try:
            advance(steps, calm_steps)
            if fault == "mislead" and slip != "extra call":
                odd_call(slip, astray=rank == victim)
            elif fault == "mislead" and rank == victim:
                dist.all_reduce(torch.ones(3, dtype=torch.int64))
            elif rank == victim:
                signal_self_after(delay, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            advance(steps, 10_000)
        except dist.DistError as error:
            return str(error)
        pytest.fail("the fault went unnoticed")

    doomed = [] if fault == "mislead" else [victim]
    # The group's own timeout lies beyond the deadline, so only a freeze can be found by waiting for it.
    errors = run(body, size, hosts=hosts, env=env, doomed=doomed, deadline=30)
    culprits = {0, 1} if fault == "mislead" and size == 2 else {victim}
    for rank in set(range(size)) - set(doomed):
        assert blamed(errors[rank]) == culprits, f"on rank {rank}: {errors[rank]}"
