"""When a message's time counts, and what a receiver holds for a sender that runs ahead."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from layouts import on_each_transport

from harness import run

pytestmark = on_each_transport


def test_a_receive_may_stand_and_wait_sets_its_time(env):
    def body(rank):
        dist.barrier()
        group, token = dist.new_group(timeout=timedelta(seconds=0.3)), torch.tensor([rank])
        if rank == 1:
            dist.barrier()
            time.sleep(0.7)
            return dist.isend(token, 0, group).wait(timedelta(seconds=30))
        work = dist.irecv(token, 1, group)
        time.sleep(0.7)
        with pytest.raises(dist.DistBackendError, match="RECV from rank 1 is still running"):
            work.wait(timedelta(seconds=0.05))
        dist.barrier()
        work.wait(timedelta(seconds=30))
        assert token.item() == 1

    run(body, 2, env=env)


def test_every_other_wait_for_a_message_names_the_peer_at_the_timeout(env):
    def send_and_wait_for_the_group(group):
        work = dist.isend(torch.ones(2 << 20), 1, group)
        group._wait_for_pending_works()
        work.result()

    def body(rank):
        waits = (
            lambda group: dist.recv(torch.ones(1), 1, group),
            lambda group: dist.irecv(torch.ones(1), 1, group).get_future().wait(),
            send_and_wait_for_the_group,
        )
        for wait in waits:
            dist.barrier()
            group = dist.new_group()
            group.set_timeout(timedelta(seconds=0.2))
            if rank == 0:
                with pytest.raises(dist.DistBackendError, match=r"timed out after 0.2 s: rank 1 did not"):
                    wait(group)
        dist.barrier()

    run(body, 2, env=env, deadline=30)


@pytest.mark.parametrize("count", [16_000, 2_000_000])
def test_a_receivers_memory_is_bounded(env, count):
    messages = 25_000_000 // count

    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) / 256

    def body(rank):
        tensor, token = torch.full((count,), float(rank)), torch.ones(1)
        dist.barrier()
        before = resident_mib()
        if rank == 1:
            for work in [*(dist.isend(tensor, 0) for _ in range(messages)), dist.isend(token, 0, tag=1)]:
                work.wait()
            return
        dist.recv(token, 1, tag=1)
        # A provider of libfabric fills a pool of its own on first use.
        assert resident_mib() - before < (40 if os.environ.get("SHOAL_TRANSPORT") == "libfabric" else 20)
        for _ in range(messages):
            dist.recv(tensor.zero_(), 1)
            assert tensor[-1] == 1

    run(body, 2, env=env)
