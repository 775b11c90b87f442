"""Times a step of the C++ Llama of examples/ beside the same job from Python, with the model of transformers.

Both run on two ranks of Shoal's engine, in turns, and their losses must agree. The programs are those beside `shoal`.
"""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import shoal

STEPS, BATCH, CONTEXT, RATE = 6, 4, 64, 1e-4
EXAMPLE = Path(__file__).resolve().parents[1] / "examples/llama.py"


def train(name: str, tokens: Path) -> None:
    dist.init_process_group("shoal")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    for unit in (*model.model.layers, model):
        shoal.fully_shard(unit)
    optimizer = shoal.AdamW(model.parameters())
    text, length = torch.frombuffer(bytearray(tokens.read_bytes()), dtype=torch.int64), CONTEXT + 1
    held_out = min(max(len(text) // length // 10, 1), 8) * length
    windows = text[:-held_out].unfold(0, length, 1)
    torch.manual_seed(0)
    for step in range(1, STEPS + 1):
        started = time.perf_counter()
        batch = windows[torch.randint(len(windows), (BATCH,)).chunk(2)[dist.get_rank()]]
        logits = model(batch[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = RATE * min(step / 5, 1)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        if dist.get_rank() == 0:
            print(f"loss {total.item() / 2:.4f}  {time.perf_counter() - started:.3f} s")
    dist.destroy_process_group()


def launch(*command: object) -> tuple[float, float]:
    """The last loss, and the median seconds of a step after the first two."""
    output = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout
    steps = re.findall(r"loss (\S+)  (\S+) s", output)
    return float(steps[-1][0]), statistics.median(float(seconds) for _, seconds in steps[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--launches", type=int, default=5)
    parser.add_argument("--tokens", type=Path, help="be a rank of the Python job")
    arguments = parser.parse_args()
    if arguments.tokens:
        return train(arguments.model, arguments.tokens)
    model, programs, times = ("--model", arguments.model), Path(shutil.which("shoal") or "").parent, []
    options = f"--steps {STEPS} --batch {BATCH} --context {CONTEXT} --lr {RATE} --sample 1".split()
    for _ in range(arguments.launches):
        with tempfile.TemporaryDirectory() as folder:
            cpp = launch(sys.executable, EXAMPLE, *model, "--programs", programs, "--output", folder, *options)
            python = launch(
                "shoal", "run", "-n", 2, sys.executable, __file__, *model, "--tokens", f"{folder}/tokens.bin"
            )
        if abs(cpp[0] - python[0]) > 1e-3:
            sys.exit(f"the losses differ: {cpp[0]} in C++, and {python[0]} in Python")
        times.append((cpp[1], python[1], python[1] / cpp[1]))
    for title, values in zip(("C++, s", "Python, s", "Python over C++"), zip(*times, strict=True), strict=True):
        print(f"{title}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")
    return None


if __name__ == "__main__":
    main()
