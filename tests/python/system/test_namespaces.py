"""Jobs whose hosts are network namespaces, each with its own address and its own loopback."""

import contextlib
import multiprocessing
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from workloads import advance, blamed, collectives, training

import namespaces
import shoal
from harness import run


@pytest.fixture
def make_network():
    with contextlib.ExitStack() as cleanup:

        def make(hosts, **options):
            try:
                return cleanup.enter_context(namespaces.network(hosts, **options))
            except namespaces.UnavailableError as error:
                pytest.skip(str(error))

        yield make


def join(network, hosts, rank):
    network.enter(hosts[rank])
    dist.init_process_group("shoal", "env://", timedelta(seconds=100), len(hosts), rank)


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_collectives_and_training_across_unequal_hosts(ipv6, make_network):
    hosts = [0, 0, 0, 1, 2, 2]
    network = make_network(3, ipv6=ipv6)

    def body(rank):
        join(network, hosts, rank)
        advance(collectives(1), 40)
        advance(training(1), 3)
        return shoal.describe(dist.group.WORLD)["transports"], namespaces.bytes_sent()

    for transports, sent in run(body, len(hosts), backend=None):
        assert sorted(transports) == ["shm", "tcp"]
        assert sent > 1 << 20


@pytest.mark.parametrize("lost_host", [0, 2], ids=["the first host", "another host"])
def test_a_partition_is_named_within_the_peer_timeout(lost_host, make_network):
    hosts, peer_timeout = [0, 1, 1, 2, 3], 3
    network = make_network(4)
    cut_at = multiprocessing.Value("d")

    def body(rank):
        os.environ["SHOAL_PEER_TIMEOUT"] = str(peer_timeout)
        join(network, hosts, rank)
        steps = collectives(2)
        advance(steps, 10)
        if rank == 1:
            network.cut_off(lost_host)
            cut_at.value = time.monotonic()
        with pytest.raises(dist.DistError) as caught:
            advance(steps, 10_000)
        waited = time.monotonic() - cut_at.value
        with pytest.raises(dist.DistError):
            dist.all_reduce(torch.ones(1))
        return str(caught.value), waited

    lost = hosts.index(lost_host)
    for rank, (error, waited) in enumerate(run(body, len(hosts), backend=None)):
        # The rank that is cut off cannot know that it is the one, so it only has to fail in time.
        assert rank == lost or blamed(error) == {lost}, f"on rank {rank}: {error}"
        assert waited < peer_timeout + 3, f"on rank {rank}: {error}"
