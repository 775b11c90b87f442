"""Settings fail safe, and a machine that cannot encrypt says so."""

import ctypes
import os
import socket
import subprocess
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shoal
from harness import run
from strangers import STORE_HAS_TLS

BENCH = "shoal bench --sizes 8 --rounds 1 --ops all_reduce"
_CLONE_NEWNS = 0x20000
ONLY_AES_256 = "Ciphersuites = TLS_AES_256_GCM_SHA384"


def launch(first="", second="", hosts=2):
    """Two ranks, each after its own variables. They meet in a store that rank 0 serves."""
    choice = f"[ $RANK = 0 ] && exec env {first} {BENCH}; exec env {second} {BENCH}"
    script = f"export SHOAL_HOST=host$((RANK % {hosts})); {choice}"
    command = ["shoal", "run", "-n", "2", "--no-bind", "sh", "-c", script]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def words_of(rank, job):
    return "\n".join(line for line in job.stderr.splitlines() if line.startswith(f"[rank {rank}]"))


@pytest.fixture
def no_openssl(tmp_path):
    for version in ("3", "4", "1.1"):
        (tmp_path / f"libssl.so.{version}").touch()
    return f"LD_LIBRARY_PATH={tmp_path}"


def test_one_host_and_a_clear_job_need_no_openssl(no_openssl):
    for job in (launch(no_openssl, no_openssl, hosts=1), launch(*[f"{no_openssl} SHOAL_ENCRYPT=0"] * 2)):
        assert (job.returncode, job.stderr) == (0, "")


@pytest.mark.parametrize("lacking", [0, 1])
def test_a_host_without_openssl_fails_the_job_with_the_remedy(lacking, no_openssl):
    job = launch(*[no_openssl if rank == lacking else "" for rank in range(2)])
    assert job.returncode != 0
    for rank in range(2):
        assert f"rank {lacking} cannot encrypt" in words_of(rank, job)
        assert "SHOAL_ENCRYPT=0" in words_of(rank, job)


