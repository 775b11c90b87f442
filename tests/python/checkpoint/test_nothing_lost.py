"""Saves, loads and exports give all that they were given, or an error."""

import collections
import datetime
import enum
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import time

import fsspec
import numpy
import psutil
import pytest
import torch
import torch.distributed as dist
import transformers
from checkpoint_jobs import REPOSITORY, Net, make_job, weights, whole
from safetensors.torch import load_file
from tiny_models import tiny_config
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shoal
from harness import run

FIXTURES = REPOSITORY / "tests/checkpoint/fixtures"


def table(changed=None, by=1.0, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(301, 17), nn.Linear(17, 2))
    model[0].weight.detach().copy_((torch.arange(301 * 17.0) * 37 % 101 - 50).view(301, 17) / 7)
    if changed is not None:
        model[0].weight.detach()[changed] += by
    return model.to(dtype)


def frozen(model):
    model[0].requires_grad_(False)
    return model


def test_a_frozen_weight_is_known_by_all_its_elements_in_any_layout(tmp_path):
    layouts = [{}, {"shard_placement_fn": lambda each: Shard(each.dim() - 1)}, {"use_orig_params": False}]

    def body(rank):
        for saved in layouts:
            shoal.save(tmp_path, shoal.fully_shard(frozen(table()), **saved), trainable_only=True)
            for options in layouts:
                shoal.load(tmp_path, shoal.fully_shard(frozen(table()), **options))
                for changed in [(0, 16), (150, 8), (300, 16)]:
                    with pytest.raises(shoal.CheckpointError, match="0.weight was frozen and left out, and has other"):
                        shoal.load(tmp_path, shoal.fully_shard(frozen(table(changed, 1e-5)), **options))

    run(body, 3)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        shoal.load(tmp_path, frozen(table(dtype=dtype)))
        with pytest.raises(shoal.CheckpointError, match="other values"):
            shoal.load(tmp_path, frozen(table((299, 3), dtype=dtype)))
    shoal.save(tmp_path, frozen(table(dtype=torch.bfloat16)), trainable_only=True)
    shoal.load(tmp_path, frozen(table()))


def test_the_digest_is_that_of_the_formats_description(tmp_path):
    def key(number):
        mixed = (number + 1) * 0x9E3779B97F4A7C15 % 2**64
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
        return mixed ^ mixed >> 31

    shoal.save(tmp_path, model := frozen(table()), trainable_only=True)
    data, total = model[0].weight.numpy().tobytes(), 0
    for number in range(-(-len(data) // 8)):
        block, place = divmod(number, 512)
        word = int.from_bytes(data[8 * number : 8 * number + 8], "little")
        total += word * (key(place) | 1) * (key(513 + 2 * block) << 64 | key(512 + 2 * block) | 1)
    manifest = json.loads(next(tmp_path.glob("*/manifest.json")).read_text())
    assert manifest["version"] == 3 and manifest["tensors"][0]["digests"]["F32"] == f"{total % 2**128:032x}"


def test_the_fixture_with_samples_still_loads():
    """Saved from frozen(table()) on 2 ranks, in format 1. It must never be written again."""
    shoal.load(FIXTURES / "version1-samples", model := frozen(table()))
    assert torch.equal(model[1].bias, torch.tensor([1.0, 2.0]))
    with pytest.raises(shoal.CheckpointError, match="other values"):
        shoal.load(FIXTURES / "version1-samples", frozen(table((0, 3))))


def test_the_version_3_fixture_still_loads():
    """Saved to a store from frozen(table()) on 2 ranks, with its bias in `extra`. It must never be written again."""
    extra = shoal.load(FIXTURES / "version3", model := frozen(table()))
    assert_close([model[1].bias.detach(), extra["bias"]], [torch.tensor([1.0, 2.0])] * 2)
    with pytest.raises(shoal.CheckpointError, match="other values"):
        shoal.load(FIXTURES / "version3", frozen(table((300, 3))))


def test_copies_in_other_meshes_that_differ_in_one_row_are_all_kept(tmp_path):
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "expert"))
        for name, by in (("apart", 0.5), ("drifted", 1e-5)):
            saved = shoal.fully_shard(table(7, by * mesh.get_local_rank("expert")), mesh=mesh["shard"])
            optimizer = torch.optim.Adam(saved.parameters())
            for parameter in saved.parameters():
                parameter.grad = parameter.detach().clone()
            optimizer.step()
            shoal.save(tmp_path / name, saved, optimizer)
            loaded = shoal.fully_shard(table(0), mesh=mesh["shard"])
            shoal.load(tmp_path / name, loaded, other := torch.optim.Adam(loaded.parameters()))
            assert torch.equal(weights(loaded), weights(saved))
            moments = [
                whole(each.state[model[0].weight]["exp_avg"]) for each, model in [(optimizer, saved), (other, loaded)]
            ]
            assert torch.equal(*moments)
            with pytest.raises(shoal.CheckpointError, match="0.weight had different values on ranks that saved the"):
                shoal.load(tmp_path / name, shoal.fully_shard(table()))
        return weights(saved)

    first = run(body, 4)[0]
    with pytest.raises(shoal.CheckpointError, match="0.weight had different values .* take_first_copy"):
        shoal.load(tmp_path / "drifted", table(0))
    shoal.load(tmp_path / "drifted", model := table(0), take_first_copy=True)
    assert torch.equal(weights(model), first)
    with pytest.raises(shoal.CheckpointError, match="0.weight was not the same on all the ranks"):
        shoal.export(tmp_path / "apart", tmp_path / "out")


