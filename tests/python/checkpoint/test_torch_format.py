"""Folders that torch.distributed.checkpoint wrote."""

import datetime
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoint_jobs import Net, make_job, train, weights
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, get_state_dict
from torch.testing import assert_close

import shoal
from harness import run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
LAYOUTS = ("named", "nested", "flattened", "numbered")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def body(rank):
        model, optimizer = make_job("fsdp2")
        train(model, optimizer, range(2))
        tensors, state = get_state_dict(model, optimizer)
        flat = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))[1]
        others = {name: each * 2 for name, each in tensors.items()}
        layouts = [
            {"model": tensors, "optimizer": state, "step": 2},
            {"app": {"average": others, "model": tensors, "optim": state}, "step": 2},
            {**tensors, "optimizer": flat, "step": 2, "when": datetime.date.today()},
            {"net": model.state_dict(), "opt": optimizer.state_dict(), "step": 2},
        ]
        for name, layout in zip(LAYOUTS, layouts):
            dcp.save(layout, checkpoint_id=folder / name)

    folder = tmp_path_factory.mktemp("torch")
    run(body, 2, backend="gloo")
    return folder


def test_a_run_moves_to_shoal_at_another_size(saved):
    train(*(reference := make_job("plain")), range(4))

    def body(rank):
        for name in LAYOUTS:
            for strategy in ("sharded", "plain", "flat")[: 2 if name == "numbered" else 3]:
                model, optimizer = make_job(strategy, seed=1, lr=0.5)
                assert shoal.load(saved / name, model, optimizer)["step"] == 2
                train(model, optimizer, range(2, 4)) if strategy != "plain" else train_alone(model, optimizer)
                assert_close(weights(model), weights(reference[0]), msg=f"{name}, {strategy}")

    def train_alone(model, optimizer):
        for step in range(2, 4):
            batch = (torch.arange(300.0) * (step + 1)).sin().view(60, 5)
            (model(batch) - batch[:, :1]).square().mean().backward()
            optimizer.step(), model.zero_grad()

    run(body, 3)


def test_weights_alone_load_into_a_model_on_the_meta_device(saved):
    train(*(reference := make_job("plain")), range(2))
    with torch.device("meta"):
        model = Net()
    with pytest.warns(UserWarning, match="also holds when, which"):
        assert shoal.load(saved / "flattened", model) == {"step": 2}
    assert_close(weights(model), weights(reference[0]))


def test_a_later_save_to_the_same_folder_is_what_loads(tmp_path):
    dcp.save({"model": Net().state_dict(), "step": 1}, checkpoint_id=tmp_path, no_dist=True)
    model = Net()
    assert shoal.load(tmp_path, model) == {"step": 1}
    shoal.save(tmp_path, model, extra={"step": 2})
    assert shoal.load(tmp_path, model) == {"step": 2}


def test_what_does_not_fit_is_refused_before_anything_changes(saved):
    shorter, tied = Net(), Net()
    del shorter.last
    tied.again.bias = tied.middle.bias
    for model, kind, words in [
        (Net(width=8), None, r"first.weight has the shape \[7, 5\] there but \[8, 5\]"),
        (nn.Linear(2, 2), None, "weight is not there"),
        (shorter, None, "last.weight is there but not in the model"),
        (tied, None, "middle.bias and again.bias are tied in the model but separate there"),
        (Net(), torch.optim.SGD, "so it was no SGD"),
    ]:
        before = weights(model)
        with pytest.raises(shoal.CheckpointError, match=words):
            shoal.load(saved / "named", model, kind and kind(model.parameters()))
        assert torch.equal(weights(model), before)


