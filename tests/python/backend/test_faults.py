"""Faults as a user of torch.distributed sees them. Time limits are loose: they tell "at once" from "at the timeout"."""

import os
import re
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from layouts import on_each_transport
from torch._C._distributed_c10d import ErrorType
from torch.distributed.device_mesh import init_device_mesh

import shoal
from harness import run, store_path

pytestmark = on_each_transport
AT_ONCE = 10


def failure(call, *arguments, **keywords):
    began = time.monotonic()
    with pytest.raises(dist.DistBackendError) as caught:
        call(*arguments, **keywords)
    assert time.monotonic() - began < AT_ONCE
    return str(caught.value)


def blamed(message):
    return {int(rank) for rank in re.findall(r"rank (\d+)", message.splitlines()[0])}


def agree(messages, culprits, *words):
    [message] = {message for message in messages if message is not None}
    assert blamed(message) == culprits, message
    for word in words:
        assert word in message, message


def backend_of(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("cpu"))


def count_ranks(group=None):
    tensor = torch.ones(1)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for(*keys):
    """Waits, outside any group, for other ranks to `announce` these keys."""
    deadline = time.monotonic() + 60
    while not all(os.path.exists(store_path() + key) for key in keys):
        assert time.monotonic() < deadline
        time.sleep(0.005)


def announce(key):
    open(store_path() + key, "w").close()


def labelled(text, tensor, group):
    with shoal.label(text):
        dist.all_reduce(tensor, group=group)


MISMATCHES = {
    ("777", "1234"): lambda odd, t, g: dist.all_reduce(t[: 777 if odd else 1234], group=g),
    ("8", "300000"): lambda odd, t, g: dist.all_reduce(t[: 8 if odd else 300_000], group=g),
    ("float16", "bfloat16"): lambda odd, t, g: dist.all_reduce(t.view(torch.half if odd else torch.bfloat16), group=g),
    ("MAX", "SUM"): lambda odd, t, g: dist.all_reduce(t, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM, g),
    ("broadcast", "all_reduce"): lambda odd, t, g: dist.broadcast(t, 0, g) if odd else dist.all_reduce(t, group=g),
    ("root",): lambda odd, t, g: dist.broadcast(t, int(odd), g, async_op=True).get_future().wait(),
    ("loss", "norm"): lambda odd, t, g: labelled("loss" if odd else "norm", t[::2], g),
    ("[5]", "[6]"): lambda odd, t, g: dist.all_reduce(t[: 5 + odd].to_sparse(), group=g),
}


def test_a_mismatch_names_the_minority_and_moves_no_data(env):
    def body(rank):
        dist.barrier()
        messages = []
        for call in MISMATCHES.values():
            group, tensor = dist.new_group(), torch.full((300_000,), rank + 1.0)
            messages.append(failure(call, rank == 3, tensor, group))
            assert (tensor == rank + 1).all()
            assert failure(dist.barrier, group) == messages[-1] == shoal.describe(group)["error"]
            assert backend_of(group).get_error() == ErrorType.COMM_ERROR
        assert backend_of().get_error() == ErrorType.SUCCESS
        assert count_ranks() == 4
        return messages

    for words, messages in zip(MISMATCHES, zip(*run(body, 4, env=env), strict=True), strict=True):
        agree(messages, {3}, *words)


@pytest.mark.parametrize("parent_is_connected", [False, True])
def test_a_tie_names_both_sides_by_their_global_ranks(env, parent_is_connected):
    def body(rank):
        if parent_is_connected:
            dist.barrier()
        group = dist.new_group([1, 2])
        return failure(dist.all_reduce, torch.ones(rank), group=group) if rank else None

    agree(run(body, 3, env=env), {1, 2})


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("connected", [False, True])
def test_a_death_is_named_and_survivors_shrink(env, victim, connected):
    def body(rank):
        if connected:
            dist.barrier()
        announce(f"ready{rank}")
        if rank == victim:
            wait_for(*(f"ready{other}" for other in range(4)))
            die()
        message = failure(count_ranks if rank % 2 else lambda: dist.all_reduce(torch.ones(1), async_op=True).wait())
        assert shoal.describe()["lost"] == [victim]
        time.sleep(0.05 * rank)
        survivors = dist.shrink_group(shoal.describe()["lost"])
        assert count_ranks(survivors) == count_ranks() == count_ranks(dist.new_group()) == 3
        return message

    agree(run(body, 4, env=env, doomed=[victim]), {victim})


