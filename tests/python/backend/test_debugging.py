"""torch's tools for a job that is stuck: the flight recorder, its pages, and TORCH_DISTRIBUTED_DEBUG=DETAIL."""

import ctypes
import json
import os
import pickle
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # Once, and not in every rank.
import torch.distributed as dist
from torch import nn
from torch._C import _distributed_c10d as native

import harness
import shoal
import shoal.fsdp
import switch

needs_recorder = pytest.mark.skipif(torch.__version__ < "2.15", reason="older recorders are closed to other libraries")


def dump(backend="gloo"):
    return {"entries": [], **json.loads(native._dump_fr_trace_json(backend=backend))}


def analyse(dumps):
    """The tables of torch's debug page."""
    from torch.distributed.flight_recorder.components.builder import build_db
    from torch.distributed.flight_recorder.components.config_manager import JobConfig

    details = {str(rank): {"rank": rank, "host_name": "host", **each} for rank, each in enumerate(dumps)}
    return build_db(details, JobConfig().parse_args(args=["--allow-incomplete-ranks"]), dumps[0]["version"])


def seen_while_stuck(rank, call, backend="gloo"):
    """Rank 1 makes `call` only once rank 0 has found its own in the recorder, with its stack. Returns that entry."""
    store, found = dist.FileStore(harness.store_path(), -1), []

    def watch():
        for _ in range(3000):
            entries = pickle.loads(native._dump_fr_trace(backend=backend))["entries"]
            found.extend(entry for entry in entries if not entry["retired"] and entry["frames"])
            if found:
                break
            time.sleep(0.01)
        store.set("seen", "")

    watcher = threading.Thread(target=watch if rank == 0 else lambda: store.wait(["seen"]))
    watcher.start()
    if rank == 1:
        watcher.join()
    call()
    watcher.join()
    return found[0] if rank == 0 else None


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older versions give Gloo's calls other names")
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_recorder_holds_what_it_does_on_gloo():
    def body(rank):
        def pair():
            return [torch.ones(2), torch.ones(2)]

        one = torch.ones(2)
        dist.all_reduce(one)
        dist.broadcast(one, 0, async_op=True).wait()
        dist.reduce(one, 0)
        dist.all_gather(pair(), one)
        dist.all_gather_into_tensor(torch.ones(4), one)
        dist.reduce_scatter(one, pair())
        dist.reduce_scatter_tensor(one, torch.ones(4))
        dist.gather(one, pair() if rank == 0 else None)
        dist.scatter(one, pair() if rank == 0 else None)
        dist.all_to_all(pair(), pair())
        dist.all_to_all_single(one, torch.ones(2))
        dist.all_reduce_coalesced(pair())
        dist.all_gather_coalesced([pair(), pair()], pair())
        for source in (0, None):
            dist.send(one, 1) if rank == 0 else dist.recv(one, source)
        dist.barrier(dist.new_group(group_desc="second"))
        dist.barrier()
        fields = ["profiling_name", "process_group", "collective_seq_id", "p2p_seq_id", "op_id", "record_id", "is_p2p"]
        fields += ["input_sizes", "output_sizes", "input_dtypes", "output_dtypes", "timeout_ms"]
        return dump()["pg_config"], [[entry[field] for field in fields] for entry in dump()["entries"]]

    assert len(switch.run_on_both(body)[0][1]) == 17


@needs_recorder
@pytest.mark.parametrize("backend", ["gloo", "shoal"])
@pytest.mark.parametrize("name", ["all_reduce", "broadcast", "recv 0<-1"])
def test_a_stuck_call_shows_under_the_programs_name_with_its_stack(backend, name):
    def body(rank):
        def stuck_here():
            if name == "all_reduce":
                dist.all_reduce(torch.ones(3))
            elif name == "broadcast":
                dist.broadcast(torch.ones(3), 1, async_op=True).wait()
            else:
                dist.send(torch.ones(3), 0) if rank else dist.recv(torch.ones(3), 1)

        return seen_while_stuck(rank, stuck_here, backend), dump(backend)["entries"]

    stuck, (ended,) = switch.run(body, backend=backend)[0]
    assert (stuck["profiling_name"], stuck["state"]) == (f"{backend}:{name}", "scheduled")
    assert "stuck_here" in [frame["name"] for frame in stuck["frames"]]
    assert (ended["state"], ended["retired"], ended["output_sizes"]) == ("completed", True, [[3]])


