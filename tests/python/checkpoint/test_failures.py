import os
import pickle
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checkpoint_jobs import PROGRAMS, Net, make_job, train, weights
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial

import shoal
from harness import run


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


SHARD = "rank-00001.safetensors"
DAMAGES = [
    (SHARD, lambda path: flip(path, -1), "do not match their checksum"),
    (SHARD, lambda path: flip(path, 20), "do not match their checksum"),
    (SHARD, lambda path: os.truncate(path, 100), "is truncated"),
    (SHARD, lambda path: path.write_bytes(path.read_bytes() + b"x"), "is too long"),
    (SHARD, Path.unlink, "is missing"),
    ("manifest.json", Path.unlink, "is missing"),
    ("manifest.json", lambda path: os.truncate(path, 100), "cut short"),
    ("manifest.json", lambda path: flip(path, path.read_text().index("first")), "does not match its checksum"),
    ("manifest.json", lambda path: flip(path, path.read_text().index('"version": 1') + 11), "no format version 0"),
    ("manifest.json", lambda path: path.write_text('{"format": "shoal-checkpoint", "version": 4}'), "4 is newer"),
]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    def body(rank):
        model, optimizer = make_job()
        train(model, optimizer, range(1))
        shoal.save(folder, model, optimizer, {"step": 1})

    folder = tmp_path_factory.mktemp("sound")
    run(body, 2)
    return folder


def assert_refused(path, model, optimizer, words):
    before = weights(model), torch.get_rng_state()
    with pytest.raises(shoal.CheckpointError, match=words):
        shoal.load(path, model, optimizer)
    assert torch.equal(weights(model), before[0]) and torch.equal(torch.get_rng_state(), before[1])
    assert optimizer is None or (not optimizer.state and optimizer.param_groups[0]["lr"] == 0.5)


@pytest.mark.parametrize("size", [2, 3])
def test_damage_is_refused_on_all_ranks_before_anything_changes(sound, tmp_path, size):
    for number, (name, damage, _) in enumerate(DAMAGES):
        damage(next(shutil.copytree(sound, tmp_path / str(number)).rglob(name)))

    def body(rank):
        model, optimizer = make_job(seed=1, lr=0.5)
        for number, (name, _, words) in enumerate(DAMAGES):
            assert_refused(tmp_path / str(number), model, optimizer, f"{name}.*{words}")
        assert shoal.load(sound, model, optimizer) == {"step": 1}

    run(body, size)


def test_what_does_not_fit_is_refused_before_anything_changes(sound):
    def changed(change):
        model = Net()
        change(model)
        return model

    def body(rank):
        for model, words in [
            (Net(width=8), r"first.weight has the shape \[7, 5\] there but \[8, 5\] in the model"),
            (changed(lambda model: model.add_module("more", nn.Linear(1, 1))), "more.weight is not there"),
            (changed(lambda model: delattr(model, "last")), "last.weight is there but not in the model"),
            (changed(lambda model: setattr(model.again, "bias", model.middle.bias)), "tied in the model"),
            (changed(lambda model: setattr(model, "seen", torch.tensor(0))), "seen has the dtype Float there"),
        ]:
            assert_refused(sound, model, None, words)
        assert_refused(sound, Net(width=7 + rank), None, "^rank 1: .*has the shape")

        model, _ = make_job(seed=1)
        first, *rest = model.parameters()
        for optimizer, words in [
            (torch.optim.SGD(model.parameters(), 0.5), "saved from AdamW and cannot be loaded into SGD"),
            (torch.optim.AdamW([{"params": [first]}, {"params": rest}], 0.5), "1 parameter groups but now has 2"),
            (torch.optim.AdamW(rest, 0.5), "first.weight was saved with state"),
        ]:
            assert_refused(sound, model, optimizer, words)

    run(body, 2)


