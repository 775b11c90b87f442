"""Groups among threads and forks, and their beginning and end."""

import gc
import os
import threading
import time
import traceback
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from layouts import on_each_transport

from harness import run, store_path


def resources():
    with open("/proc/self/maps") as maps:
        shared = sum("memfd:" in line for line in maps)
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), shared


def total(value=1.0, group=None):
    tensor = torch.tensor([value])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


@on_each_transport
def test_groups_come_and_go_on_one_store_and_leave_nothing(env):
    def body(rank):
        store = dist.FileStore(store_path())
        before = resources()
        for turn in range(4):
            dist.init_process_group("shoal", store=store, rank=rank, world_size=3)
            world, lazy = dist.group.WORLD, dist.new_group()
            assert total(turn) == total(turn, lazy) == total(turn, dist.new_group()) == 3 * turn
            dist.barrier(async_op=True).get_future().wait()
            time.sleep(0.02 * (rank == turn))
            dist.destroy_process_group()
        deadline = time.monotonic() + 10  # The kernel lists a thread for a moment after it was joined.
        while resources() != before and time.monotonic() < deadline:
            time.sleep(0.01)
        assert resources() == before
        with pytest.raises(dist.DistBackendError, match="destroyed"):
            world.allreduce([torch.ones(1)])

    run(body, 3, env=env, backend=None)


@on_each_transport
def test_a_fast_rank_may_leave_while_a_slow_one_finishes(env):
    def body(rank):
        tensor, message = torch.full((2_000_000,), float(rank)), torch.tensor([rank + 5])
        time.sleep(0.1 * rank)
        dist.broadcast(tensor, 0)
        assert not tensor.any()
        if rank == 0:
            dist.isend(message, 1)
        elif rank == 1:
            time.sleep(0.3)
            dist.recv(message, 0)
            assert message.item() == 5

    run(body, 3, env=env)


@on_each_transport
def test_an_unanswered_receive_does_not_hold_up_the_end(env):
    def body(rank):
        work = dist.irecv(torch.ones(1), 1 - rank)
        dist.barrier()
        dist.destroy_process_group()
        with pytest.raises(dist.DistBackendError):
            work.wait()

    run(body, 2, env=env, timeout=600, deadline=60)


@on_each_transport
def test_threads_share_a_group_and_use_their_own(env):
    def body(rank):
        def work(group):
            return [(total(step, group), total()) for step in range(50)]

        dist.barrier()
        with ThreadPoolExecutor(3) as pool:
            for results in pool.map(work, [dist.new_group() for _ in range(3)]):
                assert results == [(2 * step, 2) for step in range(50)]

    run(body, 2, env=env)


@on_each_transport
def test_forked_data_loaders_do_not_disturb_the_group(env):
    def body(rank):
        dist.barrier(async_op=True).get_future().wait()
        for _ in range(2):
            loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
            assert [total(float(batch)) for batch in loader] == [0, 2, 4, 6]
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(RuntimeError, match="fork"):
                    total()
                dist.destroy_process_group()
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert total() == 2

    run(body, 2, env=env)


def test_a_call_holds_its_tensors_until_it_ends_and_no_longer():
    def body(rank):
        time.sleep(0.1 * rank)
        output, source = torch.empty(2, 100_000), torch.full((100_000,), rank + 1.0)
        watcher = weakref.ref(source)
        work = dist.all_gather(list(output), source, async_op=True)
        del source
        work.wait()
        gc.collect()
        assert watcher() is None
        assert output.mean(1).tolist() == [1, 2]

    run(body, 2)


def watch_for_freeing(tensor):
    """Gives a future of the name of the thread that frees the tensor."""
    freed = Future()
    weakref.finalize(tensor, lambda: freed.set_result(Path("/proc/thread-self/comm").read_text().strip()))
    return freed


@pytest.mark.parametrize("finish", [dist.Work.wait, lambda work: work.get_future().wait()], ids=["wait", "future"])
def test_a_group_does_not_keep_the_result_of_its_latest_call(finish):
    def body(rank):
        tensor = torch.ones(1000)
        freed = watch_for_freeing(tensor)
        finish(dist.all_reduce(tensor, async_op=True))
        del tensor
        assert freed.result(timeout=20)

    run(body, 2)


@on_each_transport
@pytest.mark.parametrize("call", ["all_reduce", "receive"])
def test_the_tensors_of_a_forgotten_call_are_freed_but_not_by_the_progress_thread(env, call):
    def body(rank):
        gate, tensor = dist.new_group(), torch.ones(1000)
        if rank == 1:
            dist.barrier(gate)
            dist.all_reduce(tensor) if call == "all_reduce" else dist.send(tensor, 0)
        else:
            freed = watch_for_freeing(tensor)
            dist.all_reduce(tensor, async_op=True) if call == "all_reduce" else dist.irecv(tensor, 1)
            del tensor
            assert not freed.done()
            dist.barrier(gate)
            assert freed.result(timeout=20) == "shoal-jobs"
        dist.barrier(gate)

    run(body, 2, env=env)


def test_the_completion_hook_sees_every_call():
    def body(rank):
        seen = []
        group = dist.group.WORLD
        group._register_on_completion_hook(
            lambda info: seen.append((info.op_type.name, info.seq, threading.get_ident()))
        )
        total()
        dist.broadcast(torch.ones(1), 0, async_op=True)
        group._wait_for_pending_works()
        assert [entry[:2] for entry in seen] == [("ALLREDUCE", 1), ("BROADCAST", 2)]

    run(body, 2)


def test_calls_appear_in_the_profiler():
    def body(rank):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(3, 2))
            dist.broadcast(torch.ones(4), 0, async_op=True).wait()
        return [(event.name, event.input_shapes) for event in profile.function_events if "shoal" in event.name]

    assert run(body, 2)[0] == [("shoal:all_reduce", [[3, 2]]), ("shoal:broadcast", [[4]])]


def test_bad_arguments_are_refused_and_leave_the_group_usable():
    def body(rank):
        group, freed = dist.group.WORLD, torch.ones(4)
        freed.untyped_storage().resize_(0)
        for words, call in {
            "cannot be reduced": lambda: dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND),
            "share memory": lambda: dist.all_reduce(torch.ones(1).expand(3)),
            "freed": lambda: dist.all_reduce(freed, async_op=True),
            "one tensor": lambda: group.allreduce([torch.ones(1), torch.ones(1)]),
            "ranks 0 to 1": lambda: group.broadcast(torch.ones(1), 2),
            "one of 6": lambda: group._allgather_base(torch.ones(5), torch.ones(3)),
            "one dtype": lambda: group._allgather_base(torch.ones(2), torch.ones(1).double()),
            "each of 2 ranks": lambda: dist.all_gather([torch.ones(1)], torch.ones(1)),
            "evenly": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
            "adding up": lambda: dist.all_to_all_single(torch.ones(2), torch.ones(2), [3, -1], [1, 1]),
            "only by SUM": lambda: dist.all_reduce(torch.ones(2).to_sparse(), dist.ReduceOp.MAX),
            "[Tt]ag": lambda: dist.isend(torch.ones(1), 0, tag=-1),
        }.items():
            with pytest.raises(ValueError, match=words):
                call()
        assert total() == 2

    run(body, 2)
