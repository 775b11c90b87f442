import os
import random
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy
import pytest
import safetensors
import torch
import torch.distributed as dist
from checkpoint_jobs import REPOSITORY, Net, make_job, spread, train, weights, whole
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import shoal
from harness import run

assert_same = partial(assert_close, rtol=0, atol=0)


def draws():
    return torch.rand(()).item(), random.random(), numpy.random.rand()


@pytest.mark.parametrize(
    ("backend", "strategy", "save"),
    [("shoal", "sharded", "save"), ("shoal", "flat", "async_save"), ("gloo", "fsdp2", "async_save")],
)
def test_saving_changes_nothing_and_resuming_is_bit_identical(tmp_path, backend, strategy, save):
    def body(rank):
        ends = []
        for course in ("undisturbed", "saving", "resumed"):
            model, optimizer = make_job(strategy, dropout=0.3, lr=0.5 if course == "resumed" else 0.02)
            for seed in (torch.manual_seed, random.seed, numpy.random.seed):
                seed(99 if course == "resumed" else rank)
            if course == "resumed":
                assert shoal.load(tmp_path, model, optimizer) == {"step": 3}
            else:
                train(model, optimizer, range(3))
            if course == "saving":
                getattr(shoal, save)(tmp_path, model, optimizer, {"step": 3})
            train(model, optimizer, range(3, 6))
            ends.append((weights(model), model.seen, draws()))
        assert_same(ends[1], ends[0])
        assert_same(ends[2], ends[0])

    run(body, 2, backend=backend)


@pytest.fixture(scope="module")
def saved_on_two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def body(rank):
        for strategy in ("sharded", "flat", "ddp"):
            model, optimizer = make_job(strategy)
            train(model, optimizer, range(3))
            shoal.save(folder / strategy, model, optimizer)

    run(body, 2)
    return folder


@pytest.mark.parametrize(
    ("size", "strategies"),
    [(1, "plain sharded flat"), (3, "sharded flat replicated fsdp2"), (4, "hybrid"), (5, "sharded flat")],
)
def test_any_job_carries_on_like_one_process(saved_on_two, tmp_path, size, strategies):
    reference, reference_optimizer = make_job("plain")
    train(reference, reference_optimizer, range(6))

    def body(rank):
        for saved in sorted(saved_on_two.iterdir()):
            for strategy in strategies.split():
                model, optimizer = make_job(strategy, seed=99, lr=0.5)
                shoal.load(saved, model, optimizer)
                train(model, optimizer, range(3, 6))
                assert_close(weights(model), weights(reference), msg=f"{saved.name} into {strategy}")
        shoal.save(tmp_path, model, optimizer)

    run(body, size)
    model, optimizer = make_job("plain", seed=99)
    shoal.load(tmp_path, model, optimizer)
    assert_close(optimizer.state_dict(), reference_optimizer.state_dict())


def test_replicas_are_stored_once_in_files_that_safetensors_reads(saved_on_two):
    names = []
    for path in (saved_on_two / "ddp").rglob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            names.append([name for name in file.keys() if name.startswith("model/")])  # noqa: SIM118
    assert all(names) and len(names[0] + names[1]) == len(set(names[0] + names[1])) == 8
    with safetensors.safe_open(next((saved_on_two / "sharded").rglob("rank-00001.*")), "pt") as file:
        assert file.get_tensor("model/first.weight").shape == (3, 5)


class Tracking(torch.optim.SGD):
    """Has state that is each rank's own."""

    def step(self):
        for group in self.param_groups:
            for parameter in filter(lambda parameter: parameter.grad is not None, group["params"]):
                self.state[parameter].update(ranks=torch.arange(dist.get_rank() + 9), count=3, notes=[None])
        super().step()


