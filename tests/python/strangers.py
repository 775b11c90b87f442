"""Tries every socket of a running job as a stranger. The job has network namespaces to itself, so all are its own."""

import contextlib
import os
import random
import re
import socket
import struct
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import pytest
import torch.distributed as dist

from harness import run

JOB = [sys.executable, str(Path(__file__).with_name("waiting_job.py"))]
STORE_PORT = 29500
STORE_HAS_TLS = "tls_psk" in dist.TCPStore.__init__.__doc__
_NOBODY = 65534


def _store_request(*fields):
    body = b"".join(struct.pack("<I", len(field)) + field for field in fields)
    return struct.pack("<I", len(body)) + body


# The first would end a job that survives, if its store took it.
_OPENINGS = (_store_request(b"set", b"veto", b"stop" * 20), random.Random(0).randbytes(5000), b"\xff" * 64)


class Listener(NamedTuple):
    kind: str
    address: str

    @property
    def ip(self):
        return self.address.rpartition(":")[0]

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])


def listeners(network, host):
    """All but those of Slurm and MPICH themselves."""
    command = ["ip", "netns", "exec", network.name(host), "ss", "-Hlnp", "--tcp", "--udp", "--unix"]
    lines = subprocess.check_output(command, text=True).splitlines()
    rows = [line.split() for line in lines if not re.search(r'"(srun|salloc|slurm|mpiexec|hydra)', line)]
    return [Listener(row[0], row[4]) for row in rows]


def _is_turned_away(listener, opening, is_store):
    if listener.kind == "tcp":
        stranger, target = socket.socket(), (listener.ip.replace("*", "127.0.0.1"), listener.port)
    else:
        kind = socket.SOCK_SEQPACKET if listener.kind == "u_seq" else socket.SOCK_STREAM
        stranger, target = socket.socket(socket.AF_UNIX, kind), "\0" + listener.address.removeprefix("@")
    with stranger, contextlib.suppress(ConnectionResetError, BrokenPipeError):
        stranger.settimeout(60)
        stranger.connect(target)
        stranger.sendall(opening)
        if is_store:
            # torch takes some for the start of a request, and waits for the rest. For others it has hung up by now.
            with contextlib.suppress(OSError):
                stranger.shutdown(socket.SHUT_WR)
            stranger.recv(7, socket.MSG_WAITALL)  # With TLS, it has a few bytes for saying that it wants that.
        return stranger.recv(1) == b""
    return True


def _try_as_another_user(network, host, sockets, stores):
    def body(_):
        network.enter(host)
        "localhost".encode("idna")  # That user may not be able to import the codec.
        os.seteuid(_NOBODY)
        try:
            admitted = [
                each for each in sockets for opening in _OPENINGS if not _is_turned_away(each, opening, each in stores)
            ]
        finally:
            os.seteuid(0)
        assert not admitted, admitted

    run(body, 1, backend=None)


def _try_store_from_host_1(network, port, expected):
    """Returns how many of Shoal's keys it could read."""

    def body(_):
        network.enter(1)
        if expected == "loopback":
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection((network.address(0), port), 60)
            return 0
        arguments = {"timeout": timedelta(seconds=2 if expected == "guarded" else 60), "wait_for_workers": False}
        if expected == "guarded":
            with pytest.raises(dist.DistError, match="TLS"):
                dist.TCPStore(network.address(0), port, **arguments)
            return 0
        store = dist.TCPStore(network.address(0), port, **arguments)
        values = {key: store.get(key) for key in store.list_keys() if "/shoal/invitation" in key}
        for key, value in values.items():
            if key.endswith("/invitation"):
                # After a magic number come the secret, which must be only the job's public number, and that number.
                first, second, job = struct.unpack_from("<3Q", value, 8)
                assert (first, second) == (job, 0)
            else:
                assert re.search(r"/[0-9a-f]{64}$", key) and value == b"+", "nothing else but fingerprints"
        return len(values)

    return run(body, 1, backend=None)[0]


def try_all_sockets(network, folder, processes, hosts, store):
    """Of JOB's two ranks, on the first `hosts` hosts, while they wait in `folder`. Then it lets them go on.

    `store` is how torch's store must be: None, "loopback", "open" or "guarded" on host 0's address, or "anywhere".
    """
    deadline = time.monotonic() + 240
    while len(list(folder.glob("step0-*"))) < 2:
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes)
        time.sleep(0.05)

    for host in range(hosts):
        sockets = listeners(network, host)
        on_network = [each for each in sockets if not each.kind.startswith("u_")]
        stores = [each for each in on_network if hosts == 1 or each.port == STORE_PORT]
        assert hosts == 1 or {each.ip for each in on_network if each not in stores} == {network.address(host)}
        where = {"loopback": "127.0.0.1", "anywhere": "*"}.get(store, network.address(0))
        assert {each.ip for each in stores} == ({where} if store and host == 0 else set()), sockets
        assert len(sockets) > len(stores)
        _try_as_another_user(network, host, sockets, stores)
        read = sum(_try_store_from_host_1(network, each.port, store) for each in stores)
        assert (read > 0) == (host == 0 and store in ("open", "anywhere")), read

    (folder / "go").touch()
    for process in processes:
        output, _ = process.communicate(timeout=120)
        assert process.returncode == 0, output
    assert len(list(folder.glob("step1-*"))) == 2
