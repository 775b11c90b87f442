import enum
from collections.abc import Callable, Sequence
from datetime import timedelta
from os import PathLike
from typing import Literal

from torch._C import _distributed_c10d as c10d
from torch.distributed import DistBackendError

class Options(c10d.Backend.Options):
    def __init__(
        self,
        *,
        eager: bool = False,
        transport: Literal["auto", "tcp", "libfabric"] | None = None,
        interface: str | None = None,
        peer_timeout: timedelta | None = None,
        host: str | None = None,
        instruction_set: str | None = None,
        avoid_record_streams: bool | None = None,
        key_file: str | PathLike[str] | None = None,
        streams: int | None = None,
        encrypt: bool | None = None,
    ) -> None: ...
    @property
    def eager(self) -> bool: ...
    @property
    def transport(self) -> Literal["auto", "tcp", "libfabric"] | None: ...
    @property
    def interface(self) -> str | None: ...
    @property
    def peer_timeout(self) -> timedelta | None: ...
    @property
    def host(self) -> str | None: ...
    @property
    def instruction_set(self) -> str | None: ...
    @property
    def avoid_record_streams(self) -> bool | None: ...
    @property
    def key_file(self) -> str | None: ...
    @property
    def streams(self) -> int | None: ...
    @property
    def encrypt(self) -> bool | None: ...

class ErrorKind(enum.Enum):
    MISMATCH = 0
    PEER_LOST = 1
    TIMEOUT = 2
    ABORTED = 3
    SYSTEM = 4

class ArgumentError(ValueError, RuntimeError): ...
class MismatchError(DistBackendError): ...
class PeerLostError(DistBackendError): ...
class TimedOutError(DistBackendError): ...
class AbortedError(DistBackendError): ...

class GlooDevice:
    def __init__(self, interface: str, hostname: str, lazy: bool | None, /) -> None: ...

class Backend(c10d.Backend):
    def __init__(
        self,
        store: c10d.Store,
        rank: int,
        size: int,
        options: Options,
        timeout: timedelta,
        parent: Backend | None,
        members: Sequence[int],
        await_reconfigure: bool,
        name: str,
        device: GlooDevice,
        /,
    ) -> None:
        """Stands in for Gloo."""
    @staticmethod
    def create(
        store: c10d.Store,
        rank: int,
        size: int,
        options: Options,
        timeout: timedelta,
        parent: Backend | None,
        members: Sequence[int],
        await_reconfigure: bool,
        name: str,
        /,
    ) -> Backend: ...
    @property
    def options(self) -> Options: ...
    def get_error(self) -> c10d.ErrorType: ...
    def _describe(self) -> dict[str, object]: ...
    def _error(self) -> DistBackendError | None: ...
    def _name_subgroup(self, members: Sequence[int], /) -> str: ...
    def _prepare_for_exit(self, failing: bool, /) -> None: ...

class Label:
    def __init__(self, text: str, /) -> None: ...
    def close(self) -> None: ...

def read_launch() -> tuple[int, int]: ...
def open_store(timeout: timedelta, options: Options | None = None) -> c10d.Store: ...
def _name_callback() -> str | None: ...
def _run_callback(name: str, callback: Callable[..., object], future: object, /) -> object: ...
def _exchange_avoid_record_streams(choice: bool | None, /) -> bool | None: ...
