"""Where a job listens, and what a stranger gets there. tests/launchers has the same under real srun and mpirun."""

import contextlib
import os
import resource
import socket
import subprocess
import sys
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

import shoal
from harness import run, store_path
from strangers import JOB, STORE_HAS_TLS, STORE_PORT, listeners, try_all_sockets


def commands_of(launcher, network):
    """The host, the variables and the command for each process to start."""
    if launcher == "shoal run":
        return [(0, {}, ["shoal", "run", "-n", "2", *JOB])]
    if launcher == "torchrun":
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        return [(0, {}, [*torchrun, JOB[1]])]
    script = {"MASTER_ADDR": network.address(0), "MASTER_PORT": str(STORE_PORT)}
    if launcher == "mpirun":
        ranks = [{"PMI_RANK": str(rank), "MPI_LOCALRANKID": str(rank)} for rank in range(2)]
        return [(0, script | rank | {"PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}, JOB) for rank in ranks]
    step = script | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
    return [(rank, step | {"SLURM_PROCID": str(rank)}, JOB) for rank in range(2)]


@pytest.mark.parametrize(
    ("launcher", "mode", "store"),
    [
        ("shoal run", "plain", "loopback"),
        ("shoal run", "survive", None),
        ("torchrun", "survive", "anywhere"),
        ("mpirun", "survive", "loopback"),
        ("srun on two hosts", "survive", "open"),
        ("srun on two hosts", "survive", "guarded"),
    ],
)
def test_each_is_narrow_and_turns_a_stranger_away(launcher, mode, store, make_network, key_file, tmp_path):
    if store == "guarded" and not STORE_HAS_TLS:
        pytest.skip("needs torch 2.16")
    network = make_network(2)
    commands = commands_of(launcher, network)
    env = os.environ | ({"SHOAL_KEY_FILE": str(key_file)} if store == "guarded" else {})
    with contextlib.ExitStack() as cleanup:
        processes = []
        for host, variables, command in commands:
            whole = ["ip", "netns", "exec", network.name(host), *command, tmp_path, mode]
            processes.append(cleanup.enter_context(subprocess.Popen(whole, env=env | variables)))
            cleanup.callback(processes[-1].terminate)
        try_all_sockets(network, tmp_path, processes, len({host for host, _, _ in commands}), store)


@pytest.mark.parametrize(("interface", "expected"), [(None, "127.0.0.1"), ("eth0", "*")])
def test_a_store_at_loopback_stays_there_unless_the_ranks_have_an_interface(interface, expected, make_network):
    network = make_network(1)

    def body(rank):
        network.enter(0)
        options = shoal.Options(interface=interface)
        dist.init_process_group("shoal", f"tcp://127.0.0.1:{STORE_PORT}", rank=rank, world_size=2, pg_options=options)
        found = [each.ip for each in listeners(network, 0) if each.address.endswith(f":{STORE_PORT}")]
        dist.barrier()
        return found

    assert run(body, 2, backend=None) == [[expected]] * 2


@pytest.mark.parametrize("init_method", ["env://", "shoal://"])
def test_ranks_that_a_launcher_puts_on_one_machine_meet_on_loopback(init_method, make_network):
    network = make_network(1)

    def body(rank):
        network.enter(0)
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", SHOAL_HOST=f"host{rank}")
        assert os.environ["MASTER_ADDR"] == network.address(0)
        dist.init_process_group("shoal", init_method)
        dist.barrier()
        return {address.rpartition(":")[0] for address in shoal.describe()["addresses"]}

    assert run(body, 2, backend=None) == [{"127.0.0.1"}] * 2


def test_a_writer_of_the_store_cannot_lead_such_a_rank_to_another_machine(make_network):
    network = make_network(2)

    def body(rank):
        network.enter(rank)
        os.environ["SHOAL_SOCKET_IFNAME"] = "" if rank == 1 else "eth0"
        with pytest.raises(dist.DistError, match="on another machine" if rank == 1 else "rank 1 did not join"):
            dist.init_process_group("shoal", f"file://{store_path()}", timedelta(seconds=1 if rank else 5), 2, rank)
            dist.barrier()

    run(body, 2, backend=None)


def test_connections_to_the_store_that_shoal_makes_leave_a_rank_its_descriptors(make_network):
    network = make_network(2)

    def body(rank):
        network.enter(rank)
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048 if rank else 1024, 4096))
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        dist.init_process_group("shoal", "shoal://")
        dist.barrier()
        before = psutil.Process().num_fds()
        dist.barrier()
        address = (network.address(0), int(os.environ["MASTER_PORT"]))
        strangers = [socket.create_connection(address, 60) for _ in range(1200 * rank)]
        dist.barrier()
        assert rank == 1 or psutil.Process().num_fds() < before + 10, "silent ones are not even accepted"
        dist.barrier()
        for stranger in strangers:
            stranger.sendall(b"\0")
        dist.destroy_process_group()
        dist.init_process_group("shoal", "shoal://")
        dist.barrier()
        assert rank == 1 or psutil.Process().num_fds() > 1200
        dist.barrier()

    run(body, 2, backend=None)
