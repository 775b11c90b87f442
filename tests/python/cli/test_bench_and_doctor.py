import json
import os
import re
import subprocess

import pytest

from transports import skip_without_libfabric


def output_of(command):
    result = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_bench_prints_only_json_and_covers_the_default_cells():
    rows = json.loads(output_of("shoal run -n 2 shoal bench --json --rounds 1"))
    assert [(row["op"], row["bytes"]) for row in rows] == [
        (op, size)
        for size in (8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20)
        for op in ("all_reduce", "all_gather", "reduce_scatter")
    ]
    assert all(row.keys() == {"op", "bytes", "us"} and row["us"] > 0 for row in rows)


@pytest.mark.parametrize("flags", ["--memory group --dtype bfloat16", "--dtype float16"])
def test_bench_prints_a_table_of_bandwidths(flags):
    table = output_of(f"shoal run -n 3 shoal bench --rounds 1 --sizes 3M,6M --ops all_reduce,all_gather {flags}")
    assert table.startswith("# 3 ranks on 1 host over shm")
    rows = [line.split() for line in table.splitlines() if not line.startswith("#")]
    assert len(rows) == 4
    for op, size, microseconds, algorithm, bus in rows:
        assert float(algorithm) == pytest.approx(int(size) / float(microseconds) / 1e3, abs=2e-3, rel=1e-3)
        assert float(bus) == pytest.approx(float(algorithm) * (4 / 3 if op == "all_reduce" else 2 / 3), abs=2e-3)


def test_bench_times_and_checks_the_other_calls():
    ops = ["broadcast", "reduce", "gather", "scatter", "all_to_all", "barrier", "async_all_reduce", "round_trip"]
    rows = json.loads(output_of(f"shoal run -n 3 shoal bench --json --rounds 1 --sizes 5M --ops {','.join(ops)}"))
    assert [row["op"] for row in rows] == ops


@pytest.mark.parametrize("flags", ["--sizes 0", "--sizes lots", "--ops gossip", "--dtype int3", "--rounds 0"])
def test_bench_refuses_bad_flags(flags):
    result = subprocess.run(f"shoal bench {flags}", shell=True, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert flags.split()[0] in result.stderr


def test_doctor_shows_hosts_and_links():
    report = output_of("shoal run -n 4 sh -c 'SHOAL_HOST=h$((RANK * 3 / 4)) exec shoal doctor'")
    assert "4 ranks on 3 hosts over shm and tcp" in report
    assert re.findall(r"^ +(\d) +(\d) .*127\.0\.0\.1", report, re.M) == [("0", "0"), ("1", "0"), ("2", "1"), ("3", "2")]
    assert re.findall(r"^(\w[\w ]+?) +(shm|tcp) +[\d.]+ +[\d.]+$", report, re.M) == [
        ("inside host 0", "shm"),
        ("from host 0 to host 1", "tcp"),
        ("from host 1 to host 2", "tcp"),
        ("from host 2 to host 0", "tcp"),
    ]
    assert "Unset SHOAL_HOST" in report


def test_doctor_shows_what_carries_the_traffic(key_file):
    report = output_of("SHOAL_TRANSPORT=tcp SHOAL_ENCRYPT=0 SHOAL_SOCKET_IFNAME=lo,lo shoal run -n 2 shoal doctor")
    assert "Traffic between hosts is not encrypted" in report
    assert report.count("  lo,lo  ") == 2
    skip_without_libfabric()
    job = "shoal run -n 3 sh -c 'SHOAL_HOST=host$((RANK / 2)) exec shoal doctor'"
    report = output_of(f"SHOAL_TRANSPORT=libfabric FI_PROVIDER=tcp SHOAL_KEY_FILE={key_file} {job}")
    assert "3 ranks on 2 hosts over shm and libfabric" in report
    assert "libfabric's provider is tcp" in report
    assert "Traffic between hosts is encrypted with TLS 1.3" in report
    assert re.search("from host 0 to host 1 +libfabric", report)


def test_doctor_finds_no_fault_in_a_good_layout():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    report = output_of("shoal run -n 2 shoal doctor")
    assert "2 ranks on 1 host over shm" in report
    assert not re.search("share|differ|network", report)


def test_doctor_points_at_what_is_slow():
    core = min(os.sched_getaffinity(0))
    report = output_of(f"SHOAL_TRANSPORT=tcp taskset -c {core} shoal run -n 2 shoal doctor")
    assert "2 ranks share 1 core" in report
    assert "Unset SHOAL_TRANSPORT" in report
    report = output_of(f"OMP_NUM_THREADS=3 taskset -c {core} shoal doctor")
    assert "This job has one rank" in report
    assert "3 compute threads share 1 core. Set OMP_NUM_THREADS=1." in report