def prefixed(prefix, tensors):
    return {prefix + name: each for name, each in tensors.items()}


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        (lambda ours, mean: {"ema": {"model": mean}, "model": ours}, None),
        (lambda ours, mean: {"ema": {"model": mean}, **ours}, None),
        (lambda ours, mean: {"ema": mean, "model": prefixed("module.", ours)}, None),
        (lambda ours, mean: {"ema": mean, "model": prefixed("net.", ours)}, r"under model \(with the prefix net.\)"),
        (lambda ours, mean: {"ema": mean, "state_dict": prefixed("model.", ours)}, "cannot choose"),
        (lambda ours, mean: {"ema": {"model": mean}, "state_dict": ours}, "cannot choose"),
        (lambda ours, mean: {"ema": {"model": mean}, "app": {"weights": ours}}, "cannot choose"),
        (lambda ours, mean: {"ema": mean, "model": dict(list(ours.items())[1:])}, "seen is not there"),
    ],
)
def test_an_average_is_never_taken_for_the_model(tmp_path, layout, words):
    trained, model = Net(), Net()
    dcp.save(layout(trained.state_dict(), Net().state_dict()), checkpoint_id=tmp_path, no_dist=True)
    if words:
        with pytest.raises(shoal.CheckpointError, match=words):
            shoal.load(tmp_path, model)
    else:
        shoal.load(tmp_path, model)
        assert torch.equal(weights(model), weights(trained))


def test_keys_that_were_integers_are_so_again(tmp_path):
    scheduler = torch.optim.lr_scheduler.MultiStepLR(make_job("plain")[1], [2, 10])
    dcp.save({"model": Net(), "scheduler": scheduler, "codes": {"07": 1}}, checkpoint_id=tmp_path, no_dist=True)
    with pytest.warns(UserWarning, match="those of milestones were taken for integers"):
        assert shoal.load(tmp_path, Net()) == {"scheduler": scheduler.state_dict(), "codes": {"07": 1}}


def test_an_optimizers_state_goes_to_its_own_parameters_or_nowhere(tmp_path):
    def job(choose, kind=torch.optim.AdamW):
        model = make_job("plain")[0]
        return model, [kind(each) for each in choose(list(model.named_parameters()))]

    def save(name, model, optimizers, state=None):
        train(model, optimizers[0], [0]), train(model, optimizers[-1], [1])
        state = optimizers[0] if state is None else state(model, optimizers)
        dcp.save({"model": model, "optimizer": state}, checkpoint_id=tmp_path / name, no_dist=True)
        return moments(model, optimizers)

    def moments(model, optimizers):
        return [one.state[each]["exp_avg"] for each in model.parameters() for one in optimizers if each in one.state]

    def unnamed(pairs):
        return [[each for _, each in pairs]]

    for name, before, after, state in [
        ("names", lambda pairs: [pairs], lambda pairs: [pairs[::-1]], None),
        ("other names", lambda pairs: [[("x." + name, each) for name, each in pairs]], unnamed, None),
        ("two", *[lambda pairs: [pairs[:2], pairs[2:]]] * 2, get_optimizer_state_dict),
    ]:
        wanted = save(name, *job(before), state)
        shoal.load(tmp_path / name, *(resumed := job(after)))
        assert_close(moments(*resumed), wanted, rtol=0, atol=0)
    save("numbers", *job(unnamed))
    save("radam", *job(unnamed, torch.optim.RAdam))
    for name, resumed, words in [
        ("numbers", job(lambda pairs: unnamed(pairs[::-1])), "in the order that it had"),
        ("two", job(lambda pairs: [pairs[2:]]), "first.weight was saved with an optimizer's state"),
        ("numbers", job(unnamed, torch.optim.RAdam), "has amsgrad, so it was no RAdam"),
        ("radam", job(unnamed, torch.optim.Adamax), "has no exp_inf, so it was no Adamax"),
    ]:
        with pytest.raises(shoal.CheckpointError, match=words):
            shoal.load(tmp_path / name, *resumed)


def test_what_cannot_be_loaded_does_not_pass_for_no_checkpoint(tmp_path):
    dcp.save({"model": Net()}, checkpoint_id=tmp_path / "step-10", no_dist=True)
    with pytest.raises(shoal.CheckpointError, match="in folders such as step-10"):
        shoal.load(tmp_path, Net())
    (tmp_path / "step-10/.metadata").unlink()
    with pytest.raises(shoal.CheckpointError, match="but no .metadata"):
        shoal.load(tmp_path / "step-10", Net())
    (tmp_path / "shard-00001-model-00001-of-00001.safetensors").touch()
    with pytest.raises(shoal.CheckpointError, match="load_pretrained reads those"):
        shoal.load(tmp_path, Net())


def test_the_metadata_runs_no_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(shoal.CheckpointError, match="mkdir, which Shoal does not run"):
        shoal.load(tmp_path, Net())
    assert not (tmp_path / "ran").exists()
