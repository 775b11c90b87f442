"""Real launchers on two hosts that are network namespaces. It needs root; `make test-launchers` installs the rest."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

import namespaces

PROGRAM = """
import torch, torch.distributed as dist, shoal
dist.init_process_group("shoal", "shoal://")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()} has {total.item()}\\n", end="", flush=True)
dist.destroy_process_group()
"""
PYTHON_JOB = f"{sys.executable} program.py"
SLURM_SETTINGS = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
NodeName=node[0-1] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def sums(output: str) -> list[str]:
    """The lines that PYTHON_JOB printed."""
    return sorted(re.findall(r"rank \d+ of \d+ has \d+", output))


@dataclass
class Hosts:
    """They are called node0 and node1. Whatever is started on them ends with the test module."""

    network: namespaces.Network
    folder: Path
    cleanup: contextlib.ExitStack

    def start(self, host: int, command: str, **environment: str) -> subprocess.Popen[str]:
        names = self.folder / "hosts"
        script = f"mount --bind {shlex.quote(str(names))} /etc/hosts && hostname node{host} && {command}"
        # The first process of a PID namespace takes all the others with it.
        isolate = ["unshare", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
        process = subprocess.Popen(
            ["ip", "netns", "exec", self.network.name(host), *isolate, "bash", "-c", script + "; exit $?"],
            env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    @staticmethod
    def output_of(process: subprocess.Popen[str]) -> str:
        output, _ = process.communicate(timeout=180)
        assert process.returncode == 0, output
        return output

    def run(self, command: str, **environment: str) -> str:
        return self.output_of(self.start(0, command, **environment))


@pytest.fixture(scope="module")
def hosts(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Hosts]:
    folder = tmp_path_factory.mktemp("hosts")
    with contextlib.ExitStack() as cleanup:
        network = cleanup.enter_context(namespaces.network(2))
        lines = [f"{network.address(host)} node{host}\n" for host in range(2)]
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))
        (folder / "program.py").write_text(PROGRAM)
        yield Hosts(network, folder, cleanup)


@pytest.fixture(scope="module")
def slurm_conf(hosts: Hosts) -> str:
    """The value of SLURM_CONF for a cluster of the two hosts."""
    settings = hosts.folder / "slurm.conf"
    settings.write_text(SLURM_SETTINGS.format(folder=hosts.folder))
    # Nothing here uses control groups, but slurmd will not start without knowing their version.
    (hosts.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    for host, daemon in ((0, "slurmctld"), (0, "slurmd"), (1, "slurmd")):
        hosts.start(host, f"{daemon} -D >/dev/null 2>&1", SLURM_CONF=str(settings))
    return str(settings)
