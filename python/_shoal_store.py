"""Keeps the store of a job on one machine off the network. torch's own listens on every interface.

It lies outside the package, so that `import torch` can run it without loading that.
"""

import contextlib
import functools
import os
import socket
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch.distributed as dist

#: The backend and pg_options of the init_process_group under way, which torch does not tell a rendezvous. The package
#: sets it.
BEING_MADE: ContextVar[tuple[object, object]] = ContextVar("BEING_MADE", default=(None, None))


@functools.cache
def narrow_stores() -> None:
    """For the stores that init_process_group makes from env:// and tcp://."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    stock = rendezvous._create_c10d_store

    @functools.wraps(stock)
    def create(hostname: str, port: int, rank: int, world_size: int, *args: Any, **kwargs: Any) -> Any:
        serves = rank == 0 and not rendezvous._torchelastic_use_agent_store()
        if not (serves and 0 < port < 2**16 and _is_on_one_machine(hostname, world_size)):
            return stock(hostname, port, rank, world_size, *args, **kwargs)
        with _server_on_loopback(port):
            return stock(hostname, port, rank, world_size, *args, **kwargs)

    rendezvous._create_c10d_store = create


def _is_on_one_machine(hostname: str, world_size: int) -> bool:
    """The address alone does not show it: a job may give rank 0 loopback, and the others its name."""
    if hostname not in ("127.0.0.1", "localhost"):
        return False
    if world_size == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(world_size):
        return True
    backend, options = BEING_MADE.get()
    interface = getattr(options, "interface", None) or os.environ.get("SHOAL_SOCKET_IFNAME")
    # Without an interface, Shoal's rank 0 listens on loopback itself.
    return interface == "lo" if interface else backend in ("shoal", "cpu:shoal")


@contextlib.contextmanager
def _server_on_loopback(port: int) -> Iterator[dist.Store | None]:
    """A store that torch makes on this port meanwhile shares the server, and keeps it."""
    try:
        listener = socket.create_server(("127.0.0.1", port)).detach()
    except OSError:
        listener = None  # torch shares the server that this process has there, or reports the port.
    server = None
    if listener is not None:
        server = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener
        )
    yield server