def test_an_error_has_one_kind_on_all_ranks(sound, tmp_path):
    class Stateful(Net):
        def get_extra_state(self):
            return 1

    flip(next(shutil.copytree(sound, tmp_path / "flipped").rglob(SHARD)), -1)
    (tmp_path / "file").touch()
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/.metadata").write_bytes(b"no pickle")
    kinds = shoal.CheckpointError.Kind

    def body(rank):
        for kind, action in [
            (kinds.DAMAGED, lambda: shoal.load(tmp_path / "flipped", Net())),
            (kinds.UNFIT, lambda: shoal.load(sound, Net(width=7 + rank))),
            (kinds.SYSTEM, lambda: shoal.save(tmp_path / "file/run", Net())),
            # These two begin in Python, the first on one rank only.
            (kinds.UNFIT, lambda: shoal.load(sound, Stateful() if rank == 1 else Net())),
            (kinds.DAMAGED, lambda: shoal.load(tmp_path / "torch", Net())),
        ]:
            with pytest.raises(shoal.CheckpointError) as caught:
                action()
            assert caught.value.kind is kind, caught.value
            assert pickle.loads(pickle.dumps(caught.value)).kind is kind

    run(body, 2)


def test_only_no_checkpoint_at_all_is_file_not_found(sound, tmp_path):
    shutil.copytree(sound / "shoal-00000001", tmp_path / "unfinished/shoal-draft-0123456789abcdef")
    (tmp_path / "unfinished/manifest.json").write_text("{}")
    (tmp_path / "file").touch()

    def body(rank):
        for name in ("absent", "unfinished", "\udcff"):
            with pytest.raises(FileNotFoundError, match="there is no checkpoint"):
                shoal.load(tmp_path / name, Net())
        assert_refused(tmp_path / "file", Net(), None, "is a file")

    run(body, 2)


@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_one_ranks_failure_reaches_all_and_the_old_checkpoint_stays(tmp_path, backend):
    def body(rank):
        model, optimizer = make_job("fsdp2")
        shoal.save(tmp_path, model, optimizer, {"step": 1})

        with pytest.raises(TypeError if rank else shoal.CheckpointError, match=r"extra\['bad'\] is a Net"):
            shoal.save(tmp_path, model, optimizer, {"bad": Net() if rank else 0})
        with pytest.raises(shoal.CheckpointError, match="^rank 1: .* a file system that they share"):
            shoal.save(tmp_path / "elsewhere" if rank else tmp_path, model, optimizer)

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000 if rank else -1, -1))
        too_large = "rank 1: cannot write .*rank-00001.safetensors: File too large"
        with pytest.raises(shoal.CheckpointError, match=too_large):
            shoal.save(tmp_path, model, optimizer)
        with pytest.raises(shoal.CheckpointError, match=too_large):
            shoal.async_save(tmp_path, model, optimizer).wait()
        shoal.async_save(tmp_path, model, optimizer)
        with pytest.raises(shoal.CheckpointError, match=f"an earlier asynchronous save failed: {too_large}"):
            shoal.load(tmp_path, model, optimizer)
        assert shoal.load(tmp_path, model, optimizer) == {"step": 1}

    run(body, 2, backend=backend)
    assert sorted(os.listdir(tmp_path)) == [".shoal-lock", "shoal-00000001"]


def test_a_folder_without_permission_is_an_error_on_all_ranks():
    def body(rank):
        shoal.save(folder, Net(), extra={"step": 1})
        if os.geteuid() == 0:
            os.seteuid(65534)
        else:
            os.chmod(folder, 0o555)
        with pytest.raises(shoal.CheckpointError, match="Permission denied"):
            shoal.save(folder, Net())
        os.seteuid(os.getuid())
        assert shoal.load(folder, Net()) == {"step": 1}

    with tempfile.TemporaryDirectory() as folder:
        run(body, 2)