def test_survivors_carry_on_when_the_store_has_died_with_rank_0(env):
    def body(rank):
        if rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            dist.FileStore(store_path()).set("port", str(store.port))
        else:
            store = dist.TCPStore("127.0.0.1", int(dist.FileStore(store_path()).get("port")))
        dist.init_process_group("shoal", store=store, rank=rank, world_size=3)
        announce(f"ready{rank}")
        if rank == 0:
            wait_for("ready1", "ready2")
            die()
        assert blamed(failure(count_ranks)) == {0}
        assert count_ranks(shoal.split_group(None, [[1, 2]])) == 2

    run(body, 3, env=env, doomed=[0], backend=None)


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize("wait", ["blocking", "work", "future"])
def test_a_death_is_named_across_a_mesh_whose_survivors_stay_alive(env, connected, wait):
    def step(mesh):
        for group in mesh.get_all_groups():
            work = dist.all_reduce(torch.ones(1), group=group, async_op=wait != "blocking")
            if work:
                (work if wait == "work" else work.get_future()).wait()

    def body(rank):
        if connected:
            dist.barrier()
        mesh = init_device_mesh("cpu", (2, 2))
        step(mesh)
        announce(f"ready{rank}")
        if rank == 3:
            wait_for("ready0", "ready1", "ready2")
            die()
        message = failure(lambda: [step(mesh) for _ in range(2)])
        announce(f"done{rank}")
        wait_for("done0", "done1", "done2")
        return blamed(message)

    assert run(body, 4, env=env, doomed=[3], deadline=30) == [{3}, {3}, {3}, None]


def test_a_death_ends_a_receive(env):
    def body(rank):
        dist.barrier()
        announce(f"ready{rank}")
        if rank == 1:
            wait_for("ready0", "ready2")
            die()
        return failure(dist.recv, torch.ones(1), 1 if rank == 0 else None)

    agree(run(body, 3, env=env, doomed=[1]), {1})


def test_a_frozen_rank_is_named_at_the_timeout_after_one_warning(env, capfd):
    def body(rank):
        with shoal.label("warm-up"):
            dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        backend_of()._set_default_timeout(timedelta(seconds=1.5))
        message = failure(count_ranks)
        assert backend_of().get_error() == ErrorType.TIMEOUT
        return message

    agree(run(body, 3, env=env, doomed=[1]), {1}, "never entered")
    assert 1 <= sum("rank 1" in line for line in capfd.readouterr().err.splitlines()) <= 2


def test_a_monitored_barrier_names_all_who_are_missing(env):
    def body(rank):
        dist.barrier()
        if rank in (1, 3):
            return wait_for("done0", "done2")
        message = failure(dist.group.WORLD.monitored_barrier, timedelta(seconds=1))
        announce(f"done{rank}")
        report, _, summary = message.rpartition("\n")
        assert summary.startswith("Ranks 1, 3 failed to pass monitoredBarrier")
        return report

    agree(run(body, 4, env=env), {1, 3}, "never entered")


def test_impatient_wait_leaves_the_call_running(env):
    def body(rank):
        tensor = torch.ones(1)
        if rank == 1:
            wait_for("gave up")
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            assert "still running" in failure(work.wait, timedelta(milliseconds=20))
            announce("gave up")
        work.wait()
        assert tensor.item() == 2

    run(body, 2, env=env)


BLOCKED_CALLS = {
    "blocking": count_ranks,
    "wait": lambda: dist.barrier(async_op=True).wait(),
    "receive": lambda: dist.recv(torch.ones(1), 1),
    "subgroup": lambda: dist.new_group(pg_options=shoal.Options(eager=True)),
}


