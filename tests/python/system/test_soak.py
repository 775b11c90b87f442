"""Memory, descriptors, threads and mappings stay flat over a long run."""

import gc
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from workloads import advance, collectives, training

from harness import run

# Room for buffers that are touched late. Over a million calls it is four bytes for each.
MEMORY_SLACK_KIB = 4096
MAPPING_SLACK = 8


def resources():
    gc.collect(0)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "KiB": int(status["RssAnon"].split()[0]) + int(status["RssShmem"].split()[0]),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": sorted(name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm")),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
    }


def forget_a_call(rank):
    """Each rank drops a call's handle before the call can end. A thread then frees its tensors.

    That thread starts on first need, which a call that is waited for also has now and then: when its handle is dropped
    before the progress thread has let go of it.
    """
    for first in range(2):
        if rank != first:
            dist.recv(torch.empty(1), first)
        dist.all_reduce(torch.ones(1), async_op=True)
        if rank == first:
            dist.send(torch.ones(1), 1 - first)
        dist.barrier()


@pytest.mark.parametrize(
    ("env", "calls"),
    [({}, 1_000_000), ({"SHOAL_SHARED_WEIGHTS": "0"}, 100_000), ({"SHOAL_TRANSPORT": "tcp"}, 200_000)],
    ids=["shared", "gathered", "tcp"],
)
def test_soak(env, calls, pytestconfig):
    shrink = 1 if pytestconfig.getoption("--full-length", False) else 50
    calls, steps = calls // shrink, 2000 // shrink

    def body(rank):
        gc.freeze()  # Collecting would otherwise copy the pages that came from the parent.
        mixed, sharded = (
            collectives(0, (1, 7, 300, 5000, 40_000), (40, 40, 40, 5, 1)),
            training(0, stock_optimizer=True),
        )

        def stretch(calls, steps):
            for _ in range(steps):
                advance(mixed, calls // steps)
                forget_a_call(rank)
                next(sharded)
            sample = resources()
            dist.barrier()  # A peer that left now would close a connection under the count.
            return sample

        return [stretch(3000, 20), *(stretch(calls // 4, steps // 4) for _ in range(4))]

    for rank, (first, *later) in enumerate(run(body, 2, env=env, deadline=1800 // shrink + 120)):
        print(f"rank {rank}, over {calls} calls and {steps} steps:", first, *later, sep="\n  ")
        for sample in later:
            assert (sample["descriptors"], sample["threads"]) == (first["descriptors"], first["threads"])
            assert sample["KiB"] <= first["KiB"] + MEMORY_SLACK_KIB
            assert sample["mappings"] <= first["mappings"] + MAPPING_SLACK