def test_optimizers_come_back_exactly_with_state_present_or_absent(tmp_path):
    kinds = [getattr(torch.optim, name) for name in ("Adam", "NAdam", "RMSprop", "Adagrad", "Adadelta")]
    kinds += [partial(torch.optim.SGD, momentum=0.9), partial(torch.optim.AdamW, fused=True), Tracking]

    def build(kind, lr):
        torch.manual_seed(0)
        model = Net()
        model.unused = nn.Linear(3, 3)
        model.first.bias.requires_grad_(False)
        spread(model, "sharded")
        rest = [value for name, value in model.named_parameters() if not name.startswith(("first", "last"))]
        groups = [{"params": model.first.parameters(), "lr": lr / 3, "tag": ("first", lr)}, {"params": rest}]
        return model, [kind(groups, lr=lr), torch.optim.Adamax(model.last.parameters(), lr=torch.tensor(lr))]

    def body(rank):
        for kind in kinds:
            for steps in (0, 2):
                model, optimizers = build(kind, 0.01)
                train(model, optimizers[0], range(steps))
                shoal.save(tmp_path, model, optimizers)
                other_model, others = build(kind, 0.02)
                train(other_model, others[1], range(1))
                shoal.load(tmp_path, other_model, others)
                for ours, theirs in zip(others, optimizers):
                    got, wanted = ours.state_dict(), theirs.state_dict()
                    assert got["param_groups"] == wanted["param_groups"]
                    assert_same(*(torch.utils._pytree.tree_map(whole, each["state"]) for each in (got, wanted)))
                train(model, optimizers[0], range(1))
                train(other_model, others[0], range(1))
                assert_same(weights(other_model), weights(model))

    def resized(rank):
        with pytest.raises(shoal.CheckpointError, match="loads only on 2 ranks"):
            shoal.load(tmp_path, *build(Tracking, 0.01))

    run(body, 2)
    run(resized, 1)


def test_state_that_a_flat_parameter_cannot_hold_is_refused(tmp_path):
    model, optimizer = make_job("plain")
    model.first.bias.requires_grad_(False)
    train(model, optimizer, range(1))
    shoal.save(tmp_path, model, optimizer)

    def body(rank):
        with pytest.raises(shoal.CheckpointError, match="first.weight and first.bias were not stepped alike"):
            shoal.load(tmp_path, *make_job("flat"))

    run(body, 2)


