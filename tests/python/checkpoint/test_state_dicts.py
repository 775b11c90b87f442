"""What state_dict() and load_state_dict() would carry, a checkpoint carries, or the save is refused."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from checkpoint_jobs import Net, make_job, spread, train, weights, whole
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.testing import assert_close

import shoal
from harness import run

assert_same = partial(assert_close, rtol=0, atol=0)
INPUT = torch.arange(20.0).view(4, 5).sin()


class Warming(torch.optim.AdamW):
    """Counts its steps in `state`, under a key that is no parameter."""

    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            group["lr"] = 0.01 * self.state["calls"]
        super().step()


class Averaging(torch.optim.SGD):
    """Keeps a tensor outside `state`, and adds it to the state dict."""

    scale = torch.ones(2)

    def step(self):
        self.scale = self.scale * 0.7
        self.param_groups[0]["lr"] = 0.1 * self.scale[0].item()
        super().step()

    def state_dict(self):
        return super().state_dict() | {"scale": self.scale}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.scale = state["scale"]


def hooked(parameters, lr):
    """The same, with hooks on a stock optimizer."""
    optimizer, counter = torch.optim.SGD(parameters, lr, momentum=0.5), {"calls": 0}

    def before_step(*_):
        counter["calls"] += 1
        optimizer.param_groups[0]["lr"] = 0.1 / counter["calls"]

    optimizer.register_step_pre_hook(before_step)
    optimizer.register_state_dict_post_hook(lambda _, state: state | counter)
    optimizer.register_load_state_dict_pre_hook(lambda _, state: counter.update(calls=state["calls"]))
    return optimizer


class Pair(torch.optim.Optimizer):
    """Two optimizers as one, with a state dict of its own design."""

    def __init__(self, parameters, lr):
        first, *rest = parameters
        self.both = torch.optim.Adam([first], lr), torch.optim.RMSprop(rest, lr)
        self.param_groups = [group for each in self.both for group in each.param_groups]

    def step(self):
        for each in self.both:
            each.step()

    def state_dict(self):
        return {"both": [each.state_dict() for each in self.both]}

    def load_state_dict(self, state):
        for each, own in zip(self.both, state["both"]):
            each.load_state_dict(own)


def accelerated(parameters, lr):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    return Accelerator(cpu=True).prepare_optimizer(torch.optim.AdamW(parameters, lr), device_placement=False)


def zero(parameters, lr):
    return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=lr)


def local_sgd(parameters, lr):
    return PostLocalSGDOptimizer(torch.optim.Adam(parameters, lr), PeriodicModelAverager(period=2))


def test_optimizers_with_rules_of_their_own_resume_exactly(tmp_path):
    jobs = [(kind, strategy) for kind in (Warming, Averaging, hooked, accelerated) for strategy in ("sharded", "flat")]
    jobs += [(zero, "ddp"), (local_sgd, "plain"), (Pair, "plain"), (Pair, "sharded")]

    def body(rank):
        for kind, strategy in jobs:
            model, optimizer = make_job(strategy, optimizer=kind)
            train(model, optimizer, range(3))
            shoal.save(tmp_path, model, optimizer)
            other, resumed = make_job(strategy, seed=1, optimizer=kind, lr=0.5)
            train(other, resumed, range(1))
            shoal.load(tmp_path, other, resumed)
            train(model, optimizer, range(3, 6))
            train(other, resumed, range(3, 6))
            assert_same(weights(other), weights(model), msg=f"{kind.__name__}, {strategy}")

    run(body, 2)


def test_wrapped_and_divided_state_moves_to_any_other_job(tmp_path):
    reference, reference_optimizer = make_job("plain")
    train(reference, reference_optimizer, range(6))
    jobs = {"zero": ("ddp", zero), "accelerated": ("sharded", accelerated), "stock": ("sharded", torch.optim.AdamW)}

    def first(rank):
        for name, (strategy, kind) in jobs.items():
            model, optimizer = make_job(strategy, optimizer=kind)
            train(model, optimizer, range(3))
            shoal.save(tmp_path / name, model, optimizer)

    def second(rank):
        for name in jobs:
            for strategy, kind in jobs.values():
                model, optimizer = make_job(strategy, seed=1, optimizer=kind, lr=0.5)
                shoal.load(tmp_path / name, model, optimizer)
                if kind is zero:
                    assert len(optimizer.optim.state) == len(optimizer.optim.param_groups[0]["params"]) < 7
                train(model, optimizer, range(3, 6))
                assert_close(weights(model), weights(reference), msg=f"{name} into {kind.__name__}")

    run(first, 2)
    run(second, 3)


def test_divided_state_of_another_shape_moves_to_other_ranks(tmp_path):
    reference, reference_optimizer = make_job("plain", optimizer=torch.optim.Adafactor)
    train(reference, reference_optimizer, range(4))
    divided = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adafactor)

    def first(rank):
        model, optimizer = make_job("ddp", optimizer=divided)
        train(model, optimizer, range(2))
        shoal.save(tmp_path / "run", model, optimizer)
        optimizer.param_groups[0]["lr"] += rank
        shoal.save(tmp_path / "unlike", model, optimizer)
        shoal.load(tmp_path / "unlike", model, optimizer)
        with pytest.raises(shoal.CheckpointError, match="had different settings"):
            shoal.load(tmp_path / "unlike", *make_job("ddp", optimizer=torch.optim.Adafactor))

    def second(rank):
        model, optimizer = make_job("ddp", seed=1, optimizer=divided, lr=0.5)
        shoal.load(tmp_path / "run", model, optimizer)
        train(model, optimizer, range(2, 4))
        assert_close(weights(model), weights(reference))

    run(first, 2)
    run(second, 3)


class Scaled(nn.Linear):
    """Keeps a gain outside its buffers, and a cache that a load must refresh."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.gain, self.loads = torch.rand(()).item(), 0
        self.register_load_state_dict_post_hook(lambda module, _: setattr(module, "loads", module.loads + 1))

    def forward(self, x):
        return super().forward(x) * self.gain

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "gain"] = torch.tensor([self.gain], dtype=torch.float64)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.gain = state.pop(prefix + "gain").item()
        super()._load_from_state_dict(state, prefix, *rest)


