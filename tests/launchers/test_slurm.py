import re
from collections.abc import Callable

import pytest

from conftest import PYTHON_JOB, Hosts, sums

Shell = Callable[[str], str]


@pytest.fixture(scope="module")
def slurm(hosts: Hosts, slurm_conf: str) -> Shell:
    return lambda command: hosts.run(command, SLURM_CONF=slurm_conf)


def batch(slurm: Shell, script: str) -> str:
    return slurm(f"sbatch --wait -N 2 -n 4 -o batch.out --wrap '{script}'; status=$?; cat batch.out; exit $status")


def test_a_python_job_on_unequal_nodes(slurm: Shell) -> None:
    assert sums(slurm(f"srun -N 2 -n 3 {PYTHON_JOB}")) == [f"rank {rank} of 3 has 6" for rank in range(3)]


def test_a_batch_script_that_exports_only_the_world_size(slurm: Shell) -> None:
    output = batch(slurm, "export WORLD_SIZE=$SLURM_NTASKS; srun shoal doctor")
    assert "launcher: slurm" in output
    assert "4 ranks on 2 hosts" in output


def test_a_batch_script_itself_is_alone(slurm: Shell) -> None:
    assert "1 rank " in batch(slurm, "shoal doctor")


def test_a_shell_in_a_terminal_is_alone_and_can_start_a_step(slurm: Shell) -> None:
    typed = "shoal doctor && srun --overlap shoal doctor; exit"
    output = slurm(f"echo '{typed}' | script -qec 'srun -N 2 -n 4 --pty bash --norc' /dev/null")
    assert re.findall(r"(\d) ranks? on", output) == ["1", "4"], output


def test_a_job_with_a_terminal_is_whole(slurm: Shell) -> None:
    assert "4 ranks on 2 hosts" in slurm("script -qec 'srun -N 2 -n 4 --pty shoal doctor' /dev/null")