@needs_recorder
@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.parametrize(
    ("replace", "hosts"), [(("gloo", "fsdp"), None), (("gloo", "fsdp"), [0, 1]), (("fsdp",), None)], ids=str
)
def test_the_engines_calls_show_and_pair_up(replace, hosts, stage):
    def body(rank):
        from torch.distributed.fsdp import fully_shard

        model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3))
        for module in (model[0], model):
            fully_shard(module)
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(64, 5)).sum().backward()
        optimizer.step()
        if stage == "forward":
            return seen_while_stuck(rank, lambda: model(torch.ones(64, 5))), dump()
        return seen_while_stuck(rank, model(torch.ones(64, 5)).sum().backward), dump()

    (stuck, first), (_, second) = switch.run(body, replace=replace, hosts=hosts)
    assert stuck["profiling_name"].startswith("gloo:")
    assert any(entry["profiling_name"].startswith(("gloo:reduce_s", "gloo:_reduce_s")) for entry in first["entries"])
    if "gloo" in replace:
        assert [call.pass_check for call in analyse([first, second]).collectives] == [True] * len(first["entries"])


@needs_recorder
def test_the_debug_page_finds_the_missing_rank_after_the_ring_has_wrapped():
    def body(rank):
        for size in range(30):
            with shoal.label(f"step: {size}"):
                dist.all_reduce(torch.ones(size))
        if rank != 1:
            dist.all_reduce(torch.ones(3), async_op=True)
        return dump()

    dumps = switch.run(body, 3, env={"TORCH_FR_BUFFER_SIZE": "8", "TORCH_FR_DUMP_ON_TIMEOUT": "0"})
    assert [entry["input_sizes"] for entry in dumps[1]["entries"]] == [[[size]] for size in range(22, 30)]
    *good, stuck = analyse(dumps).collectives
    assert [call.pass_check for call in good] == [True] * 7
    assert (stuck.collective_name, stuck.missing_ranks) == ("gloo:all_reduce", {1})


@needs_recorder
@pytest.mark.parametrize("size", ["", "0", "10"])
def test_a_sized_recorder_takes_every_stack_and_dumps_on_failure(size, tmp_path):
    def body(rank):
        group = dist.new_group(timeout=timedelta(seconds=0.5))
        dist.barrier()
        if rank == 0:
            with pytest.raises(dist.DistBackendError):
                dist.barrier(group)
        return len(dump()["entries"])

    env = {"TORCH_FR_DUMP_TEMP_FILE": str(tmp_path / "trace")} | ({"TORCH_FR_BUFFER_SIZE": size} if size else {})
    assert switch.run(body, env=env) == ([0, 0] if size == "0" else [2, 1])
    assert os.listdir(tmp_path) == (["trace0"] if size == "10" else [])
    if size == "10":
        entries = pickle.loads((tmp_path / "trace0").read_bytes())["entries"]
        assert [entry["state"] for entry in entries] == ["completed", "scheduled"]
        assert all("body" in [frame["name"] for frame in entry["frames"]] for entry in entries)


@needs_recorder
@pytest.mark.parametrize("name", ["gloo", "shoal"])
def test_a_call_shows_once_beside_a_backend_that_torch_records(name):
    def body(rank):
        from torch.testing._internal.distributed import fake_pg  # noqa: F401

        dist.distributed_c10d._FR_SELF_RECORDING_BACKENDS.discard("fake")  # It has NCCL's place.
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend=f"cpu:{name},cuda:fake"))
        return [entry["profiling_name"] for entry in dump(name)["entries"]]

    assert switch.run(body) == [[f"{name}:all_reduce"]] * 2


@needs_recorder
def test_filling_the_recorder_leaves_no_blocks_to_fragment_the_heap():
    class HeapCounts(ctypes.Structure):
        _fields_ = [("before", ctypes.c_size_t * 7), ("bytes_in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]

    def body(_):
        counts, tensor, used = ctypes.CDLL(None).mallinfo2, torch.zeros(1), []
        counts.restype = HeapCounts
        for calls in (100, 1500):
            for _ in range(calls):
                dist.all_reduce(tensor)
            used.append(counts().bytes_in_use)
        return used[1] - used[0], len(dump("shoal")["entries"])

    for growth, entries in harness.run(body, 2):
        assert entries >= 1600
        assert growth < 16 * 1500  # Half of malloc's least block for each call.


@pytest.mark.parametrize("backend", ["gloo", "shoal"])
def test_the_detailed_debug_level_changes_neither_the_engine_nor_the_reports(backend):
    def run(level):
        def body(rank):
            dist.set_debug_level(level)
            group = dist.new_group()
            mesh = dist.DeviceMesh.from_group(group, "cpu")
            model = shoal.fully_shard(nn.Linear(8, 8), mesh=mesh)
            model(torch.ones(8)).sum().backward()
            with pytest.raises(dist.DistBackendError) as caught:
                dist.all_reduce(torch.ones(2 if rank == 1 else 1), group=group)
            return shoal.statistics(model).shared_units, str(caught.value)

        return switch.run(body, 3, backend=backend)

    plain = run(dist.DebugLevel.OFF)
    assert plain[0][0] == 1
    assert "rank 1" in plain[0][1].splitlines()[0]
    assert run(dist.DebugLevel.DETAIL) == plain
