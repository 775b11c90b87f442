import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest


def launch(*arguments, **options):
    return subprocess.run(["shoal", "run", *map(str, arguments)], capture_output=True, text=True, timeout=60, **options)


def script(ranks, text, *flags, **options):
    return launch("-n", ranks, *flags, "sh", "-c", text, **options)


def state_of(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def start():
    """Starts two ranks of a script that prints one line of process ids when it is ready."""
    jobs = []

    def start(text, *flags):
        command = ["shoal", "run", "-n", "2", *flags, "sh", "-c", text]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A shell starts background jobs with SIGINT ignored, as nohup does SIGHUP, and the launcher would honour that.
        restore = lambda: [signal.signal(each, signal.SIG_DFL) for each in (signal.SIGINT, signal.SIGHUP)]
        jobs.append(subprocess.Popen(command, start_new_session=True, preexec_fn=restore, **pipes))
        lines = [jobs[-1].stdout.readline().removeprefix("[rank 1]") for _ in range(2)]
        return jobs[-1], [[int(word) for word in line.split()] for line in lines]

    yield start
    for job in jobs:
        job.kill()
        job.communicate(timeout=30)


def test_ranks_get_torchruns_environment_and_labels():
    result = script(3, 'echo "$RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR"; printf "port $MASTER_PORT" >&2')
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == [
        "0 0 3 127.0.0.1",
        "[rank 1] 1 1 3 127.0.0.1",
        "[rank 2] 2 2 3 127.0.0.1",
    ]
    port = int(result.stderr.split()[-1])
    assert sorted(result.stderr.splitlines()) == [f"[rank {rank}] port {port}" for rank in range(3)]


def test_heavy_output_arrives_whole_and_in_order():
    lines = script(2, "seq 50000").stdout.splitlines()
    want = [str(number) for number in range(1, 50001)]
    assert [line for line in lines if line[0] != "["] == want
    assert [line.removeprefix("[rank 1] ") for line in lines if line[0] == "["] == want


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_the_programs_arguments_are_untouched(separator):
    arguments = ["-n", "5", "--help", "--", "", "[a,b]", "bench", "two words"]
    result = launch("-n", 1, *separator, "printf", "<%s>", *arguments)
    assert result.stdout == "".join(f"<{argument}>" for argument in arguments)


def test_only_rank_0_reads_the_input():
    assert script(2, "cat", input="hello\n").stdout == "hello\n"


def test_cores_are_divided(monkeypatch):
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        pytest.skip("needs two cores")

    def shares(ranks, *flags):
        report = "echo $OMP_NUM_THREADS $(grep Cpus_allowed_list /proc/self/status | cut -f2) >&2"
        result = script(ranks, report, *flags, preexec_fn=lambda: os.sched_setaffinity(0, cores))
        return sorted(tuple(line.split()[2:]) for line in result.stderr.splitlines())

    monkeypatch.delenv("OMP_NUM_THREADS")
    ((_, both),) = shares(1)
    assert shares(2) == sorted(("1", str(core)) for core in cores)
    assert shares(3) == [("1", both)] * 3
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert shares(2, "--no-bind") == [("7", both)] * 2


@pytest.mark.parametrize(
    ("failure", "code", "words"), [("exit 3", 3, "exited with code 3"), ("kill -9 $$", 137, "was killed by signal 9")]
)
def test_the_first_failure_is_named_and_ends_the_job(failure, code, words, tmp_path):
    text = f"""case $RANK in
        2) echo $$ > pid; {failure};;
        1) until [ -s pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.02; done; exit 9;;
        0) sleep 100;;
    esac"""
    result = script(3, text, cwd=tmp_path)
    assert result.returncode == code
    assert result.stderr.startswith(f"shoal run: rank 2 failed first: it {words}")
    assert "then rank 1 exited with code 9" in result.stderr
    assert "stopped the other ranks" in result.stderr


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "USR1"])
def test_signals_are_passed_on(name, start):
    job, _ = start(f"trap 'echo caught; exit 0' {name}; echo $$; while :; do sleep 0.05; done")
    job.send_signal(getattr(signal, f"SIG{name}"))
    assert job.wait(30) == 0
    assert sorted(job.stdout.read().splitlines()) == ["[rank 1] caught", "caught"]


def test_ranks_that_ignore_a_signal_are_killed_after_the_grace(start):
    job, _ = start("trap '' TERM; echo $$; sleep 100", "--grace", "0.1")
    job.terminate()
    assert job.wait(30) == 137
    assert "killed rank 1, which did not end" in job.stderr.read()


def test_the_job_can_be_suspended(start):
    job, ranks = start("echo $$; exec sleep 100")
    processes = [job.pid, *(rank for (rank,) in ranks)]
    job.send_signal(signal.SIGTSTP)
    eventually(lambda: all(state_of(process) == "T" for process in processes))
    job.send_signal(signal.SIGCONT)
    eventually(lambda: all(state_of(process) == "S" for process in processes))


@pytest.mark.parametrize("victim", ["launcher", "its process group", "supervisor", "rank"])
def test_no_orphan_outlives_a_kill(victim, start):
    job, ranks = start("setsid sleep 100 & echo $PPID $$ $!; wait")
    supervisor, rank, _ = ranks[0]
    target = {"launcher": job.pid, "its process group": -job.pid, "supervisor": supervisor, "rank": rank}[victim]
    os.kill(target, signal.SIGKILL)
    eventually(lambda: all(state_of(process) == "Z" for processes in ranks for process in processes))
    assert job.wait(30) != 0


def test_a_reader_who_stops_reading_keeps_nothing_alive(start):
    job, ranks = start("trap 'exec yes' USR1; echo $PPID $$; while :; do sleep 0.05; done")
    job.send_signal(signal.SIGUSR1)
    eventually(lambda: all(Path(f"/proc/{rank}/comm").read_text() == "yes\n" for _, rank in ranks))
    eventually(lambda: all(state_of(rank) == "S" for _, rank in ranks))
    job.kill()
    eventually(lambda: all(state_of(process) == "Z" for processes in ranks for process in processes))


def test_a_closed_pipe_ends_the_job():
    result = subprocess.run("shoal run -n 2 yes | head -n 1", shell=True, capture_output=True, text=True, timeout=60)
    assert "killed by signal 13" in result.stderr


def test_what_a_finished_job_leaves_behind_is_ended():
    result = script(1, "sleep 100 & echo $!")
    assert result.returncode == 0
    assert state_of(int(result.stdout)) == "Z"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-n", 2, "no-such-program"], "cannot start no-such-program: No such file"),
        (["-n", 2, __file__], f"write `python {__file__}`"),
        (["-n", 2], "A program to run is required"),
        (["-n", 0, "true"], "not in range"),
        (["true"], "--ranks is required"),
        (["-n", 2, "--bogus", "true"], "--bogus"),
    ],
)
def test_bad_arguments_are_explained(arguments, words):
    result = launch(*arguments)
    assert result.returncode != 0
    assert words in result.stderr


def test_a_python_job_meets_on_the_launchers_port():
    program = (
        "import torch, torch.distributed as dist, shoal; dist.init_process_group('shoal');"
        "total = torch.tensor(dist.get_rank() + 1); dist.all_reduce(total); print(int(total))"
    )
    result = launch("-n", 2, sys.executable, "-c", program)
    assert sorted(result.stdout.splitlines()) == ["3", "[rank 1] 3"], result.stderr
