"""Sharding one model changes nothing for other code in the process."""

import copy
import ctypes
import gc
import mmap
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from twins import Net, Twins, batch, both_residencies, cpu_mesh, local, one_backward, run

import shoal


def test_compiled_autograd_runs_on_another_model():
    def body():
        twins, plain = Twins(Net(depth=1)).train(steps=1), torch.nn.Linear(7, 2)
        expected = torch.autograd.grad(plain(batch(0)).sum(), plain.weight)[0]
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda x: plain(x).sum().backward(), backend="eager")(batch(0))
        twins.check(plain.weight.grad, expected)
        twins.train()

    run(body, size=1)


@both_residencies
def test_two_models_train_on_two_threads(mode):
    def body():
        pairs = [Twins(Net(), mesh=DeviceMesh.from_group(dist.new_group(), "cpu")) for _ in range(2)]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda twins: twins.train(steps=15), pairs))

    run(body, mode, timeout=20)


@both_residencies
def test_an_unrelated_backward_does_not_wait_for_a_sharded_one(mode):
    """The sharded backward holds its model's lock until the other has ended."""

    def body():
        twins, plain = Twins(Net(depth=1)), Net(depth=1)
        other = threading.Thread(target=one_backward, args=(plain, 0, 0))

        def wait_for_other(_):
            other.start()
            other.join(20)
            assert not other.is_alive()

        twins.model.set_all_reduce_hook(wait_for_other)
        twins.train(steps=1)
        assert plain.stem.weight.grad is not None

    run(body, mode)


@both_residencies
def test_a_forked_child_has_its_own_shards(mode):
    def body():
        twins = Twins(Net()).train(steps=1)
        shard = local(twins.model.stem.weight).detach()
        at_fork, (from_parent, to_child) = shard.clone(), os.pipe()
        if not (child := os.fork()):
            os.close(to_child)
            os.read(from_parent, 1)
            unchanged = shard.equal(at_fork)
            os._exit(0 if unchanged and not shard.zero_().any() else 1)
        twins.train(steps=1)
        os.close(to_child)
        assert os.waitpid(child, 0)[1] == 0
        twins.train(steps=1)

    run(body, mode)


def test_a_forked_child_cannot_write_segments_that_lie_in_any_order():
    def body():
        dropped, kept = (shoal.fully_shard(nn.Linear(4, 4), mesh=cpu_mesh()) for _ in range(2))
        del dropped
        gc.collect()
        model = shoal.fully_shard(nn.Sequential(nn.Linear(256, 256), nn.Linear(1, 1).double()), mesh=cpu_mesh())
        shards = [local(parameter).detach() for parameter in (*model.parameters(), *kept.parameters())]
        before = [shard.clone() for shard in shards]
        if not (child := os.fork()):
            for shard in shards:
                shard.zero_()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert all(map(torch.equal, shards, before))

    run(body, "gathered")


def test_other_dtensors_optimizers_and_backwards_are_left_alone():
    def observe():
        tensor = distribute_tensor(torch.ones(4), cpu_mesh(), [Shard(0)])
        tensor.data = tensor.data * 2
        model = copy.deepcopy(plain)
        optimizer = torch.optim.Adam(model.parameters())
        model(batch(0)).sum().backward(inputs=[model.stem.weight])
        optimizer.step()
        with pytest.raises(RuntimeError, match="allow_unused") as unused:
            torch.autograd.grad(model.stem(batch(0)).sum(), model.head.weight)
        return local(tensor).tolist(), sorted(vars(optimizer)), model.stem.weight.tolist(), str(unused.value)

    def body():
        before = observe()
        twins = Twins(Net(depth=1)).train(steps=1)
        assert observe() == before
        twins.train(steps=1)

    plain = Net(depth=1)
    run(body)


def test_an_adam_that_has_changed_steps_dtensors():
    def body():
        original = torch.optim.Adam._init_group
        torch.optim.Adam._init_group = lambda self, group, *lists: original(self, group, *lists)
        twins = Twins(Net(depth=1), optimizer=lambda model: torch.optim.Adam(model.parameters(), foreach=False)).train()
        assert "_init_group" not in vars(twins.optimizers[0])

    run(body)


@pytest.mark.parametrize("in_backward", [False, True])
def test_the_heap_is_trimmed_after_the_first_step_and_never_again(in_backward):
    """In a new interpreter, because where malloc puts a block depends on all that earlier tests have allocated."""
    script = f"import sys; sys.path[:] = {sys.path}; import {__name__} as tests; tests.check_trimming({in_backward})"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=180)


def check_trimming(in_backward):
    libc, size = ctypes.CDLL(None), 24 << 20

    def resident_share(address):
        pages = (ctypes.c_ubyte * (size // mmap.PAGESIZE - 1))()
        start = ctypes.c_void_p(-address % mmap.PAGESIZE + address)
        assert libc.mincore(start, ctypes.c_size_t(len(pages) * mmap.PAGESIZE), pages) == 0
        return sum(page & 1 for page in pages) / len(pages)

    def body():
        model = shoal.fully_shard(nn.Linear(600, 600), mesh=cpu_mesh())
        optimizer = torch.optim.SGD(model.parameters())
        shares = []
        for _ in range(3):
            loss = model(torch.ones(1, 600)).sum()
            if in_backward:
                shoal.backward_and_step(loss, optimizer)
            else:
                loss.backward()
                optimizer.zero_grad()
            # The higher one stays, so that the hole is not at the top of the heap.
            blocks = sorted((torch.ones(size, dtype=torch.uint8) for _ in range(2)), key=torch.Tensor.data_ptr)
            hole = blocks.pop(0).data_ptr()
            model(torch.ones(1, 600))
            shares.append(round(resident_share(hole)))
        assert shares == [0, 1, 1]

    run(body, size=2)
