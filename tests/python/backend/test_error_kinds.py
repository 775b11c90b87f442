"""A group's error has the class of its kind, by whichever route it reaches Python."""

import os
import pickle
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional

import shoal
from harness import run
from shoal._C import ErrorKind
from shoal.survival._job import _classify


def backward_of(model):
    loss = model(torch.ones(2)).sum()
    return lambda _kept=model: loss.backward()


ROUTES = {
    "blocking": lambda: lambda: dist.all_reduce(torch.ones(1)),
    "wait": lambda: lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "future": lambda: lambda: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait(),
    "operator": lambda: lambda: functional.wait_tensor(functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD)),
    "monitored barrier": lambda: dist.monitored_barrier,
    "backward": lambda: backward_of(shoal.fully_shard(nn.Linear(2, 2))),
    "DDP": lambda: backward_of(nn.parallel.DistributedDataParallel(nn.Linear(2, 2))),
    "save": lambda: lambda: shoal.save(os.environ["TEST_RUN_DIRECTORY"], nn.Linear(2, 2)),
}


def caught_from(call):
    with pytest.raises(dist.DistBackendError) as caught:
        call()
    assert isinstance(caught.value, RuntimeError)
    return caught.value


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_keeps_the_kind(route):
    def body(rank):
        call = ROUTES[route]()
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return caught_from(call)

    error = run(body, 2, doomed=[1])[0]
    assert type(error) is shoal.PeerLostError
    assert "rank 1" in str(error)


def test_each_kind_has_its_class():
    def body(rank):
        groups = dist.new_group(), dist.new_group(), dist.new_group()
        for group in groups:
            dist.barrier(group)
        errors = [caught_from(lambda: dist.all_reduce(torch.ones(rank + 1), group=groups[0]))]
        if rank == 0:
            work = dist.barrier(groups[1], async_op=True)
            errors.append(caught_from(lambda: work.wait(timedelta(milliseconds=10))))
            groups[1]._get_backend(torch.device("cpu")).abort()
            errors.append(caught_from(work.wait))
            errors.append(caught_from(lambda: dist.monitored_barrier(groups[2], timedelta(milliseconds=100))))
        dist.barrier()
        return [type(pickle.loads(pickle.dumps(each))) for each in errors]

    first, second = run(body, 2)
    assert first == [shoal.MismatchError, shoal.TimedOutError, shoal.AbortedError, shoal.TimedOutError]
    assert second == [shoal.MismatchError]


@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_ranks_that_run_different_units_are_a_mismatch(backend):
    class Either(nn.ModuleList):
        def forward(self, x):
            return self[dist.get_rank()](x)

    def body(_):
        model = Either(shoal.fully_shard(nn.Linear(2, 2)) for _ in range(2))
        shoal.fully_shard(model)
        return type(caught_from(lambda: backward_of(model)()))

    assert run(body, 2, backend=backend, env={"SHOAL_SHARED_WEIGHTS": "0"}, timeout=20) == [shoal.MismatchError] * 2


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        (shoal.PeerLostError("mismatch in a call that timed out"), ErrorKind.PEER_LOST),
        (shoal.TimedOutError("late"), ErrorKind.TIMEOUT),
        (shoal.MismatchError("other"), ErrorKind.MISMATCH),
        (dist.DistStoreError("late"), ErrorKind.TIMEOUT),
        (dist.DistNetworkError("closed"), ErrorKind.SYSTEM),
        (RuntimeError("rank 1 timed out"), None),
    ],
)
def test_recovery_goes_by_the_class_of_a_cause_and_not_by_its_text(cause, kind):
    error = ValueError("in a framework's words")
    error.__cause__ = cause
    assert _classify(error) == (kind, (repr(error) if kind is None else str(cause)).encode())
