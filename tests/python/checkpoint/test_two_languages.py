"""A tensor-parallel C++ job and Python take turns with one run, which one plain process also makes."""

import subprocess

import safetensors.torch
import torch
from checkpoint_jobs import PROGRAMS
from torch import nn
from torch.testing import assert_close

import shoal
from harness import run


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(13, 5), nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 7), nn.Linear(7, 1)).double()


def make_optimizers(model, rate=1):
    hidden = [model[1].weight, model[3].weight]
    rest = [each for each in model.parameters() if all(each is not matrix for matrix in hidden)]
    return [
        torch.optim.Muon(hidden, 0.05 * rate, adjust_lr_fn="match_rms_adamw" if rate == 1 else None),
        torch.optim.Adafactor(rest, 0.1 * rate, weight_decay=0.1),
    ]


def train(model, optimizers, steps, rank=0, ranks=1):
    for step in steps:
        tokens = ((torch.arange(12).square() + step) % 13).chunk(ranks)[rank]
        (model(tokens).squeeze(1) - tokens).square().mean().backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()


def test_python_resumes_a_tensor_parallel_job_of_cpp_in_other_layouts_and_hands_it_back(tmp_path):
    def in_cpp(source, steps):
        command = [PROGRAMS / "shoal", "run", "-n", 4, PROGRAMS / "two_by_two", source, steps, tmp_path / "run"]
        subprocess.run(list(map(str, command)), check=True, timeout=120)

    def in_python(ranks, steps):
        def body(rank):
            model = shoal.fully_shard(make_model()) if ranks > 1 else make_model()
            optimizers = make_optimizers(model, rate=9)  # The checkpoint has the right settings.
            assert shoal.load(tmp_path / "run", model, optimizers) == {"step": steps.start}
            train(model, optimizers, steps, rank, ranks)
            shoal.save(tmp_path / "run", model, optimizers, {"step": steps.stop})

        run(body, ranks)

    def expect_the_reference_after(steps):
        reference = make_model()
        train(reference, make_optimizers(reference), range(steps))
        shoal.export(tmp_path / "run", tmp_path / "out", overwrite=True)
        found = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
        assert_close(found, dict(reference.state_dict()), rtol=1e-9, atol=1e-9)

    safetensors.torch.save_file(make_model().state_dict(), tmp_path / "first.safetensors")
    in_cpp(tmp_path / "first.safetensors", 3)
    expect_the_reference_after(3)
    in_python(3, range(3, 5))
    in_cpp(tmp_path / "run", 6)
    # Alone, Python keeps the last layer's factor of 1 by 7 as if it were cut like that matrix.
    in_python(1, range(6, 7))
    in_cpp(tmp_path / "run", 9)
    expect_the_reference_after(9)