@pytest.mark.parametrize("call", BLOCKED_CALLS)
def test_ctrl_c_raises_keyboard_interrupt(env, call):
    def body(rank):
        if rank == 1:
            return wait_for("done")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        began = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            BLOCKED_CALLS[call]()
        assert time.monotonic() - began < AT_ONCE
        announce("done")

    run(body, 2, env=env)


@pytest.mark.parametrize("action", ["wait", "reduce", "destroy"])
def test_a_signal_handler_may_use_the_group_during_a_wait_for_a_late_rank(env, action):
    def body(rank):
        for _ in range(50):
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        tensor, seen = torch.ones(1), []

        def handler(*_):
            announce("handling")
            seen.append(
                {"wait": lambda: work.wait(), "reduce": count_ranks, "destroy": dist.destroy_process_group}[action]()
            )

        if rank == 1:
            wait_for("handling")
        else:
            signal.signal(signal.SIGUSR1, handler)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        work = dist.all_reduce(tensor, async_op=True)
        work.wait()
        if rank == 1:
            handler()
        return tensor.item(), seen

    assert run(body, 2, env=env) == [(2, [{"wait": True, "reduce": 2, "destroy": None}[action]])] * 2


def test_a_rank_that_only_sends_learns_of_its_receivers_death(env):
    def keep_sending():
        for _ in range(500):
            time.sleep(0.01)
            dist.send(torch.ones(1), 1)

    def body(rank):
        if rank == 1:
            dist.recv(torch.ones(1), 0)
            die()
        return failure(keep_sending)

    agree(run(body, 2, env=env, doomed=[1]), {1}, "died")


def test_abort_ends_blocked_calls_everywhere_and_runs_hooks_once(env):
    def body(rank):
        dist.barrier()
        group, hooks = dist.group.WORLD, []
        if has_hooks := hasattr(group, "register_abort_hook"):
            group.register_abort_hook(1001, lambda: hooks.append("kept"))
            group.register_abort_hook(1002, lambda: hooks.append("removed"))
            group.unregister_abort_hook(1002)
        if rank == 2:
            wait_for("done0", "done1")
        if rank == 1:
            threading.Timer(0.2, group.abort).start()
        message = failure(count_ranks)
        announce(f"done{rank}")
        assert failure(dist.barrier(async_op=True).wait) == message
        assert backend_of().get_error() == ErrorType.COMM_ERROR
        assert hooks == ["kept"] * has_hooks
        return message

    agree(run(body, 3, env=env), {1})


@pytest.mark.skipif(not hasattr(dist.distributed_c10d, "_reconfigure"), reason="this torch cannot reconfigure")
def test_reconfigure_forms_a_group_and_forms_it_again_after_a_death(env):
    c10d = dist.distributed_c10d

    def body(rank):
        assert "reconfigured" in failure(count_ranks)
        store = c10d._get_default_store()
        store.set(f"handle{rank}", c10d._get_reconfigure_handle())
        handles = [store.get(f"handle{other}").decode() for other in range(3)]
        c10d._reconfigure(1, set(handles)).wait()
        assert (dist.get_rank(), count_ranks()) == (rank, 3)
        announce(f"ready{rank}")
        if rank == 0:
            wait_for("ready1", "ready2")
            die()
        assert blamed(failure(count_ranks)) == {0}
        c10d._reconfigure(2, [handles[2], handles[1]]).wait()
        assert (dist.get_rank(), dist.get_world_size(), count_ranks()) == (2 - rank, 2, 2)
        assert backend_of().get_error() == ErrorType.SUCCESS

    run(body, 3, env=env, doomed=[0], enable_reconfigure=True)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older versions merge once for each device type")
def test_two_worlds_merge(env):
    def body(rank):
        dist.init_process_group(
            "shoal", store=dist.FileStore(f"{store_path()}{rank // 2}"), rank=rank % 2, world_size=2
        )
        merged = dist.group.WORLD.merge_remote_group(dist.FileStore(store_path()), 4, timedelta(seconds=60), "all")
        assert (count_ranks(), count_ranks(merged)) == (2, 4)
        return merged.rank()

    assert sorted(run(body, 4, env=env, backend=None)) == [0, 1, 2, 3]
