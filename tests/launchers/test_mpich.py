import re

import pytest

from conftest import PYTHON_JOB, Hosts, sums


@pytest.mark.parametrize("ranks", [1, 3])
def test_port_mode_gives_the_whole_world(hosts: Hosts, ranks: int) -> None:
    output = hosts.run(f"mpiexec.hydra -pmi-port -n {ranks} {PYTHON_JOB}")
    assert sums(output) == [f"rank {rank} of {ranks} has {ranks * (ranks + 1) // 2}" for rank in range(ranks)]


def test_two_jobs_on_one_machine_meet_at_different_ports(hosts: Hosts) -> None:
    jobs = [hosts.start(0, "mpiexec.hydra -n 2 sh -c 'sleep $PMI_RANK; shoal doctor; exit $?'") for _ in range(2)]
    outputs = [hosts.output_of(job) for job in jobs]
    assert all("2 ranks on 1 host" in output for output in outputs)
    assert len(set(re.findall(r"port (\d+)", "".join(outputs)))) == 2
