"""Several hosts on one machine: network namespaces on a switch of their own, with no route to anywhere else.

As a program, it runs one rank on each host: namespaces.py --hosts 4 --megabits 1000 shoal bench
"""

import argparse
import contextlib
import ctypes
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "eth0"
_CLONE_NEWNET = 0x40000000
_STORE_PORT = 29500


class UnavailableError(Exception):
    """This user or machine may not make network namespaces."""


def _call(command: str) -> None:
    try:
        subprocess.run(command.split(), check=True, capture_output=True, text=True, timeout=30)
    except FileNotFoundError as error:
        raise UnavailableError("network namespaces need iproute2") from error
    except subprocess.CalledProcessError as error:
        raise UnavailableError(f"`{command}` failed: {error.stderr.strip()}") from error


@dataclass(frozen=True)
class Network:
    switch: str
    hosts: int
    ipv6: bool

    def name(self, host: int) -> str:
        return f"{self.switch}-{host}"

    def address(self, host: int) -> str:
        return f"fd00:5::{host + 1:x}" if self.ipv6 else f"198.18.{(host + 1) // 256}.{(host + 1) % 256}"

    def environment(self, host: int) -> dict[str, str]:
        """What a rank on `host` needs to meet the others, if rank 0 is on host 0."""
        return {
            "MASTER_ADDR": self.address(0),
            "MASTER_PORT": str(_STORE_PORT),
            "SHOAL_HOST": self.name(host),
            "GLOO_SOCKET_IFNAME": INTERFACE,
        }

    def enter(self, host: int) -> None:
        """Moves the calling process, which must have one thread, to `host`."""
        with Path("/run/netns", self.name(host)).open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"cannot enter {self.name(host)}")
        os.environ.update(self.environment(host))

    def cut_off(self, host: int) -> None:
        """Silently drops all packets to and from `host`, whose own link stays up."""
        _call(f"ip -n {self.switch} link set port{host} nomaster")


@contextlib.contextmanager
def network(hosts: int, *, ipv6: bool = False, megabits: int | None = None) -> Iterator[Network]:
    """`megabits` limits what each host sends in a second."""
    made = Network(f"shoal-{uuid.uuid4().hex[:8]}", hosts, ipv6)
    with contextlib.ExitStack() as cleanup:
        for name in (made.switch, *map(made.name, range(hosts))):
            _call(f"ip netns add {name}")
            cleanup.callback(_call, f"ip netns delete {name}")
            _call(f"ip -n {name} link set lo up")
        _call(f"ip -n {made.switch} link add name switch up type bridge")
        for host in range(hosts):
            name = made.name(host)
            _call(f"ip -n {made.switch} link add name port{host} type veth peer name {INTERFACE} netns {name}")
            _call(f"ip -n {made.switch} link set port{host} master switch up")
            _call(f"ip -n {name} address add {made.address(host)}/{'64 nodad' if ipv6 else 16} dev {INTERFACE}")
            _call(f"ip -n {name} link set {INTERFACE} up")
            if megabits is not None:
                _call(f"tc -n {name} qdisc add dev {INTERFACE} root tbf rate {megabits}mbit burst 256kb latency 100ms")
        yield made


def _counter(column: int) -> int:
    return int(Path("/proc/thread-self/net/dev").read_text().partition(f"{INTERFACE}:")[2].split()[column])


def bytes_sent() -> int:
    """By the caller's host, so far."""
    return _counter(8)


def bytes_received() -> int:
    return _counter(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--megabits", type=int, help="each link's rate; by default unlimited")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with network(options.hosts, megabits=options.megabits) as hosts, contextlib.ExitStack() as cleanup:
        ranks = []
        for host in range(options.hosts):
            place = {"RANK": str(host), "WORLD_SIZE": str(options.hosts), "LOCAL_RANK": "0", **hosts.environment(host)}
            command = ["ip", "netns", "exec", hosts.name(host), options.program, *options.arguments]
            ranks.append(subprocess.Popen(command, env={**os.environ, **place}))
            cleanup.callback(ranks[-1].kill)
        sys.exit(any([rank.wait() for rank in ranks]))  # noqa: C419


if __name__ == "__main__":
    main()
