"""Times the programs in unchanged/, which never mention Shoal, with SHOAL_REPLACE and without it."""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

PROGRAMS = Path(__file__).with_name("unchanged")
# Sequences of 128 tokens for each rank, and steps.
BATCHES = {1: 12, 8: 3}
# Without this Accelerate would run DDP where the program asks for FSDP2.
_KEEP_FSDP = (
    "import runpy, sys; from shoal.integrations import accelerate; accelerate.install(); "
    "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


def _launch(program: str, *arguments: object, replaced: bool) -> Any:
    python = ["--replace", "gloo,fsdp", sys.executable] if replaced else [sys.executable, "-c", _KEEP_FSDP]
    # As under torchrun. Bound to a core, Gloo's threads would wait for the one that computes.
    command = ["shoal", "run", "-n", "2", "--no-bind", *python, str(PROGRAMS / program), *map(str, arguments)]
    env = {"GLOO_SOCKET_IFNAME": "lo", **os.environ, "SHOAL_REPLACE": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"')))


def fine_tune(sequences: int) -> dict[str, float]:
    """Seconds for all of `train()`."""
    stock, ours = (_launch("fine_tune.py", sequences, BATCHES[sequences], replaced=each) for each in (False, True))
    if not math.isclose(stock["loss"], ours["loss"], rel_tol=1e-3):
        raise AssertionError(f"The losses differ: {stock} and {ours}")
    return {"FSDP2 on Gloo": stock["seconds"], "Shoal": ours["seconds"]}


def decode() -> dict[str, float]:
    """Milliseconds for each token. The model is SmolLM2-135M's, with heads that divide between two ranks."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    settings: Any = {**sizes, "num_attention_heads": 12, "num_key_value_heads": 4, "tie_word_embeddings": True}
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        LlamaForCausalLM(LlamaConfig(**settings)).save_pretrained(folder)
        sides = {"Gloo": ("gloo", False), "Shoal": ("gloo", True), "No communication": ("fake", False)}
        runs = {name: _launch("decode.py", folder, backend, replaced=on) for name, (backend, on) in sides.items()}
    if runs["Gloo"]["text"] != runs["Shoal"]["text"]:
        raise AssertionError(f"The texts differ: {runs}")
    return {name: run["ms"] for name, run in runs.items()}
