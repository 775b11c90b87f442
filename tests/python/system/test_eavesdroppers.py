"""What someone on the network between the test's own namespaces can see of a job, and do to it."""

import contextlib
import os
import select
import shutil
import signal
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
from harness import run, store_path
from transports import LIBFABRIC, skip_without_libfabric

SECRET = b"<a tensor's own>"
_ALL_PROTOCOLS, _ORIGINAL_DESTINATION, _FORCE_RECEIVE_BUFFER = 3, 80, 33


def join(network, rank):
    network.enter(rank)
    dist.init_process_group("shoal", "env://", timedelta(seconds=30), 2, rank)


def secret_tensor(copies):
    return torch.frombuffer(bytearray(SECRET * copies), dtype=torch.uint8)


@contextlib.contextmanager
def capture(words):
    """Gives a dict that, after the block, has the bytes that passed this host's link and how often each word did."""
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, _FORCE_RECEIVE_BUFFER, 256 << 20)
        tap.bind(("eth0", _ALL_PROTOCOLS))
        yield (seen := {})
        packets = []
        while select.select([tap], [], [], 0)[0]:
            packets.append(tap.recv(1 << 17))
    seen.update({word: sum(packet.count(word) for packet in packets) for word in words}, bytes=sum(map(len, packets)))


def settings_for(protection, key_file):
    return {"default": {}, "key": {"SHOAL_KEY_FILE": str(key_file)}, "clear": {"SHOAL_ENCRYPT": "0"}}[protection]


@pytest.mark.parametrize("transport", ["tcp", "libfabric"])
@pytest.mark.parametrize("protection", ["default", "key", "clear"])
def test_a_capture_shows_tensors_only_if_the_job_chose_that(protection, transport, make_network, key_file):
    if transport == "libfabric":
        skip_without_libfabric()
    network = make_network(2)

    def body(rank):
        network.enter(rank)
        with capture([SECRET]) as seen:
            join(network, rank)
            for copies in (2, 1 << 18):
                dist.all_reduce(secret_tensor(copies), dist.ReduceOp.MAX)
                (dist.recv if rank else dist.send)(secret_tensor(copies), 1 - rank)
            # A mismatch sends the calls' labels over the control connections.
            with pytest.raises(dist.DistError, match="mismatch"), shoal.label(SECRET.decode()):
                dist.all_reduce(torch.ones(1 + rank))
        return seen

    env = (LIBFABRIC if transport == "libfabric" else {}) | settings_for(protection, key_file)
    for seen in run(body, 2, backend=None, env=env):
        assert seen["bytes"] > 12 << 20
        assert seen[SECRET] > 3 << 17 if protection == "clear" else seen[SECRET] == 0


@pytest.mark.parametrize("clear", [False, True], ids=["default", "clear"])
def test_nor_does_one_of_training_and_a_recovery(clear, make_network):
    hosts, network = [0, 1, 1], make_network(2)
    # The weights, and two keys of the ballot.
    words = [SECRET, b"/result", b"/finished/"]

    @shoal.survive
    def train(seat):
        dist.init_process_group("shoal")
        model = torch.nn.Linear(64, 96, bias=False)
        model.weight.data = secret_tensor(64 * 96 // 4).view(torch.float32).view(96, 64)
        shoal.fully_shard(model)
        protected = shoal.protect(model, torch.optim.SGD(model.parameters(), lr=0))
        for step in range(protected.steps_done, 4):
            if (seat, step) == (2, 2):
                os.kill(os.getpid(), signal.SIGKILL)
            model(torch.zeros(1, 64)).sum().backward()
            protected.step()
        return dist.get_world_size()

    def body(seat):
        network.enter(hosts[seat])
        os.environ.update(RANK=str(seat), WORLD_SIZE="3")
        with capture(words) as seen:
            assert train(seat) == 2
        return seen

    seen = run(body, 3, backend=None, doomed=[2], env={"SHOAL_ENCRYPT": "0"} if clear else {})[0]
    assert seen["bytes"] > 50_000
    assert [seen[word] > 0 for word in words] == [clear] * len(words)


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


@pytest.fixture
def relayed_network(make_network):
    network = make_network(2)
    rule = "oifname eth0 meta mark != 1 meta l4proto tcp redirect to :9"
    network.filter(0, f"chain out {{ type nat hook output priority 0; {rule}; }}")
    return network


def join_through_relay(network, rank, meddle):
    network.enter(rank)
    if rank == 0:
        threading.Thread(target=relay, args=(socket.create_server(("127.0.0.1", 9)), meddle), daemon=True).start()
    join(network, rank)


@pytest.mark.parametrize(("victim", "protection"), [("data", "default"), ("data", "key"), ("control", "default")])
@pytest.mark.parametrize("change", ["altered", "replayed"])
def test_a_changed_byte_fails_the_group(change, victim, protection, relayed_network, key_file):
    begun = threading.Event()

    def meddle(passed, data):
        # Before any collective, only heartbeats pass.
        if not begun.is_set() or (victim == "data" and passed < 1 << 20):
            return data
        begun.clear()
        return data + data if change == "replayed" else data[:-1] + bytes([data[-1] ^ 1])

    def body(rank):
        join_through_relay(relayed_network, rank, meddle)
        begun.set()
        with pytest.raises(dist.DistError) as caught:
            if victim == "control":
                dist.recv(torch.ones(1), 1 - rank)
            for _ in range(100):
                values = torch.ones(1 << 20)
                dist.all_reduce(values)
                assert (values == 2).all()
        return str(caught.value)

    for error in run(body, 2, backend=None, env={"SHOAL_TRANSPORT": "tcp"} | settings_for(protection, key_file)):
        assert "bytes between rank 0 and rank 1 were altered or replayed" in error


def test_in_the_clear_it_changes_the_result(relayed_network):
    def body(rank):
        join_through_relay(relayed_network, rank, lambda passed, data: data.replace(SECRET, SECRET.upper()))
        dist.broadcast(values := secret_tensor(1), 0)
        return values.numpy().tobytes()

    assert run(body, 2, backend=None, env={"SHOAL_ENCRYPT": "0"}) == [SECRET, SECRET.upper()]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
def test_another_client_meets_tls_13_and_gets_no_further_without_the_key(key_file):
    key = sha256(key_file.read_bytes().strip()).hexdigest()

    def body(rank):
        def shake_hands(flags):
            # An invitation has rank 0's port after a magic number, a secret, the job's number and an address.
            (port,) = struct.unpack_from("<H", store.get("shoal/invitation"), 8 + 16 + 8 + 17)
            command = ["openssl", "s_client", "-brief", "-connect", f"127.0.0.1:{port}", "-psk_identity", "shoal"]
            return subprocess.run(
                [*command, *flags.split()], input="", capture_output=True, text=True, timeout=60
            ).stderr

        store = dist.FileStore(store_path(), 2)
        tries = [f"-psk {key}", f"-psk {key[::-1]}", f"-psk {key} -tls1_2", ""]
        reports = [shake_hands(flags) for flags in tries if rank == 1]
        group = shoal._C.Backend.create(store, rank, 2, shoal.Options(), timedelta(seconds=100), None, [], False, "")
        group.allreduce([total := torch.ones(1)]).wait()
        assert total == 2
        return reports

    good, *others = run(body, 2, backend=None, env={"SHOAL_KEY_FILE": str(key_file)})[1]
    assert "TLSv1.3" in good
    assert "Temp Key" in good, "each connection must have keys of its own"
    assert not any("ESTABLISHED" in report for report in others)
