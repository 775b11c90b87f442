import enum
from collections.abc import Callable, Sequence

import torch
from torch._C._distributed_c10d import Backend

from shoal._C import ErrorKind
from shoal._C.checkpoint import JobState, LoadSteps, Waiter

DOCUMENT: str

class Action(enum.Enum):
    RUN = 0
    DONE = 1
    RERAISE = 2
    DISMISSED = 3

def enter(
    min_ranks: int,
    multiple_of: int,
    tries: int,
    abort_groups: Callable[[], None],
    destroy_groups: Callable[[], None],
    fork: Callable[[], int],
    set_variable: Callable[[str, str], None],
    /,
) -> None: ...
def begin() -> Action: ...
def fail(kind: ErrorKind | None, message: bytes, /) -> Action: ...
def finish() -> Action: ...
def end() -> None: ...
def digest(tensor: torch.Tensor, /) -> int: ...

class Snapshot:
    state: JobState
    is_new: bool
    def __init__(self, defers: bool, /) -> None: ...
    def defer(
        self,
        lr: float,
        beta1: float,
        beta2: float,
        weight_decay: float,
        eps: float,
        maximize: bool,
        lists: Sequence[Sequence[torch.Tensor]],
        /,
    ) -> None: ...

class Protection:
    def __init__(self, group: Backend | None, folder: bytes, redundancy: int, name: str | None, /) -> None: ...
    @property
    def is_recording(self) -> bool: ...
    @property
    def steps_done(self) -> int: ...
    def restore(self, steps: LoadSteps, defers: bool, /) -> bool: ...
    def resume(
        self, steps: int | None, given: dict[str, str], restored: dict[str, str], describe: Callable[[], Snapshot], /
    ) -> None: ...
    def step(self, defers: bool, written: Sequence[torch.Tensor], advance: Callable[[], Snapshot], /) -> None: ...
    def save(self, describe: Callable[[], JobState], keep_last: int, in_background: bool, /) -> Waiter: ...
