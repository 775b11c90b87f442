import re
import sys
import time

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
    if program == PYTHON_JOB:
        assert sums(output) == ["rank 0 of 2 has 3", "rank 1 of 2 has 3"], output
    else:
        assert "2 ranks on 2 hosts" in output, output


# It waits at step 6 for as long as the file "doomed" exists.
SURVIVING = """
import os, pathlib, time, torch, torch.distributed as dist, shoal

@shoal.survive
def train():
    dist.init_process_group("shoal", "shoal://")
    torch.manual_seed(0)
    model = shoal.fully_shard(torch.nn.Linear(9, 9))
    torch.manual_seed(dist.get_rank())
    run = shoal.protect(model, shoal.AdamW(model.parameters()), redundancy=2)
    for step in range(run.steps_done, 12):
        for _ in range(600 if step == 6 else 0):
            if os.path.exists("doomed"):
                pathlib.Path(f"waiting-{dist.get_rank()}").touch()
                time.sleep(0.1)
        model(torch.randn(4, 9)).square().mean().backward()
        run.step()
    print(f"bits {dist.get_rank()} {model.weight.to_local().detach().numpy().tobytes().hex()}\\n", end="", flush=True)
    dist.destroy_process_group()

train()
"""


def test_a_replacement_host_is_given_the_state_of_the_lost_one(hosts: Hosts) -> None:
    (hosts.folder / "surviving.py").write_text(SURVIVING)
    command = (
        f"TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 {sys.executable} -m torch.distributed.run --nnodes 2 --max-restarts 3 "
        "--rdzv-backend c10d --rdzv-id job --rdzv-endpoint node0:29401 surviving.py"
    )
    undisturbed = "".join(map(hosts.output_of, [hosts.start(host, command) for host in range(2)]))

    (hosts.folder / "doomed").touch()
    survivor, doomed = (hosts.start(host, command) for host in range(2))
    deadline = time.monotonic() + 120
    while len(list(hosts.folder.glob("waiting-*"))) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    doomed.kill()
    doomed.communicate(timeout=60)
    (hosts.folder / "doomed").unlink()
    # An agent is known by its host's name and its process id, and the new one must not pass for the old.
    output = "".join(map(hosts.output_of, [survivor, hosts.start(1, f"sleep 0 && {command}")]))
    assert re.search(r"going on from step [24] on 2 ranks", output), output
    bits = [sorted(re.findall(r"bits \d \w+", text)) for text in (undisturbed, output)]
    assert len(bits[0]) == 2
    assert bits[0] == bits[1]
