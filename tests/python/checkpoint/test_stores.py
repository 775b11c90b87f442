"""Checkpoints in object stores. The server is moto, or with TEST_S3_SERVER=seaweedfs a real one."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import aiobotocore.session  # noqa: F401  Once, and not in every forked rank.
import fsspec
import pytest
import s3fs
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from checkpoint_jobs import PROGRAMS, REPOSITORY, Net, backward, make_job, train, weights, whole
from faulty_proxy import faulty_proxy
from safetensors.torch import load as load_safetensors
from tiny_models import tiny_config
from torch import nn
from torch.testing import assert_close

import shoal
from harness import run
from s3_servers import BUCKET, plain_client, serve

ROUNDS = int(os.environ.get("TEST_S3_KILLS", "2"))

SLOW = pytest.mark.skipif("TEST_S3_SERVER" not in os.environ, reason="run by `make test-s3`")


@pytest.fixture(scope="module")
def server():
    with serve(os.environ.get("TEST_S3_SERVER", "moto")) as endpoint:
        yield endpoint, plain_client(endpoint)


class Folder(str):
    """A URL, and a way to look at what is under it that does not go through Shoal."""

    def objects(self):
        prefix = self.removeprefix(f"s3://{BUCKET}/") + "/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return sorted(each["Key"].removeprefix(prefix) for page in pages for each in page.get("Contents", ()))

    def at(self, name):
        return {"Bucket": BUCKET, "Key": f"{self.removeprefix(f's3://{BUCKET}/')}/{name}"}

    def read(self, name):
        return self.client.get_object(**self.at(name))["Body"].read()

    def write(self, name, data):
        self.client.put_object(**self.at(name), Body=data)


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server[0])
    folder = Folder(f"s3://{BUCKET}/{uuid.uuid4().hex}")
    folder.client = server[1]
    return folder


def alone(body):
    """In a process of its own, since a client keeps its endpoint and has a thread."""
    return run(lambda rank: body(), 1, backend=None)[0]


def stored(url):
    return [name for name in url.objects() if not name.startswith(".shoal-lock")]


def test_a_job_saves_on_two_ranks_and_resumes_on_three(url):
    def first(rank):
        with pytest.raises(FileNotFoundError):
            shoal.load(url, Net())
        model, optimizer = make_job()
        for step in range(3):
            train(model, optimizer, [step])
            (shoal.async_save if step == 1 else shoal.save)(url, model, optimizer, {"step": step + 1}, keep_last=2)

    def second(rank):
        model, optimizer = make_job(seed=1)
        protected = shoal.protect(model, optimizer, folder=url + "/")
        assert protected.steps_done == 3
        train(model, optimizer, range(3, 5))
        protected.async_save().wait()
        return weights(model)

    run(first, 2)
    assert [name[:14] for name in stored(url)] == ["shoal-00000002"] * 3 + ["shoal-00000003"] * 3
    train(*(reference := make_job("plain")), range(5))
    assert_close(run(second, 3)[0], weights(reference[0]))
    assert [name[:14] for name in stored(url)] == ["shoal-00000004"] * 4


@pytest.mark.parametrize(("hosts", "going_on_from"), [(None, 3), ([0, 1, 2], 2)])
def test_a_protected_job_outlives_the_rank_that_holds_its_lock(url, hosts, going_on_from):
    """Memory has the last step after the loss of a process, and only the store has one after the loss of a host."""
    starts = []

    @shoal.survive
    def job(seat):
        dist.init_process_group("shoal")
        model, optimizer = make_job()
        protected = shoal.protect(model, optimizer, folder=url)
        starts.append((protected.steps_done, dist.get_world_size()))
        for step in range(protected.steps_done, 5):
            backward(model, step)
            if (seat, step) == (0, 3):
                os.kill(os.getpid(), signal.SIGKILL)
            protected.step()
            if step in (1, 4):
                protected.async_save().wait()
        return starts, weights(model)

    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    env = lambda rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    train(*(reference := make_job("plain")), range(5))
    for seen, result in run(job, 3, backend=None, env=env, hosts=hosts, doomed=[0])[1:]:
        assert seen == [(0, 3), (going_on_from, 2)]
        assert_close(result, weights(reference[0]))
    assert [name[:14] for name in stored(url)] == ["shoal-00000002"] * 3
    assert_close(alone(lambda: (shoal.load(url, model := Net()), weights(model))[1]), weights(reference[0]))


def test_large_files_go_in_parts_and_a_rank_reads_only_its_own(url, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Embedding(9000, 1024)

    def body(rank):
        shoal.save(url, shoal.fully_shard(build(0)))
        model, counts, read = shoal.fully_shard(build(1)), [], shoal.checkpoint._stores.Store.read
        shoal.checkpoint._stores.Store.read = lambda *arguments: counts.append(arguments[-1]) or read(*arguments)
        shoal.load(url, model)
        assert torch.equal(whole(model.weight), build(0).weight)
        assert 18e6 < sum(counts) < 24e6 and max(counts) <= 8 << 20
        if rank == 0:
            shoal.export(url, url + "/out")

    run(body, 2)
    assert torch.equal(load_safetensors(url.read("out/model.safetensors"))["weight"], build(0).weight)
    # A copy of the bucket is a checkpoint too, and a file's parts join up to safetensors.
    for name in stored(url):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(url.read(name))
    shoal.load(tmp_path, copy := build(1))
    assert torch.equal(copy.weight, build(0).weight)
    parts = sorted(tmp_path.glob("*/rank-00001.*"))
    joined = load_safetensors(b"".join(part.read_bytes() for part in parts))
    assert len(parts) == 2 and torch.equal(joined["model/weight"], copy.weight[4500:])

    damaged = bytearray(parts[1].read_bytes())
    damaged[1000] ^= 1
    url.write(str(parts[1].relative_to(tmp_path)), bytes(damaged))

    def refuse(rank):
        with pytest.raises(shoal.CheckpointError, match=r"rank-00001.safetensors.00001 is damaged"):
            shoal.load(url, model := shoal.fully_shard(build(1)))
        assert torch.equal(whole(model.weight), build(1).weight)

    run(refuse, 2)


def test_earlier_formats_are_read_and_the_command_takes_urls(url, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")  # The command knows its own Python and package.
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def command(*words, program=PROGRAMS / "shoal"):
        done = subprocess.run([program, "checkpoint", *words], capture_output=True, text=True, timeout=120)
        return done.returncode, done.stdout + done.stderr

    fixtures = REPOSITORY / "tests/checkpoint/fixtures"
    for path in fixtures.glob("version[12]/*/*"):
        url.write(str(path.relative_to(fixtures)), path.read_bytes())

    def export():
        for name in ("version1", "version2"):
            shoal.export(f"{url}/{name}", f"{url}/{name}-out", rank=0)

    alone(export)
    for name in ("version1", "version2"):
        shoal.export(fixtures / name, tmp_path / name, rank=0)
        assert url.read(f"{name}-out/model.safetensors") == (tmp_path / name / "model.safetensors").read_bytes()
    assert command("verify", f"{url}/version2") == (0, f"{url}/version2/shoal-00000001 is whole\n")
    status, message = command("verify", url, program=shutil.copy(PROGRAMS / "shoal", tmp_path))
    assert status == 1 and "needs Shoal's Python package" in message
    status, message = command("verify", url.replace("//", "/"))
    assert status == 1 and "has lost a slash" in message


def test_published_weights_go_to_a_store_and_come_back(url):
    kind = transformers.MixtralForCausalLM

    def body(rank):
        torch.manual_seed(0)
        saved = kind(tiny_config(kind))
        saved.generation_config.max_new_tokens = 17
        shoal.save(url + "/run", saved)
        if rank == 0:
            shoal.export(url + "/run", url + "/out", max_shard_size=3000)
        dist.barrier()
        with torch.device("meta"):
            model = shoal.fully_shard(kind(tiny_config(kind)))
        assert shoal.load_pretrained(url + "/out", model) == []
        assert_close({name: whole(each) for name, each in model.state_dict().items()}, saved.state_dict())
        assert model.generation_config.max_new_tokens == 17

    run(body, 2)
    assert json.loads(url.read("out/config.json"))["architectures"] == [kind.__name__]


def test_a_folder_of_torch_is_read_from_a_store(url, tmp_path):
    dcp.save({"model": (saved := Net()).state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    for path in tmp_path.iterdir():
        url.write(path.name, path.read_bytes())
    assert torch.equal(alone(lambda: (shoal.load(url, model := Net()), weights(model))[1]), weights(saved))


def test_a_second_job_is_refused_until_the_first_has_ended(url):
    def body(rank):
        if rank == 0:
            dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
            shoal.save(url, Net(), extra={"job": 0})
            url.write("first", b"")
        awaited = "second" if rank == 0 else "first"
        for _ in range(600):
            if awaited in url.objects():
                break
            time.sleep(0.1)
        if rank == 1:
            with pytest.raises(shoal.CheckpointError, match="another job is using"):
                shoal.save(url, Net(), extra={"job": 1})
            assert shoal.load(url, Net()) == {"job": 0}
            url.write("second", b"")

    url.client.close()  # Or the two would share a connection.
    run(body, 2, backend=None)
    alone(lambda: shoal.save(url, Net()))
    assert not [name for name in url.objects() if name.startswith(".")]


@SLOW
def test_the_lock_and_the_leftovers_of_a_lost_host_are_removed(url):
    url.write(".shoal-lock-0123456789abcdef", b"7 another-boot 1 another-host 0\n5\n")
    url.write(".shoal-lock-fedcba9876543210", b"")
    # More than one page of a listing.
    for part in range(1010):
        url.write(f"shoal-00000001-0123456789abcdef/rank-00000.safetensors.{part:05}", b"x")
    alone(lambda: shoal.save(url, Net()))
    assert [name[:14] for name in url.objects()] == ["shoal-00000002"] * 2


def test_the_last_save_is_finished_when_the_program_ends(url):
    program = "import sys, torch, shoal; shoal.async_save(sys.argv[1], torch.nn.Linear(2, 2))"
    subprocess.run([sys.executable, "-c", program, url], check=True, timeout=120)
    assert [name.partition("/")[2] for name in url.objects()] == ["manifest.json", "rank-00000.safetensors.00000"]


def test_kills_and_failed_requests_leave_the_old_checkpoint_or_the_new(url, server, tmp_path, monkeypatch):
    switch, log = tmp_path / "faults", tmp_path / "versions"
    log.write_text("0\n")

    def note(versions):
        """Whole or not at all, since a kill may come at any moment."""
        (tmp_path / "next").write_text(versions)
        (tmp_path / "next").replace(log)

    def save(model, version, in_background):
        """The log has the versions that the store may hold."""
        model.weight.detach().fill_(version)
        if dist.get_rank() == 0:
            note(f"{log.read_text()} {version}")
        if in_background:
            shoal.async_save(url, model, extra={"version": version}).wait()
        else:
            shoal.save(url, model, extra={"version": version})
        if dist.get_rank() == 0:
            note(str(version))

    def check(model):
        version = shoal.load(url, model)["version"]
        assert str(version) in log.read_text().split() and whole(model.weight).eq(version).all()
        dist.barrier()

    def body(rank, number, victim):
        model = shoal.fully_shard(nn.Embedding(600, 512))
        if number:
            check(model)
        started = time.monotonic()
        save(model, 10 * number + 1, number % 4 > 1)
        seconds = time.monotonic() - started
        if rank == 0:
            assert len(stored(url)) == 3
            switch.write_text("0.3\n")
        dist.barrier()
        try:
            save(model, 10 * number + 2, number % 4 > 1)
        except shoal.CheckpointError as error:
            assert "cannot" in str(error) and url in str(error)
        if rank == 0:
            with (tmp_path / "injected").open("a") as file:
                file.writelines(switch.read_text().splitlines(keepends=True)[1:])
            switch.unlink()
        dist.barrier()
        check(model)
        if number < ROUNDS and rank == victim:
            delay = random.Random(number).uniform(0, min(seconds, 0.5))
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        try:
            for version in range(10 * number + 3, 10 * number + 10) if number < ROUNDS else ():
                save(model, version, number % 4 > 1)
            while number < ROUNDS and time.monotonic() < started + 100:
                dist.barrier()
        except dist.DistError:
            return
        assert number == ROUNDS

    url.client.close()
    with faulty_proxy(server[0], switch) as endpoint:
        # With few retries, some faults reach Shoal.
        for number in range(ROUNDS + 1):
            env = {"AWS_ENDPOINT_URL": endpoint, "AWS_MAX_ATTEMPTS": "1"}
            victim = number % 2
            monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1 + number % 3)
            run(lambda rank: body(rank, number, victim), 2, env=env, doomed=[victim] * (number < ROUNDS))
    faults = (tmp_path / "injected").read_text().splitlines()
    print(f"{ROUNDS} kills, and", {fault: faults.count(fault) for fault in set(faults)})
    assert faults


@pytest.mark.parametrize("scheme", ["memory://", "file://", "file://localhost"])
def test_other_schemes(tmp_path, scheme):
    url, saved = f"{scheme}{tmp_path}/run[1]", Net()
    for step in range(2):
        shoal.async_save(url, saved, extra={"step": step}).wait()
    assert shoal.load(url, loaded := Net()) == {"step": 1}
    shoal.export(url, url + "-out")
    shoal.load_pretrained(url + "-out", published := Net())
    assert torch.equal(weights(loaded), weights(saved)) and torch.equal(weights(published), weights(saved))
    client, path = fsspec.url_to_fs(url.replace("localhost/", "/"))
    assert len(client.ls(path)) == 1 and len(client.find(path)) == 2


def test_a_checkpoint_is_never_passed_over_in_silence(tmp_path, capfd):
    url, client = f"memory://{tmp_path}", fsspec.filesystem("memory")
    for step in range(2):
        shoal.save(url, Net(), extra={"step": step}, keep_last=2)
    with pytest.raises(shoal.CheckpointError, match="the whole name of .* is shoal-00000001-"):
        shoal.load(url + "/shoal-00000001", Net())
    assert shoal.load(url, Net()) == {"step": 1} and capfd.readouterr().err == ""
    client.rm(f"{tmp_path}/shoal-00000002*/manifest.json")
    assert shoal.load(url, Net()) == {"step": 0}
    assert f"passing over {url}/shoal-00000002-" in capfd.readouterr().err


def test_a_damaged_checkpoint_does_not_replace_an_export(tmp_path):
    url, client = f"memory://{tmp_path}", fsspec.filesystem("memory")
    shoal.save(tmp_path, nn.Embedding(600, 512))
    shoal.export(tmp_path, url)
    before = client.cat(url + "/*")
    with next(tmp_path.glob("*/rank-*")).open("r+b") as file:
        file.seek(1 << 20)
        file.write(b"damage")
    with pytest.raises(shoal.CheckpointError, match="is damaged"):
        shoal.export(tmp_path, url, overwrite=True)
    assert before and client.cat(url + "/*") == before


@pytest.mark.parametrize(
    ("url", "words"),
    [
        (Path("s3://bucket/run"), "has lost a slash"),
        ("memory://", "names no bucket"),
        ("memory://bucket//run", "has a step that is empty"),
        ("memory://bucket/run/..", "has a step that is empty"),
        ("nonsense://bucket/run", "fsspec cannot open nonsense://"),
        ("simplecache::memory://run", "chain of URLs"),
        ("memory://user:hunter22@127.0.0.1/run", "password or a query"),
        ("memory://run?sig=hunter22", "password or a query"),
    ],
)
def test_a_bad_url_is_never_a_local_folder(tmp_path, monkeypatch, url, words):
    monkeypatch.chdir(tmp_path)
    model = Net()
    shoal.save("run", model)
    calls = [lambda call=call: call(url, model) for call in (shoal.save, shoal.async_save, shoal.load)]
    calls += [
        lambda: shoal.load_pretrained(url, model),
        lambda: shoal.export("run", url),
        lambda: shoal.export(url, "out"),
    ]
    for call in [*calls, lambda: shoal.protect(model, torch.optim.SGD(model.parameters()), folder=url)]:
        with pytest.raises(shoal.CheckpointError, match=words) as raised:
            call()
        assert "hunter22" not in str(raised.value)
    assert os.listdir() == ["run"]
    for name in ("./s3:/run", "12:30/run", "best:1"):
        shoal.save(name, model, extra={"name": name})
        assert shoal.load(name, model) == {"name": name}


def test_a_clients_error_is_reported_without_secrets(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(f"GET /run?sig=hunter22 as Credential=ID/aws4 with {os.environ['AWS_SECRET_ACCESS_KEY']}")

    monkeypatch.setattr(fsspec.get_filesystem_class("memory"), "ls", refuse)
    with pytest.raises(shoal.CheckpointError) as raised:
        shoal.load("memory://run", Net())
    assert str(raised.value) == "cannot list memory://run: PermissionError: GET /run?*** as Credential=*** with ***"