class Tempered(Net):
    """Overrides the two methods themselves, at the root."""

    def __init__(self):
        super().__init__()
        self.middle, self.temperature = Scaled(7, 7), torch.rand(()).item()

    def forward(self, x):
        return super().forward(x) / self.temperature

    def state_dict(self):
        return {"net." + key: value for key, value in super().state_dict().items()} | {"temperature": self.temperature}

    def load_state_dict(self, state):
        self.temperature = state.pop("temperature")
        return super().load_state_dict({key.removeprefix("net."): value for key, value in state.items()})


@pytest.mark.parametrize("strategy", ["plain", "sharded", "flat", "fsdp2"])
def test_modules_with_state_dicts_of_their_own_come_back(tmp_path, strategy):
    def inner(seed):
        torch.manual_seed(seed)
        model = Net()
        model.middle = Scaled(7, 7)
        return spread(model, strategy)

    def outer(seed):
        torch.manual_seed(seed)
        return spread(Tempered(), strategy)

    def body(rank):
        for build in (inner, outer):
            saved, loaded = build(0), build(1)
            shoal.save(tmp_path, saved)
            shoal.load(tmp_path, loaded)
            assert loaded.middle.loads == 1 and saved.middle.loads == 0
            assert_same(loaded(INPUT), saved(INPUT))
        with pytest.raises(shoal.CheckpointError, match="is there but not in the model"):
            shoal.load(tmp_path, inner(2))

    run(body, 2)
    with pytest.raises(shoal.CheckpointError, match="no parameters or buffers, such as net.middle.gain"):
        shoal.export(tmp_path, tmp_path / "out")


def test_a_hook_that_only_casts_loses_no_precision(tmp_path):
    def halving(seed):
        model, _ = make_job(seed=seed)
        model.last.register_state_dict_post_hook(
            lambda _, state, *rest: state.update({key: value.half() for key, value in state.items()})
        )
        return model

    def body(rank):
        saved, loaded = halving(0), halving(1)
        shoal.save(tmp_path, saved)
        shoal.load(tmp_path, loaded)
        assert_same([whole(each) for each in loaded.parameters()], [whole(each) for each in saved.parameters()])

    run(body, 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("kind", ["dynamic", "per channel", "half", "static", "observed"])
def test_quantized_layers_come_back(tmp_path, kind):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3))
        if kind in ("static", "observed"):
            model = quantization.QuantWrapper(model)
            model.qconfig = quantization.get_default_qat_qconfig()
            model = quantization.prepare_qat(model)
            if seed == 0 or kind == "static":
                model(torch.randn(9, 5))
            return quantization.convert(model.eval()) if kind == "static" else model
        settings = {
            "dynamic": quantization.default_dynamic_qconfig,
            "per channel": quantization.per_channel_dynamic_qconfig,
            "half": quantization.float16_dynamic_qconfig,
        }
        return quantization.quantize_dynamic(model, {nn.Linear: settings[kind]})

    saved, loaded = build(0), build(1)
    shoal.save(tmp_path, saved)
    shoal.load(tmp_path, loaded)
    assert_same(loaded(INPUT), saved(INPUT))
    if kind != "observed":
        with pytest.raises(shoal.CheckpointError, match="load_pretrained cannot fill it"):
            shoal.load_pretrained(tmp_path, loaded)


def test_what_cannot_be_carried_is_refused_before_anything_is_written(tmp_path):
    def with_entry(make):
        model, _ = make_job()
        model.register_state_dict_post_hook(lambda module, state, *_: state.update(more=make(module)))
        return model

    def body(rank):
        with pytest.raises(TypeError, match=r"\['more'\] is a PosixPath"):
            shoal.save(tmp_path, with_entry(lambda module: Path("a")))

    run(body, 2)
    assert not os.listdir(tmp_path)


def test_entries_that_a_load_cannot_restore_are_named(tmp_path):
    model = Net()
    shoal.save(tmp_path / "before", model)
    model.register_state_dict_post_hook(lambda module, state, *_: state.update(scales=module.scales))
    model.scales = torch.ones(2)
    shoal.save(tmp_path / "after", model)
    with pytest.warns(UserWarning, match="does not hold scales"):
        shoal.load(tmp_path / "before", model)
    shoal.load(tmp_path / "after", model)
    model.scales = torch.zeros(2)
    with pytest.raises(shoal.CheckpointError, match="saves scales, but its load_state_dict does not take it back"):
        shoal.load(tmp_path / "after", model)