@pytest.fixture
def agents_store():
    """The variables for a store that torch's own TLS does not guard, as under torchrun."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    server = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    yield f"TORCHELASTIC_USE_AGENT_STORE=True MASTER_PORT={server.port}"


def policy(path, rule):
    """OpenSSL reads it only as a process starts."""
    path.write_text(f"openssl_conf = a\n[a]\nssl_conf = b\n[b]\nsystem_default = c\n[c]\n{rule}\n")
    return str(path)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (("", "MaxProtocol = TLSv1.2"), "rank 1 cannot encrypt"),
        (("MaxProtocol = TLSv1.2", ""), "rank 0 cannot encrypt"),
        (("", ONLY_AES_256), "rank 1 could not agree on TLS with rank 0"),
        # Without an exchange, whoever got the key later could decrypt a recording.
        ([f"Groups = {group}\nOptions = AllowNoDHEKEX" for group in ("X25519", "P-384")], "could not agree on TLS"),
    ],
)
def test_a_tls_policy_is_not_called_a_wrong_key(rules, message, agents_store, key_file, tmp_path):
    store = f"{agents_store} SHOAL_KEY_FILE={key_file}"
    job = launch(*[f"{store} OPENSSL_CONF={policy(tmp_path / str(rank), rules[rank])}" for rank in range(2)])
    assert message in words_of(1, job)
    assert "OPENSSL_CONF" in words_of(1, job)
    assert "another key" not in job.stderr


@pytest.mark.parametrize("keyed", [False, True])
def test_a_policy_that_allows_only_aes_256_is_followed(keyed, agents_store, key_file, tmp_path):
    key = f"SHOAL_KEY_FILE={key_file}" if keyed else ""
    job = launch(*[f"{agents_store} {key} OPENSSL_CONF={policy(tmp_path / 'policy', ONLY_AES_256)}"] * 2)
    assert (job.returncode, job.stderr) == (0, "")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"SHOAL_KEY_FILE": ""}, "SHOAL_KEY_FILE is set but empty"),
        ({"SHOAL_ENCRYPT": "no"}, "must be 0 or 1"),
    ],
)
def test_a_setting_that_may_not_mean_what_it_says_is_an_error(variables, message):
    def body(rank):
        with pytest.raises(ValueError, match=message):
            dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)

    run(body, 1, backend=None, env=variables)


def test_an_unknown_variable_gets_one_warning_and_traffic_is_encrypted():
    job = launch("SHOAL_KEYFILE=job.key")
    assert job.returncode == 0
    (warning,) = job.stderr.splitlines()
    assert "SHOAL_KEYFILE is not one of Shoal's variables" in warning
    assert "The nearest is SHOAL_KEY_FILE" in warning


def test_subgroups_encrypt_as_their_parent_does_unless_told():
    def body(rank):
        groups = [dist.new_group(), dist.new_group(pg_options=shoal.Options(encrypt=True))]
        for group in groups:
            dist.barrier(group)
        return [shoal.describe(group)["encryption"] for group in groups]

    assert run(body, 2, hosts=[0, 1], pg_options=shoal.Options(encrypt=False)) == [[None, "TLS 1.3"]] * 2


def test_auto_loads_no_libfabric():
    def body(rank):
        dist.barrier()
        with open("/proc/self/maps") as maps:
            return shoal.describe()["transports"], "libfabric" in maps.read()

    assert run(body, 2, hosts=[0, 1], env={"SHOAL_TRANSPORT": "auto"}) == [(["tcp"], False)] * 2


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


needs_store_tls = pytest.mark.skipif(not STORE_HAS_TLS, reason="needs torch 2.16")


@needs_store_tls
@pytest.mark.parametrize("in_code", [False, True])
def test_a_key_file_guards_the_store_that_shoal_makes(in_code, key_file):
    port = free_port()

    def body(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        dist.init_process_group("shoal", "shoal://", pg_options=shoal.Options(key_file=key_file if in_code else None))
        if rank == 1:
            with pytest.raises(dist.DistError, match="TLS"):
                dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=2), wait_for_workers=False)
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert run(body, 2, backend=None, env={} if in_code else {"SHOAL_KEY_FILE": str(key_file)}) == [2, 2]


@needs_store_tls
@pytest.mark.parametrize("keys", ["ours theirs", "ours none", "none ours"])
def test_that_store_tells_a_rank_with_the_wrong_key(keys, key_file):
    other = key_file.with_name("other.key")
    other.touch(0o600)
    other.write_text("x" * 40)
    variables = {"ours": f"SHOAL_KEY_FILE={key_file}", "theirs": f"SHOAL_KEY_FILE={other}", "none": ""}
    job = launch(*[variables[key] for key in keys.split()])
    assert "All ranks must have the same key in SHOAL_KEY_FILE" in words_of(1, job)


@needs_store_tls
def test_that_store_does_not_call_a_policy_a_wrong_key(key_file, tmp_path):
    policies = [policy(tmp_path / group, f"Groups = {group}") for group in ("X25519", "P-384")]
    job = launch(*[f"SHOAL_KEY_FILE={key_file} OPENSSL_CONF={each}" for each in policies])
    assert "OPENSSL_CONF" in words_of(1, job)
    assert "must have the same key" not in job.stderr


def test_a_host_name_that_is_loopback_on_its_own_machine_is_named_by_all(make_network, tmp_path):
    network = make_network(2)

    def body(rank):
        network.enter(rank)
        # As Debian's /etc/hosts has it for a machine's own name.
        (hosts := tmp_path / f"hosts{rank}").write_text(f"{network.address(0) if rank else '127.0.1.1'} node0\n")
        assert ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0
        subprocess.run(f"mount --make-rprivate / && mount --bind {hosts} /etc/hosts", shell=True, check=True)
        with pytest.raises(dist.DistError, match="It listens on loopback, which other hosts cannot reach"):
            dist.init_process_group("shoal", "tcp://node0:29500", timedelta(seconds=5), 2, rank)
            dist.barrier()

    run(body, 2, backend=None)
