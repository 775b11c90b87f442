"""What someone on the network between the test's own namespaces can see of a job, and do to it."""

import contextlib
import select
import shutil
import socket
import struct
import subprocess
import threading
from datetime import timedelta
from hashlib import sha256

import pytest
import torch
import torch.distributed as dist

import shoal
from harness import run
from transports import LIBFABRIC, skip_without_libfabric

SECRET = b"<a tensor's own>"
_ALL_PROTOCOLS, _ORIGINAL_DESTINATION, _FORCE_RECEIVE_BUFFER = 3, 80, 33


def join(network, rank, key_file):
    network.enter(rank)
    options = shoal.Options(key_file=key_file)
    dist.init_process_group("shoal", "env://", timedelta(seconds=30), 2, rank, pg_options=options)


def secret_tensor(copies):
    return torch.frombuffer(bytearray(SECRET * copies), dtype=torch.uint8)


@pytest.mark.parametrize("transport", ["tcp", "libfabric"])
@pytest.mark.parametrize("keyed", [False, True], ids=["clear", "key"])
def test_a_capture_shows_tensors_only_without_a_key(keyed, transport, make_network, key_file):
    if transport == "libfabric":
        skip_without_libfabric()
    network = make_network(2)

    def body(rank):
        network.enter(rank)
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS)) as tap:
            tap.setsockopt(socket.SOL_SOCKET, _FORCE_RECEIVE_BUFFER, 256 << 20)
            tap.bind(("eth0", _ALL_PROTOCOLS))
            join(network, rank, key_file if keyed else "")
            for copies in (2, 1 << 18):
                dist.all_reduce(secret_tensor(copies), dist.ReduceOp.MAX)
                (dist.recv if rank else dist.send)(secret_tensor(copies), 1 - rank)
            # A mismatch sends the calls' labels over the control connections.
            with pytest.raises(dist.DistError, match="mismatch"), shoal.label(SECRET.decode()):
                dist.all_reduce(torch.ones(1 + rank))
            packets = []
            while select.select([tap], [], [], 0)[0]:
                packets.append(tap.recv(1 << 17))
        return sum(map(len, packets)), sum(packet.count(SECRET) for packet in packets)

    env = LIBFABRIC if transport == "libfabric" else {"SHOAL_TRANSPORT": "tcp"}
    for captured, secrets in run(body, 2, backend=None, env=env):
        assert captured > 12 << 20
        assert secrets == 0 if keyed else secrets > 3 << 17


def relay(listener, meddle):
    """Passes on the connections that this host's filter sends here. `meddle` sees what each of them sends."""

    def pump(source, target, change):
        passed = 0
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(change(passed, data))
                passed += len(data)
            target.shutdown(socket.SHUT_WR)

    for _ in range(100):
        near = listener.accept()[0]
        port, address = struct.unpack_from("!2xH4s", near.getsockopt(socket.SOL_IP, _ORIGINAL_DESTINATION, 16))
        far = socket.socket()
        far.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 1)
        far.connect((socket.inet_ntoa(address), port))
        for arguments in ((near, far, meddle), (far, near, lambda passed, data: data)):
            threading.Thread(target=pump, args=arguments, daemon=True).start()


@pytest.mark.parametrize("victim", ["data", "control"])
@pytest.mark.parametrize("change", ["altered", "replayed"])
def test_a_changed_byte_fails_the_group(change, victim, make_network, key_file):
    network = make_network(2)
    rule = "oifname eth0 meta mark != 1 meta l4proto tcp redirect to :9"
    network.filter(0, f"chain out {{ type nat hook output priority 0; {rule}; }}")
    begun = threading.Event()

    def meddle(passed, data):
        # Before any collective, only heartbeats pass.
        if not begun.is_set() or (victim == "data" and passed < 1 << 20):
            return data
        begun.clear()
        return data + data if change == "replayed" else data[:-1] + bytes([data[-1] ^ 1])

    def body(rank):
        network.enter(rank)
        if rank == 0:
            threading.Thread(target=relay, args=(socket.create_server(("127.0.0.1", 9)), meddle), daemon=True).start()
        join(network, rank, key_file)
        begun.set()
        with pytest.raises(dist.DistError) as caught:
            if victim == "control":
                dist.recv(torch.ones(1), 1 - rank)
            for _ in range(100):
                values = torch.ones(1 << 20)
                dist.all_reduce(values)
                assert (values == 2).all()
        return str(caught.value)

    for error in run(body, 2, backend=None, env={"SHOAL_TRANSPORT": "tcp"}):
        assert "bytes between rank 0 and rank 1 were altered or replayed" in error


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
def test_another_client_meets_tls_13_and_gets_no_further_without_the_key(key_file):
    key = sha256(key_file.read_bytes().strip()).hexdigest()

    def body(rank):
        def shake_hands(flags):
            address = shoal.describe()["addresses"][1 - rank]
            command = ["openssl", "s_client", "-brief", "-connect", address, "-psk_identity", "shoal", *flags.split()]
            return subprocess.run(command, input="", capture_output=True, text=True, timeout=60).stderr

        tries = [f"-psk {key}", f"-psk {key[::-1]}", f"-psk {key} -tls1_2", ""]
        reports = [shake_hands(flags) for flags in tries if rank == 1]
        dist.all_reduce(total := torch.ones(1))
        assert total == 2
        return reports

    good, *others = run(body, 2, env={"SHOAL_TRANSPORT": "tcp", "SHOAL_KEY_FILE": str(key_file)})[1]
    assert "TLSv1.3" in good
    assert "Temp Key" in good, "each connection must have keys of its own"
    assert not any("ESTABLISHED" in report for report in others)
