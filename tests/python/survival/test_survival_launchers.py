"""Deaths under `shoal run` and torchrun. SURVIVAL_TEST_KILLS=N makes N in all; `make test-kills` makes 1,000."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import killed_job
import pytest

import harness

KILLS = int(os.environ.get("SURVIVAL_TEST_KILLS", "20"))
JOB = [sys.executable, killed_job.__file__]


def expected_bits(kind, steps, ranks):
    return harness.run(lambda _: killed_job.undisturbed(kind, steps), ranks, deadline=120 + steps)


def launch(command, seconds=300):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=seconds, check=False)


def keepers():
    return {line.split()[-1] for line in Path("/proc/net/unix").read_text().splitlines() if "@shoal-keeper" in line}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("kind", "turns", "ranks", "immortal", "share"),
    [("shoal", "1", 2, -1, 0.3), ("shoal", "", 2, -1, 0.3), ("sgd", "1", 2, 1, 0.2), ("shoal", "", 3, 1, 0.2)],
)
def test_kills_at_any_moment_change_no_bit(kind, turns, ranks, immortal, share, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_TURNS", turns)
    kills = round(KILLS * share)
    if kills < 10 and ranks > 2:
        pytest.skip("only in the long form")
    steps = 3 * kills + 10
    done = launch(
        ["shoal", "run", "-n", ranks, "--spares", 1, *JOB, tmp_path, steps, kills, kind, immortal], 300 + 5 * kills
    )
    assert done.returncode == 0, done.stderr
    assert [(tmp_path / f"bits-{rank}").read_text() for rank in range(ranks)] == expected_bits(kind, steps, ranks)
    assert len(list(tmp_path.glob("kill-*"))) == kills
    lines = done.stderr.splitlines()
    assert all(
        re.fullmatch(rf"\[rank 0\] shoal: rank \d died.*; going on from .* on {ranks} ranks, after .* s", line)
        for line in lines
    ), lines
    assert len(lines) >= kills / 2

    log = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    own = [entry["step"] for entry in log if entry["rank"] == 0]
    assert own == sorted(own)  # No step but the last was run again.
    assert len(own) <= steps + kills
    for process, key in [
        ("own", "files"),
        ("own", "threads"),
        ("own", "MiB"),
        ("launcher", "files"),
        ("launcher", "MiB"),
    ]:
        seen = [entry[process][key] for entry in log if process in entry]
        if len(seen) > 40:
            assert statistics.median(seen[-10:]) <= 1.1 * statistics.median(seen[10:20]) + 2, (process, key, seen)


def test_torchrun_restarts_its_workers_from_memory(tmp_path):
    before = keepers()
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=3"]
    program = [killed_job.__file__, tmp_path, 12, 2, "shoal", -1]
    (tmp_path / "kill-0").touch()
    done = launch([*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", *program])
    assert done.returncode == 0, done.stderr
    assert [(tmp_path / f"bits-{rank}").read_text() for rank in range(2)] == expected_bits("shoal", 12, 2)
    assert re.search(r"shoal: rank \d died; going on from step [1-9] on 2 ranks", done.stderr)
    wait_until(lambda: keepers() <= before)


def test_nothing_outlives_a_launcher_that_is_killed(tmp_path):
    command = ["shoal", "run", "-n", 2, "--spares", 1, *JOB, tmp_path, 10**6, 1, "shoal", -1]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as launcher:
        try:
            assert "going on from" in launcher.stderr.readline()
        finally:
            launcher.send_signal(signal.SIGKILL)

    def mentions_the_job(process):
        try:
            return str(tmp_path) in (process / "cmdline").read_text()
        except OSError:
            return False

    wait_until(lambda: not any(map(mentions_the_job, Path("/proc").glob("[0-9]*"))))


def test_a_spare_for_a_program_that_does_not_survive_is_an_error():
    done = launch(["shoal", "run", "-n", 1, "--spares", 1, "sh", "-c", 'test -n "$RANK" && sleep 60'])
    assert done.returncode == 1
    assert "a spare, which has no RANK and must wait in shoal.survive, failed first" in done.stderr


def test_two_programs_in_a_row_have_the_whole_world():
    program = f"{Path(shutil.which('shoal')).with_name('gpt')} --steps 1 --width 32 --layers 1"
    done = subprocess.run(
        ["shoal", "run", "-n", "2", "sh", "-c", f"{program} && {program}"], capture_output=True, timeout=120, check=True
    )
    assert done.stdout.count(b"2 rank(s)") == 2


def test_the_next_job_of_a_sweep_under_torchrun_starts_afresh(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    sweep = f'for job in 0 1; do {shlex.join(JOB)} "$0/$job" $((6 - 3 * job)) 0 shoal -1 || exit; done'
    for job in "01":
        (tmp_path / job).mkdir()
    done = launch([*torchrun, f"--master-port={port}", "--no-python", "sh", "-c", sweep, tmp_path])
    assert done.returncode == 0, done.stderr
    assert [(tmp_path / f"1/bits-{rank}").read_text() for rank in range(2)] == expected_bits("shoal", 3, 2)
    assert "going on from" not in done.stderr