@pytest.mark.parametrize("options", [{}, {"use_orig_params": False}])
def test_replicas_that_have_come_apart_are_all_kept(tmp_path, options):
    def body(rank):
        def build():
            return shoal.fully_shard(table(), mesh=mesh, **options)

        def own(model):
            return getattr(first := next(model.parameters()).detach(), "_local_tensor", first)

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard"))
        own(saved := build()).view(-1)[1234] += rank == 3
        shoal.save(tmp_path / "run", saved)
        shoal.load(tmp_path / "run", loaded := build())
        assert torch.equal(own(loaded), own(saved))

        # What different meshes held must not become replicas, although each rank's part is the same.
        shoal.save(tmp_path / "meshes", shoal.fully_shard(table(7, rank // 2), mesh=mesh["shard"]))
        with pytest.raises(shoal.CheckpointError, match="0.weight had different values"):
            shoal.load(tmp_path / "meshes", shoal.fully_shard(table(), mesh=mesh))

    run(body, 4)
    with pytest.raises(shoal.CheckpointError, match="0.weight had different values"):
        shoal.load(tmp_path / "run", table())
    with pytest.raises(shoal.CheckpointError, match="0.weight was not the same on all the ranks"):
        shoal.export(tmp_path / "run", tmp_path / "out")


def test_optimizer_state_that_differs_between_equal_replicas_is_not_merged_unasked(tmp_path):
    def body(rank):
        model = shoal.replicate(table())
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        momentum = optimizer.state[model[0].weight]["momentum_buffer"] = torch.ones_like(model[0].weight)
        momentum.to_local()[200, 3] += rank * 2**-23
        shoal.save(tmp_path, model, optimizer)
        shoal.load(tmp_path, model, optimizer)
        assert torch.equal(optimizer.state[model[0].weight]["momentum_buffer"].to_local(), momentum.to_local())

    run(body, 2)
    optimizer = torch.optim.SGD((model := table()).parameters(), momentum=0.9)
    shoal.load(tmp_path, model)
    with pytest.raises(shoal.CheckpointError, match="0.weight/momentum_buffer had different values"):
        shoal.load(tmp_path, model, optimizer)
    shoal.load(tmp_path, model, optimizer, take_first_copy=True)
    assert optimizer.state[model[0].weight]["momentum_buffer"].eq(1).all()


def test_an_export_takes_one_ranks_values_only_when_told_whose(tmp_path):
    def body(rank):
        model, _ = make_job()
        model.seen += 5 + rank
        shoal.save(tmp_path / "run", model)

    run(body, 2)
    with pytest.raises(shoal.CheckpointError, match="seen was not the same on all the ranks .* rank=0"):
        shoal.export(tmp_path / "run", tmp_path / "out")
    with pytest.raises(ValueError, match="one of the 2 that saved"):
        shoal.export(tmp_path / "run", tmp_path / "out", rank=2)
    assert not (tmp_path / "out").exists()
    for rank in range(2):
        shoal.export(tmp_path / "run", tmp_path / "out", overwrite=True, rank=rank)
        assert load_file(tmp_path / "out/model.safetensors")["seen"] == 5 + rank


def test_an_export_has_every_entry_of_the_state_dict_or_is_refused(tmp_path):
    class Noted(nn.Linear):
        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    model = nn.Sequential(Noted(2, 2), Noted(2, 2))
    model[0].note, model[1].note = torch.arange(3), torch.tensor(0.5)
    shoal.save(tmp_path / "run", model)
    shoal.export(tmp_path / "run", tmp_path / "out")
    assert_close(load_file(tmp_path / "out/model.safetensors"), dict(model.state_dict()))

    model[1].note = {"scale": 2}
    renaming = Net()
    renaming.register_state_dict_post_hook(lambda module, state, *_: state.update(head=state.pop("last.weight")))
    for each, words in [(model, "has 1._extra_state, which is not"), (renaming, "other names .* such as head")]:
        shoal.save(tmp_path / "run", each)
        with pytest.raises(shoal.CheckpointError, match=words):
            shoal.export(tmp_path / "run", tmp_path / "out", overwrite=True)


def test_an_export_leaves_no_configuration_of_another_model(tmp_path):
    kind, out = transformers.LlamaForCausalLM, tmp_path / "out"
    shoal.save(tmp_path / "llama", kind(config := tiny_config(kind)))
    shoal.save(tmp_path / "plain", Net())
    config.rms_norm_eps = 0.25
    config.save_pretrained(out)
    (out / "tokenizer.json").write_text("mine")
    for name in ("llama", "plain"):
        with pytest.raises(shoal.CheckpointError, match="config.json exists, and is not that of the saved model"):
            shoal.export(tmp_path / name, out)
    assert sorted(os.listdir(out)) == ["config.json", "tokenizer.json"]

    shoal.export(tmp_path / "llama", out, overwrite=True)
    saved = json.loads((out / "config.json").read_text())
    assert saved["rms_norm_eps"] != 0.25
    (out / "model.safetensors").unlink()
    (out / "config.json").write_text(json.dumps(saved, indent=4), newline="\r\n", encoding="utf-8-sig")
    shoal.export(tmp_path / "llama", out)
    shoal.export(tmp_path / "plain", out, overwrite=True)
    assert sorted(os.listdir(out)) == ["model.safetensors", "tokenizer.json"]


def test_an_export_leaves_no_weights_of_another_model(tmp_path):
    kind, out = transformers.LlamaForCausalLM, tmp_path / "out"
    shoal.save(tmp_path / "llama", kind(config := tiny_config(kind)))
    config.rms_norm_eps = 0.25
    config.save_pretrained(out)
    for name in ("pytorch_model.bin", "model.fp16.safetensors"):
        (out / name).write_text("old")
        with pytest.raises(shoal.CheckpointError, match=f"{name} belongs to another config.json"):
            shoal.export(tmp_path / "llama", out, overwrite=True)
        (out / name).unlink()
    shoal.export(tmp_path / "llama", out, overwrite=True)
    (out / "pytorch_model.bin").write_text("the same model")
    shoal.export(tmp_path / "llama", out, overwrite=True)


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_the_last_checkpoint_that_holds_a_frozen_weight_is_kept(tmp_path, scheme):
    def numbers():
        client, path = fsspec.url_to_fs(root)
        return sorted(int(name.rpartition("/")[2][6:14]) for name in client.ls(path, detail=False))

    root, model = f"{scheme}{tmp_path}", Net()
    for _ in range(2):
        shoal.save(root, model, keep_last=2)
    for layer, kept in [(model.first, [2, 4]), (model.last, [2, 4, 6])]:
        layer.requires_grad_(False)
        for _ in range(2):
            shoal.save(root, model, trainable_only=True)
        assert numbers() == kept
    shoal.save(root, model)
    assert numbers() == [7]


class Colour(enum.IntEnum):
    RED = 3


class Folded(str):
    def __eq__(self, other):
        return self.lower() == other.lower()


def test_a_value_in_extra_comes_back_equal_or_is_refused(tmp_path):
    model = Net()
    masked = numpy.ma.MaskedArray([[1.5, 2], [3, 4]], [[0, 1], [0, 0]], fill_value=-7, hard_mask=True)
    arrays = {"big": numpy.arange(3, dtype=">i4"), "back": numpy.arange(6.0)[::-2], "one": numpy.array(2.5)}
    values = {
        "colour": Colour.RED,
        "halves": {"\ud83d\ude00": "\udcff é"},
        "pair": collections.namedtuple("Pair", "a b")(1, [2]),
        "scalars": [numpy.float32(0.1), numpy.float64(0.1), numpy.uint64(2**63), numpy.bool_(True), numpy.str_("a")],
        "size": torch.Size([2, 3]),
        "lists": collections.defaultdict(list, a=[1]),
    }
    shoal.save(tmp_path, model, extra={"masked": masked, "bare": numpy.ma.MaskedArray([1]), **arrays, **values})
    extra = shoal.load(tmp_path, model)
    assert {key: extra[key] for key in values} == values
    assert all(numpy.array_equal(extra[key], array) for key, array in arrays.items())
    assert repr(extra["masked"]) == repr(masked) and extra["masked"].hardmask and extra["masked"].data[0, 1] == 2
    assert extra["bare"].mask is numpy.ma.nomask

    for value in [
        numpy.datetime64("2020-01-01T00:00:00.000000001"),
        numpy.timedelta64(5, "ns"),
        numpy.longdouble(1) / 3,
        numpy.zeros(1, "i4,f4")[0],
        numpy.ma.masked,
        numpy.ones((2, 2)).view(numpy.matrix),
        Folded("A"),
        datetime.date.today(),
    ]:
        with pytest.raises(TypeError, match=r"extra\['value'\] is a .* which a checkpoint cannot hold"):
            shoal.save(tmp_path, model, extra={"value": value})


def save_in_background_with_a_full_disk(folder):
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    shoal.async_save(folder, nn.Linear(300, 300))


def test_a_failed_last_save_ends_the_process_with_an_error(tmp_path):
    program = """import resource, sys, torch, shoal
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
shoal.async_save(sys.argv[1], torch.nn.Linear(300, 300))
print("done")"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (1, "done\n") and "File too large" in done.stderr
    assert not os.listdir(tmp_path)

    child = multiprocessing.get_context("fork").Process(target=save_in_background_with_a_full_disk, args=[tmp_path])
    child.start()
    child.join(120)
    assert child.exitcode == 1


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)


def test_a_second_job_cannot_use_a_folder_until_the_first_has_ended(tmp_path):
    def body(rank):
        model, optimizer = make_job("plain")
        if rank == 0:
            dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
            shoal.save(tmp_path / "saved", model, extra={"job": 0})
            dist.destroy_process_group()
            protected = shoal.protect(model, optimizer, folder=tmp_path / "protected")
            (tmp_path / "first").touch()
            wait_for(tmp_path / "refused1"), wait_for(tmp_path / "refused2")
            return protected.steps_done
        wait_for(tmp_path / "first")
        with pytest.raises(shoal.CheckpointError, match=r"another job is using .* \(process \d+ on "):
            if rank == 1:
                shoal.save(tmp_path / "saved", model)
            else:
                shoal.protect(model, optimizer, folder=tmp_path / "protected")
        assert shoal.load(tmp_path / "saved", model) == {"job": 0}
        (tmp_path / f"refused{rank}").touch()

    run(body, 3, backend=None)
    for name in ("saved", "protected"):
        shoal.save(tmp_path / name, Net())
        assert len(os.listdir(tmp_path / name)) == 1


def test_a_job_lets_go_of_a_folder_that_it_used_once(tmp_path):
    def body(rank):
        for name in ("latest", "step1", "latest", "step2", "step3"):
            shoal.save(tmp_path / name, Net())
        assert sorted(path.parent.name for path in tmp_path.glob("*/.shoal-lock")) == ["latest", "step3"]

    run(body, 1)


def test_another_rank_of_the_job_takes_its_folder_over(tmp_path):
    def body(rank):
        own, _ = dist.new_subgroups(1)
        shoal.save(tmp_path, Net(), extra={"turn": 0})
        if rank == 1:
            shoal.save(tmp_path, Net(), extra={"turn": 1}, group=own)
        dist.barrier()
        assert shoal.load(tmp_path, Net()) == {"turn": 1}
        shoal.save(tmp_path, Net(), extra={"turn": 2})

    run(body, 2)
    assert shoal.load(tmp_path, Net()) == {"turn": 2}


def test_a_huge_manifest_is_refused_under_a_cap_on_memory(tmp_path):
    shoal.save(tmp_path, model := Net())
    path = tmp_path / "shoal-00000001/manifest.json"
    path.write_text(path.read_text().rstrip()[:-1] + ', "more": [' + "0," * 10**7 + "0]}")

    def body(rank):
        cap = psutil.Process().memory_info().vms + (100 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        with pytest.raises(shoal.CheckpointError, match="does not match its checksum"):
            shoal.load(tmp_path, model)
        os.truncate(path, 1 << 32)
        with pytest.raises(shoal.CheckpointError, match="the limit is 268435456"):
            shoal.load(tmp_path, model)

    run(body, 1, backend=None)
