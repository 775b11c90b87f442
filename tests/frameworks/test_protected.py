"""Under SHOAL_PROTECT=1, a program that is killed ends as the same program does without Shoal's protection.

`make test` kills one a few times, and `make test-frameworks` kills each 20 times.
"""

import os
import socket
import subprocess
import sys

import pytest
import torch
from test_frameworks import ENVIRONMENT, PROGRAMS, needs_packages

KILLS = int(os.environ.get("TEST_FRAMEWORK_KILLS", "20" if "TEST_FRAMEWORKS" in os.environ else "3"))
STEPS = 2 * KILLS + 8
# The program's imports come first, so that the spare has made them.
SURVIVING = """
import runpy, shoal
{imports}

@shoal.survive(tries=5)
def main():
    runpy.run_module("killed", run_name="__main__")

main()
"""


def launch(variant, launcher, folder, kills):
    folder.mkdir()
    env = os.environ | ENVIRONMENT | {"HF_HOME": str(folder / "cache"), "KILLS": str(kills), "STEPS": str(STEPS)}
    env |= {"SHOAL_REPLACE": "gloo,fsdp", "SHOAL_PROTECT": "1" if kills else "0", "TORCHELASTIC_RUN_ID": "test"}
    if launcher == "torchrun":
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--max-restarts={2 * kills}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", PROGRAMS / "killed.py"]
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    else:
        imports = "import lightning" if "lightning" in variant else "from transformers import LlamaForCausalLM, Trainer"
        command = ["shoal", "run", "-n", "2", "--spares", "1", "--no-bind", sys.executable, "-c"]
        command.append(f"import sys; sys.path.append({str(PROGRAMS)!r})" + SURVIVING.format(imports=imports))
    done = subprocess.run(
        [*command, folder, variant], cwd=folder, env=env, capture_output=True, text=True, timeout=1800, check=False
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return torch.load(folder / "report.pt")["numbers"], len((folder / "steps").read_text().split())


def as_lists(value):
    return (
        value.tolist()
        if isinstance(value, torch.Tensor)
        else list(map(as_lists, value))
        if isinstance(value, list)
        else value
    )


@pytest.mark.parametrize(
    ("variant", "launcher"),
    [
        ("trainer-fsdp", "survive"),
        *(
            pytest.param(*case, marks=needs_packages)
            for case in [
                ("trainer", "torchrun"),
                ("trl-fsdp", "survive"),
                ("lightning", "torchrun"),
                ("lightning-fsdp", "survive"),
            ]
        ),
    ],
)
def test_a_killed_framework_ends_on_the_undisturbed_numbers(variant, launcher, tmp_path):
    calm, steps = launch(variant, launcher, tmp_path / "calm", 0)
    killed, tries = launch(variant, launcher, tmp_path / "killed", KILLS)
    assert len(list((tmp_path / "killed").glob("kill-*"))) == KILLS
    assert as_lists(killed) == as_lists(calm)
    assert steps == STEPS
    assert tries <= STEPS + KILLS