class Odd(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.scale = nn.Parameter(torch.randn(()))
        self.nothing = nn.Parameter(torch.empty(0, 3))
        self.convolution = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.phases = nn.Parameter(torch.randn(3, dtype=torch.complex128))
        for dtype in (torch.bool, torch.int16, torch.uint32, torch.bfloat16, torch.float8_e4m3fn):
            self.register_buffer(f"of_{dtype}".replace(".", "_"), (torch.rand(40) * 2).round().to(dtype))
        self.register_buffer("strided", torch.randn(4, 6)[:, ::2])
        self.register_buffer("transient", torch.tensor(seed), persistent=False)
        self.note = {"seed": seed}

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_odd_tensors_and_wrappers_round_trip(tmp_path):
    saved, loaded = Odd(0), Odd(1)
    optimizer, other = torch.optim.NAdam(saved.parameters()), torch.optim.NAdam(loaded.parameters())
    sum(parameter.abs().sum() for parameter in saved.parameters()).backward()
    optimizer.step()
    shoal.save(tmp_path, saved, optimizer)
    loaded.convolution = checkpoint_wrapper(loaded.convolution)
    shoal.load(tmp_path, torch.compile(loaded, backend="eager"), other)
    assert_same(loaded.state_dict(), saved.state_dict())
    assert_same(other.state_dict()["state"], optimizer.state_dict()["state"], check_stride=True)
    assert loaded.transient == 1


def test_weights_and_their_state_follow_the_model_to_another_dtype(tmp_path):
    model, optimizer = make_job("plain")
    train(model, optimizer, range(1))
    shoal.save(tmp_path, model, optimizer)
    wide = Net().double()
    wide_optimizer = torch.optim.AdamW(wide.parameters())
    shoal.load(tmp_path, wide, wide_optimizer)
    assert_same(weights(wide), weights(model).double())
    assert_same(wide_optimizer.state[wide.last.bias]["exp_avg"], optimizer.state[model.last.bias]["exp_avg"].double())


def test_extra_holds_schedulers_scalers_and_each_ranks_own_values(tmp_path):
    def body(rank):
        model, optimizer = make_job()
        schedulers = torch.optim.lr_scheduler
        extra = {
            "steps": schedulers.MultiStepLR(optimizer, [3, 3, 7]).state_dict(),
            "plateau": schedulers.ReduceLROnPlateau(optimizer).state_dict(),
            "cycle": schedulers.OneCycleLR(optimizer, 0.1, 10).state_dict(),
            "scaler": torch.amp.GradScaler("cpu").state_dict(),
            "generator": numpy.random.default_rng(rank).bit_generator.state,
            "odd": [None, 1.0, (), {(1, 2): b"\0\xff"}, {"$tensor": 0}, {3}, "\udc80é", -(2**70)],
        }
        tensors = {"own": torch.arange(rank + 2), "scalar": torch.tensor(0.1), "array": numpy.eye(2)}
        shoal.save(tmp_path, model, optimizer, extra | tensors)
        loaded = shoal.load(tmp_path, model, optimizer)
        assert_same({key: loaded.pop(key) for key in tensors}, tensors)
        assert repr(loaded) == repr(extra)
        assert isinstance(loaded["steps"]["milestones"], Counter)

    run(body, 2)
    assert_same(shoal.load(tmp_path, Net())["own"], torch.arange(2))


def test_ranks_may_hold_different_layers(tmp_path):
    def layers(seed, *ranks):
        torch.manual_seed(seed)
        every = [nn.Linear(2, 2), nn.Linear(2, 3)]
        return nn.ModuleDict({str(rank): every[rank] for rank in ranks})

    def body(rank):
        shoal.save(tmp_path, layers(0, rank))
        shoal.load(tmp_path, swapped := layers(1, 1 - rank))
        assert_same(weights(swapped), weights(layers(0, 1 - rank)))

    run(body, 2)
    shoal.load(tmp_path, together := layers(1, 0, 1))
    assert_same(weights(together), weights(layers(0, 0, 1)))


def test_no_rank_holds_the_full_model(tmp_path):
    def peak_bytes():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    def body(rank):
        model = shoal.fully_shard(nn.Linear(4096, 4096))
        shoal.save(tmp_path / "warm", small := make_job()[0])
        shoal.load(tmp_path / "warm", small)
        Path("/proc/self/clear_refs").write_text("5")
        before = peak_bytes()
        shoal.save(tmp_path / "run", model)
        shoal.load(tmp_path / "run", model)
        shoal.export(tmp_path / "run", tmp_path / f"out{rank}")
        shoal.load_pretrained(tmp_path / f"out{rank}", model)
        assert peak_bytes() - before < model.weight.nbytes / 4

    run(body, 2, env={"SHOAL_SHARED_WEIGHTS": "0"})


def test_the_version_1_fixture_still_loads():
    """The fixture is make_job() after three steps on two ranks. It must never be written again."""
    reference, reference_optimizer = make_job("plain")
    train(reference, reference_optimizer, range(6))
    model, optimizer = make_job("plain", seed=99, lr=0.5)
    extra = shoal.load(REPOSITORY / "tests/checkpoint/fixtures/version1", model, optimizer)
    assert_same(extra, {"step": 3, "best": float("inf"), "pair": (1, 2.5), "rank": torch.tensor([0])})
    train(model, optimizer, range(3, 6))
    assert_close(weights(model), weights(reference))


def test_a_job_that_torchrun_restarts_ends_on_the_same_weights(tmp_path):
    import restarted_job

    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run(
        [*command, restarted_job.__file__, tmp_path], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    first_step, restarted = torch.load(tmp_path / "end.pt")
    assert first_step == 4

    def undisturbed(rank):
        assert_same(restarted_job.job(tmp_path / "undisturbed", dies=False), (0, restarted))

    run(undisturbed, 2)