def test_bad_arguments_get_clear_errors(tmp_path):
    def body(rank):
        model, optimizer = make_job()
        loop = []
        loop.append(loop)
        columns = nn.Linear(2, 2)
        columns.weight = nn.Parameter(DTensor.from_local(torch.ones(2, 2), init_device_mesh("cpu", (2,)), [Partial()]))
        alone, _ = dist.new_subgroups(1)
        for error, words, call in [
            (ValueError, "keep_last", lambda: shoal.save(tmp_path, model, keep_last=0)),
            (ValueError, "empty", lambda: shoal.save("", model)),
            (TypeError, "must be a torch.nn.Module", lambda: shoal.save(tmp_path, model.state_dict())),
            (TypeError, "must be a torch.optim.Optimizer", lambda: shoal.save(tmp_path, model, {"step": 1})),
            (ValueError, "not a parameter of the model", lambda: shoal.save(tmp_path, Net(), optimizer)),
            (ValueError, "contains itself", lambda: shoal.save(tmp_path, model, extra={"loop": loop})),
            (ValueError, "no rank has its values", lambda: shoal.save(tmp_path, columns)),
            (shoal.CheckpointError, "meta device", lambda: shoal.save(tmp_path, nn.Linear(1, 1, device="meta"))),
            (shoal.CheckpointError, "do not make up", lambda: shoal.save(tmp_path, model, group=alone)),
        ]:
            with pytest.raises(error, match=words):
                call()

    run(body, 2)
    assert not os.listdir(tmp_path)


def test_keep_last_deletes_only_shoals_own_files(tmp_path):
    root, model = tmp_path / "deep/run", Net()
    shoal.save(root, model)
    (root / "shoal-00000001/notes.txt").write_text("mine")
    shoal.save(root, model, extra={"step": 2})
    (root / "shoal-00000002").rename(tmp_path / "best")
    (root / "shoal-00000002").symlink_to(tmp_path / "best")
    for step in range(3, 7):
        shoal.save(root, model, extra={"step": step}, keep_last=2)

    assert sorted(os.listdir(root)) == [f"shoal-0000000{number}" for number in (1, 2, 5, 6)]
    assert os.listdir(root / "shoal-00000001") == ["notes.txt"]
    for path, step in [(root, 6), (root / "shoal-00000005", 5), (tmp_path / "best", 2)]:
        assert shoal.load(path, model) == {"step": step}
    with pytest.raises(shoal.CheckpointError, match="is a single checkpoint"):
        shoal.save(tmp_path / "best", model)


def test_an_asynchronous_save_completes_while_training_goes_on(tmp_path):
    def body(rank):
        model, optimizer = make_job()
        saved = weights(model)
        shoal.async_save(tmp_path, model, optimizer)
        train(model, optimizer, range(2))
        deadline = time.monotonic() + 60
        while not (tmp_path / "shoal-00000001").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return saved

    saved, _ = run(body, 2)
    shoal.load(tmp_path, model := Net())
    assert torch.equal(weights(model), saved)
    assert sorted(os.listdir(tmp_path / "shoal-00000001")) == ["manifest.json", "rank-00000.safetensors", SHARD]


def test_the_command_line_inspects_verifies_and_exports(sound, tmp_path):
    def command(*words):
        done = subprocess.run([PROGRAMS / "shoal", "checkpoint", *words], capture_output=True, text=True, timeout=60)
        return done.returncode, done.stdout + done.stderr

    code, shown = command("inspect", sound)
    assert code == 0 and '{"step": 1}' in shown and "model/middle.weight = model/again.weight" in shown
    assert "exp_avg" not in shown and "exp_avg" in command("inspect", "--all", sound)[1]
    assert command("verify", sound) == (0, f"{sound}/shoal-00000001 is whole\n")
    assert command("export", sound, tmp_path / "out")[1].endswith("name it: rank=0, or --rank 0\n")
    assert command("export", sound, tmp_path / "out", "--rank", "0")[0] == 0
    assert command("export", sound, tmp_path / "out", "--rank=0")[1].endswith("overwrite=True, or --overwrite\n")
    assert command("export", sound, tmp_path / "out", "--rank=1", "--overwrite")[0] == 0

    exported = (tmp_path / "out/model.safetensors").read_bytes()
    flip(next(shutil.copytree(sound, tmp_path / "damaged").rglob(SHARD)), -1)
    for words in (["verify"], ["export", tmp_path / "out", "--rank=0", "--overwrite"]):
        code, shown = command(words[0], tmp_path / "damaged", *words[1:])
        assert code == 1 and f"{SHARD} is damaged" in shown
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [exported]
    assert command("inspect", tmp_path / "absent") == (1, f"shoal: there is no checkpoint in {tmp_path}/absent\n")
