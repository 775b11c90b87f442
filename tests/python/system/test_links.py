"""Several links and several flows, between network namespaces."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from sandbox import hide_tcp_counters
from workloads import advance, collectives, with_a_straggler

import namespaces
import shoal
from harness import run


def join(network, rank, size=2, **options):
    network.enter(rank)
    chosen = shoal.Options(transport="tcp", **options)
    dist.init_process_group("shoal", "env://", timedelta(seconds=100), size, rank, pg_options=chosen)


def add_up(rounds):
    values = torch.arange(1 << 20)
    for _ in range(rounds):
        total = values * (dist.get_rank() + 1)
        dist.all_reduce(total)
        assert total.equal(values * sum(range(dist.get_world_size() + 1)))


@pytest.mark.parametrize("encrypt", [False, True], ids=["clear", "tls"])
def test_each_link_carries_a_share(encrypt, make_network):
    network = make_network(3, links=2, megabits=1000)

    def body(rank):
        join(network, rank, 3, encrypt=encrypt)
        add_up(4)
        advance(with_a_straggler(collectives(3), 3), 20)
        return shoal.describe()["links"], [namespaces.bytes_sent(link) for link in range(2)]

    for links, sent in run(body, 3, backend=None):
        assert links == ["eth0", "eth1"]
        assert min(sent) > sum(sent) / 4


def test_flows_open_only_while_all_are_full_and_only_so_many(make_network):
    network = make_network(2, megabits=800, flows_to_fill=4)

    def body(rank):
        join(network, rank, streams=3)
        dist.all_reduce(torch.ones(1000))
        few = namespaces.connections()
        dist.barrier()
        add_up(3)
        more = namespaces.connections() - few
        dist.barrier()
        return more

    assert run(body, 2, backend=None) == [4, 4]


def test_a_link_that_leads_nowhere_is_reported_and_left_out(make_network, capfd):
    network = make_network(2, links=2)
    network.filter(
        1, "chain in { type filter hook input priority 0; iifname eth1 tcp flags syn reject with tcp reset; }"
    )

    def body(rank):
        join(network, rank)
        add_up(2)

    run(body, 2, backend=None)
    assert "rank 0 cannot reach rank 1 at 198.18.16.2" in capfd.readouterr().err


@pytest.mark.parametrize("counters", [True, False], ids=["linux", "gvisor"])
def test_a_link_that_falls_silent_is_named(counters, make_network):
    network = make_network(2, links=2)

    def body(rank):
        if not counters:
            hide_tcp_counters()
        join(network, rank, peer_timeout=timedelta(seconds=1))
        add_up(3)
        if rank == 0:
            network.cut_off(1, link=1)
        with pytest.raises(dist.DistError, match=r"rank \d can no longer reach rank \d over eth1"):
            add_up(100)

    run(body, 2, backend=None, deadline=30)
