"""Every wait of a job that survives ends, or names whom it is for."""

import contextlib
import os
import signal
import time

import lessons
import psutil
import pytest
import torch.distributed as dist
from trainings import STEPS, Training, check, run

import shoal


def own_keeper():
    """It has the environment of the rank that started it."""
    for process in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.Error):
            is_keeper = process.info["name"] == "shoal-keeper"
            if is_keeper and process.environ().get("TEST_RUN_DIRECTORY") == os.environ["TEST_RUN_DIRECTORY"]:
                return process
    return None


def at_the_end(action, timeout):
    def body(seat):
        training = Training({}, timeout=timeout)

        def function():
            result = training(seat)
            if seat == 1:
                action()
            return result

        return shoal.survive(function)()

    return body


def test_a_rank_that_freezes_after_its_last_collective_is_killed(capfd):
    body = at_the_end(lambda: os.kill(os.getpid(), signal.SIGSTOP), timeout=3)
    check(run(body, 3, doomed=[1]), [(0, 3), (STEPS, 2)])
    assert "rank 1 did not answer, and was killed" in capfd.readouterr().err


@pytest.mark.parametrize("hosts", [None, [0, 1]])
def test_a_rank_that_is_busy_at_the_end_is_named_and_waited_for(hosts, capfd):
    check(run(at_the_end(lambda: time.sleep(6), timeout=3), 2, hosts), [(0, 2)])
    assert "that have finished the function are waiting for rank 1" in capfd.readouterr().err


def test_a_dead_keeper_is_replaced_and_has_the_state(capfd):
    def replace_keeper():
        (old := own_keeper()).kill()
        for _ in range(1000):
            if own_keeper() not in (None, old):
                break
            time.sleep(0.01)

    training = Training({(0, 2): replace_keeper, (1, 5): lessons.die})
    check(run(shoal.survive(training), 3, doomed=[1]), [(0, 3), (5, 2)])
    assert "keeper has ended, and rank" in capfd.readouterr().err


def test_a_frozen_keeper_is_named():
    def body(seat):
        training = Training({(0, 2): lambda: own_keeper().suspend(), (1, 4): lessons.die}, timeout=3)
        try:
            with pytest.raises(
                dist.DistBackendError, match=r"keeper of the host of rank 0, process \d+, has not answered"
            ):
                shoal.survive(training)(seat)
        finally:
            if keeper := own_keeper():
                keeper.kill()

    run(body, 2, doomed=[1])
