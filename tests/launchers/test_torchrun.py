import re
import sys

import pytest

from conftest import PYTHON_JOB, Hosts, sums

# On its first start node1's process fails, while node0's is left waiting for it.
FAIL_ONCE = """
echo "start on $(hostname) with a restart count of $TORCHELASTIC_RESTART_COUNT"
[ "$(hostname)" = node1 ] && mkdir "$1" 2>/dev/null && sleep 6 && exit 1
shift
exec "$@"
"""


@pytest.mark.parametrize("program", [PYTHON_JOB, "shoal doctor"], ids=["python", "c++"])
def test_two_agents_meet_again_after_one_nodes_failure(hosts: Hosts, program: str) -> None:
    (hosts.folder / "fail_once.sh").write_text(FAIL_ONCE)
    command = (
        f"{sys.executable} -m torch.distributed.run --nnodes 2 --max-restarts 2 --rdzv-backend c10d --rdzv-id job "
        f"--rdzv-endpoint node0:29400 --no-python sh fail_once.sh failed-{len(program)} {program}"
    )
    output = "".join(map(hosts.output_of, [hosts.start(host, command) for host in range(2)]))
    counts = re.findall(r"start on (node\d) with a restart count of (\d)", output)
    assert counts == [("node0", "0"), ("node0", "0"), ("node1", "0"), ("node1", "1")], output
    assert sums(output) == ["rank 0 of 2 has 3", "rank 1 of 2 has 3"] or "2 ranks on 2 hosts" in output, output
