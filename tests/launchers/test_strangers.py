"""Every socket of a job under each real launcher, tried by a stranger."""

import sys
from pathlib import Path

import pytest

from conftest import Hosts
from strangers import JOB, STORE_PORT, try_all_sockets

PLACE = f"env MASTER_ADDR=node0 MASTER_PORT={STORE_PORT}"
PROGRAM = " ".join(JOB)
TORCHRUN = f"{sys.executable} -m torch.distributed.run --master-addr node0 --master-port {STORE_PORT}"

# How many hosts the job has, the command for each host that runs one, and how torch's store must be.
JOBS = {
    "srun on one host": (1, [f"{PLACE} srun -w node0 -N 1 -n 2 {PROGRAM}"], "loopback"),
    "srun on two": (2, [f"{PLACE} srun -N 2 -n 2 {PROGRAM}"], "open"),
    "mpirun on one host": (1, [f"{PLACE} mpiexec.hydra -n 2 {PROGRAM}"], "loopback"),
    "mpirun on two": (2, [f"{PLACE} salloc -N 2 -n 2 mpiexec.hydra -launcher slurm -ppn 1 -n 2 {PROGRAM}"], "open"),
    "torchrun on one host": (1, [f"{TORCHRUN} --nproc-per-node 2 {JOB[1]}"], "anywhere"),
    "torchrun on two": (2, [f"{TORCHRUN} --nnodes 2 --node-rank {node} {JOB[1]}" for node in range(2)], "anywhere"),
}


@pytest.mark.parametrize("mode", ["plain", "survive"])
@pytest.mark.parametrize("job", JOBS)
def test_each_is_narrow_and_turns_it_away(hosts: Hosts, slurm_conf: str, job: str, mode: str, tmp_path: Path) -> None:
    count, commands, store = JOBS[job]
    processes = [
        hosts.start(at, f"{each} {tmp_path} {mode}", SLURM_CONF=slurm_conf) for at, each in enumerate(commands)
    ]
    try_all_sockets(hosts.network, tmp_path, processes, count, store)
