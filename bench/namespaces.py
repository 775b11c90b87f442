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


def _call(command: str, text: str | None = None) -> None:
    try:
        subprocess.run(command.split(), input=text, check=True, capture_output=True, text=True, timeout=30)
    except FileNotFoundError as error:
        raise UnavailableError("network namespaces need iproute2") from error
    except subprocess.CalledProcessError as error:
        raise UnavailableError(f"`{command}` failed: {error.stderr.strip()}") from error


@dataclass(frozen=True)
class Network:
    switch: str
    hosts: int
    ipv6: bool
    links: int = 1

    def name(self, host: int) -> str:
        return f"{self.switch}-{host}"

    def address(self, host: int, link: int = 0) -> str:
        """Each link is a subnet of its own."""
        if self.ipv6:
            return f"fd00:{5 + link:x}::{host + 1:x}"
        return f"198.18.{16 * link + (host + 1) // 256}.{(host + 1) % 256}"

    def environment(self, host: int) -> dict[str, str]:
        """What a rank on `host` needs to meet the others, if rank 0 is on host 0."""
        interfaces = {"SHOAL_SOCKET_IFNAME": ",".join(f"eth{link}" for link in range(self.links))}
        return {
            **(interfaces if self.links > 1 else {}),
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

    def cut_off(self, host: int, link: int = 0) -> None:
        """Silently drops all packets to and from `host`, whose own link stays up."""
        _call(f"ip -n {self.switch} link set port{host}-{link} nomaster")

    def filter(self, host: int, rules: str) -> None:
        """Gives `host` a table of nftables rules."""
        _call(f"ip netns exec {self.name(host)} nft -f -", f"table inet test {{\n{rules}\n}}")


def _cap_flows(made: Network, host: int, device: str, megabits: float, each: float) -> None:
    """Deals new connections out to 64 classes of traffic in turn, each with a ceiling."""
    flows = range(10, 74)
    lines = [f"qdisc add dev {device} root handle 1: htb"]
    add = f"class add dev {device} parent 1:"
    bursts = "burst 256kb cburst 256kb quantum 65536"
    lines.append(f"{add} classid 1:1 htb rate {megabits}mbit {bursts}")
    lines += [
        f"{add}1 classid 1:{flow} htb rate {megabits / len(flows)}mbit ceil {each}mbit {bursts}" for flow in flows
    ]
    _call(f"tc -n {made.name(host)} -batch -", "\n".join(lines))
    classes = ", ".join(f"{flow} : 1:{flow}" for flow in flows)
    made.filter(
        host,
        f"""chain {device} {{
            type filter hook output priority 0
            oifname {device} ct mark 0 ct mark set numgen inc mod {len(flows)} offset {flows[0]}
            oifname {device} meta priority set ct mark map {{ {classes} }}
        }}""",
    )


@contextlib.contextmanager
def network(
    hosts: int, *, ipv6: bool = False, megabits: int | None = None, links: int = 1, flows_to_fill: int = 1
) -> Iterator[Network]:
    """`megabits` limits what a host sends on each link in a second. `flows_to_fill` divides that for one flow."""
    made = Network(f"shoal-{uuid.uuid4().hex[:8]}", hosts, ipv6, links)
    with contextlib.ExitStack() as cleanup:
        for name in (made.switch, *map(made.name, range(hosts))):
            _call(f"ip netns add {name}")
            cleanup.callback(_call, f"ip netns delete {name}")
            _call(f"ip -n {name} link set lo up")
        for link in range(links):
            _call(f"ip -n {made.switch} link add name switch{link} up type bridge")
            for host in range(hosts):
                name, port, device = made.name(host), f"port{host}-{link}", f"eth{link}"
                _call(f"ip -n {made.switch} link add name {port} type veth peer name {device} netns {name}")
                _call(f"ip -n {made.switch} link set {port} master switch{link} up")
                _call(f"ip -n {name} address add {made.address(host, link)}/{'64 nodad' if ipv6 else 20} dev {device}")
                _call(f"ip -n {name} link set {device} up")
                if megabits is not None and flows_to_fill > 1:
                    _cap_flows(made, host, device, megabits, megabits / flows_to_fill)
                elif megabits is not None:
                    _call(f"tc -n {name} qdisc add dev {device} root tbf rate {megabits}mbit burst 256kb latency 100ms")
        yield made


def _counter(column: int, link: int) -> int:
    return int(Path("/proc/thread-self/net/dev").read_text().partition(f"eth{link}:")[2].split()[column])


def bytes_sent(link: int = 0) -> int:
    """By the caller's host, so far."""
    return _counter(8, link)


def bytes_received() -> int:
    return _counter(0, 0)


def connections() -> int:
    """How many TCP connections over IPv4 the caller's host has open."""
    return sum(line.split()[3] == "01" for line in Path("/proc/thread-self/net/tcp").read_text().splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--megabits", type=int, help="each link's rate; by default unlimited")
    parser.add_argument("--links", type=int, default=1, help="for each host")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with (
        network(options.hosts, megabits=options.megabits, links=options.links) as hosts,
        contextlib.ExitStack() as cleanup,
    ):
        ranks = []
        for host in range(options.hosts):
            place = {"RANK": str(host), "WORLD_SIZE": str(options.hosts), "LOCAL_RANK": "0", **hosts.environment(host)}
            command = ["ip", "netns", "exec", hosts.name(host), options.program, *options.arguments]
            ranks.append(subprocess.Popen(command, env={**os.environ, **place}))
            cleanup.callback(ranks[-1].kill)
        sys.exit(any([rank.wait() for rank in ranks]))  # noqa: C419


if __name__ == "__main__":
    main()
