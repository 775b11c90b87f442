"""Hosts leave on notice and join, and with microbatches the job ends on one hash."""

import os
import signal
import time

import agent
import pytest
import torch
import torch.distributed as dist
from test_fsdp_microbatches import hash_of
from torch import nn
from trainings import run

import harness
import shoal

STEPS = 6


def train(before_step=lambda step: None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 11), nn.Dropout(), nn.Tanh(), nn.Linear(11, 3))
    if dist.is_initialized():
        shoal.fully_shard(model[0])
        shoal.fully_shard(model)
    optimizer = shoal.AdamW(model.parameters(), 0.05)
    protected = shoal.protect(model, optimizer)
    for step in protected.steps(STEPS):
        before_step(step)
        for _ in shoal.microbatches(model, 5, seed=step):
            model(torch.randn(4, 9)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        protected.step()
    return hash_of(model, [])


def alone():
    return harness.run(lambda _: train(), 1, backend=None)[0]


def test_a_job_that_shrinks_and_grows_ends_on_one_hash():
    def body(rank):
        agent.init()
        return train(lambda step: rank == 1 and step in (2, 4) and agent.die_once(step))

    assert agent.run(body, [4, 2, 6]) == [alone()] * 6


@pytest.mark.parametrize(
    ("hosts", "noticed", "leaving"), [([0, 0, 1], {2: 1}, [0, 1]), ([0, 1, 2], {1: 0, 3: 1}, [0, 1])]
)
def test_a_host_that_gets_notice_loses_no_step(hosts, noticed, leaving, capfd):
    """The last host goes on alone, although it is no majority of those that began."""

    def body(seat):
        made = []

        def before_step(step):
            made.append(step)
            if noticed.get(step) == seat:
                os.kill(os.getpid(), signal.SIGTERM)

        @shoal.survive
        def function():
            dist.init_process_group("shoal")
            return train(before_step)

        return function(), made

    assert run(body, 3, hosts, doomed=leaving)[2] == (alone(), list(range(STEPS)))
    assert "left on notice; going on from step" in capfd.readouterr().err


def test_sigterm_still_ends_a_job_on_one_host_and_one_with_a_handler_is_left_to_it():
    def body(seat, has_handler):
        dist.init_process_group("shoal")
        heard = []
        if has_handler:
            signal.signal(signal.SIGTERM, lambda *_: heard.append(seat))

        def before_step(step):
            if (seat, step) == (1, 2) and not heard:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0 if has_handler else 100)

        return train(before_step), heard

    expected = alone()
    assert run(lambda seat: shoal.survive(body)(seat, False), 2, doomed=[1], deadline=50)[0] == (expected, [])
    assert run(lambda seat: shoal.survive(body)(seat, True), 2, [0, 1]) == [(expected, []), (expected, [1])]
