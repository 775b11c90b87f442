"""The recipes of docs/clusters.md, with their own commands."""

import re
import sys
import time
from pathlib import Path

from conftest import Hosts

RECIPES = re.findall(r"```sh\n(.*?)```", (Path(__file__).parents[2] / "docs/clusters.md").read_text(), re.DOTALL)
AWAIT_NOTICE = "for i in $(seq 3000); do [ -e notice ] || sleep 0.1; done"
# A step waits for as long as the file "hold-<step>-on-<ranks>" exists.
PROGRAM = """
import hashlib, os, pathlib, signal, time, torch, torch.distributed as dist, shoal

@shoal.survive
def train():
    dist.init_process_group("shoal")
    torch.manual_seed(0)
    model = shoal.fully_shard(torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Dropout(), torch.nn.Linear(9, 2)))
    run = shoal.protect(model, shoal.AdamW(model.parameters()))
    for step in run.steps(9):
        pathlib.Path(f"at-{step}-on-{dist.get_world_size()}").touch()
        for _ in range(1200):
            if os.path.exists(f"hold-{step}-on-{dist.get_world_size()}"):
                time.sleep(0.1)
        if os.environ.get("NOTICE") == f"{step} {os.uname().nodename}":
            os.kill(os.getpid(), signal.SIGTERM)
        for _ in shoal.microbatches(model, 5, seed=step):
            model(torch.randn(4, 9)).square().mean().backward()
        run.step()
    print(f"hash {hashlib.sha256(model[0].weight.full_tensor().detach().numpy()).hexdigest()}\\n", end="", flush=True)
    dist.destroy_process_group()

train()
"""


def prepare(hosts: Hosts) -> str:
    """Returns the hash of one process."""
    (hosts.folder / "train.py").write_text(PROGRAM)
    output = hosts.run(f"shoal run -n 1 {sys.executable} train.py")
    for each in hosts.folder.glob("at-*"):
        each.unlink()
    return re.findall(r"hash \w+", output)[0]


def reach(hosts: Hosts, name: str) -> None:
    deadline = time.monotonic() + 170
    while not (hosts.folder / f"at-{name}").exists():
        assert time.monotonic() < deadline, name
        time.sleep(0.1)


def test_torchrun_outlives_its_first_agent_and_takes_a_new_one_in(hosts: Hosts) -> None:
    expected = prepare(hosts)
    agent = RECIPES[0].replace("torchrun", f"{sys.executable} -m torch.distributed.run").replace("-node 4", "-node 2")
    agent = agent.strip()
    for name in ("3-on-4", "6-on-2"):
        (hosts.folder / f"hold-{name}").touch()
    hosts.start(0, RECIPES[1].replace("python", sys.executable).strip())
    first = hosts.start(0, f"{agent} & agent=$!; {AWAIT_NOTICE}; kill $agent; wait", STEADY="node0")
    second = hosts.start(1, agent, STEADY="node0")
    reach(hosts, "3-on-4")
    (hosts.folder / "notice").touch()
    time.sleep(2)
    (hosts.folder / "hold-3-on-4").unlink()
    reach(hosts, "6-on-2")
    left = first.communicate(timeout=60)[0]
    third = hosts.start(0, f"sleep 0 && {agent}", STEADY="node0")
    output = left + "".join(map(hosts.output_of, [second, third]))
    assert re.findall(r"hash \w+", output) == [expected] * 4, output
    assert "left on notice; going on from step 4 on 2 ranks" in output, output
    assert "going on from step 6 on 4 ranks" in output, output


def test_slurm_goes_on_without_a_node(hosts: Hosts, slurm_conf: str) -> None:
    expected = prepare(hosts)
    for each in hosts.folder.glob("hold-*"):
        each.unlink()
    script = RECIPES[2].replace("=4", "=2").replace("python", sys.executable)
    (hosts.folder / "job.sh").write_text(script)
    output = hosts.run("sbatch --wait -o job.out job.sh; cat job.out", SLURM_CONF=slurm_conf, NOTICE="3 node1")
    assert re.findall(r"hash \w+", output) == [expected] * 2, output
    assert "left on notice; going on from step 4 on 2 ranks" in output, output
