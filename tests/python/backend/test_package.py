"""The package in fresh interpreters and under launchers."""

import importlib
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shoal
from harness import run


def test_stock_parallelisms_train_under_torchrun(tmp_path):
    script = Path(__file__).with_name("stock_training.py")
    program = [script, tmp_path]
    if torch.__version__ < "2.14":  # It has no entry points for backends.
        wrapper = f"import runpy, shoal; runpy.run_path({str(script)!r}, run_name='__main__')"
        program = ["--no-python", sys.executable, "-c", wrapper, tmp_path]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", *program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("all scenarios passed") == 4


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("names", [("SLURM_PROCID", "SLURM_NTASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")])
def test_init_method_reads_other_launchers(names):
    def body(rank):
        for _ in range(2):
            dist.init_process_group("shoal", init_method="shoal://")
            tensor = torch.tensor([dist.get_rank() + 1])
            dist.all_reduce(tensor)
            assert (dist.get_rank(), tensor.item()) == (rank, 3)
            dist.destroy_process_group()

    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    run(body, 2, backend=None, env=lambda rank: {**address, names[0]: str(rank), names[1]: "2"})


def test_another_torch_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "1.0.0")
    monkeypatch.delitem(sys.modules, "shoal._torch.version")
    with pytest.raises(ImportError, match=r"(?s)built for torch 2\..*this is torch 1\.0\.0.*pip install"):
        importlib.import_module("shoal._torch.version")


def test_importing_leaves_the_default_backends_alone():
    assert "shoal" not in dist.Backend.default_device_backend_map.values()


def test_every_public_name_exists():
    assert all(hasattr(shoal, name) for name in shoal.__all__)
    assert not hasattr(shoal, "no_such_name")


def test_any_layer_may_be_used_first():
    program = """
import os, shoal, torch.distributed.fsdp
for name in ("survive", "save", "AdamW"):
    if os.fork() == 0:
        getattr(shoal, name)
        os._exit(0)
    assert os.wait()[1] == 0, name
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
