from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import overload

import torch
from torch._C._distributed_c10d import Backend

class ShardSlice:
    names: list[str]
    shape: tuple[int, ...]
    first: int
    count: int
    offset: int
    region: list[list[tuple[int, int]]]
    def __init__(
        self,
        names: Sequence[str],
        shape: Sequence[int],
        first: int,
        count: int,
        offset: int,
        region: Sequence[Sequence[tuple[int, int]]],
        /,
    ) -> None: ...

class LocalTensor:
    resizable: bool
    may_have_copies: bool
    has_replicas: bool
    def __init__(
        self, tensor: torch.Tensor, slices: Sequence[ShardSlice], is_parameter: bool, synchronized: bool, /
    ) -> None: ...

class Document:
    text: str
    shards: list[LocalTensor]
    tensors: list[torch.Tensor]
    def __init__(self, text: str, tensors: Sequence[torch.Tensor], /) -> None: ...

class ParameterState:
    elementwise: dict[str, torch.Tensor]
    values: str
    def __init__(self, elementwise: Mapping[str, torch.Tensor], values: str, /) -> None: ...

class ParameterGroup:
    settings: str
    def __init__(self, parameters: Sequence[int], settings: str, /) -> None: ...

class OptimizerState:
    groups: list[ParameterGroup]
    states: dict[int, ParameterState]
    tensors: list[torch.Tensor]
    shards: list[LocalTensor]
    rest: str
    wrapper: str
    share: set[int] | None
    def __init__(
        self,
        kind: str,
        groups: Sequence[ParameterGroup],
        states: Mapping[int, ParameterState],
        tensors: Sequence[torch.Tensor],
        /,
    ) -> None: ...

class JobState:
    separable: set[str]
    def leave_out_frozen(self, keep: set[str], /) -> None: ...
    def __init__(
        self,
        model: Sequence[LocalTensor],
        optimizers: Sequence[OptimizerState],
        documents: Mapping[str, Document],
        accelerator: torch.device | None,
        /,
    ) -> None: ...

class Loaded:
    optimizers: list[OptimizerState]
    documents: dict[str, Document]
    resized: dict[str, torch.Tensor]
    has_same_ranks: bool
    salts: dict[str, int]
    def read_whole(self, owner: str, name: str, /) -> torch.Tensor: ...
    def fill(self, owner: str, shard: LocalTensor, /) -> None: ...

class LoadSteps:
    takes_first_copy: bool
    def __init__(
        self,
        describe: _Describe,
        untie: Callable[[set[str]], None],
        allocate: _Step,
        accept: Callable[[Loaded], None],
        install: _Step,
        /,
    ) -> None: ...
    def set_regroup(self, step: Callable[[dict[str, Document]], bool], /) -> None: ...

class Ranks:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, backend: Backend, device: torch.device, /) -> None: ...
    @property
    def leads(self) -> bool: ...
    def together(self, step: _Step, /) -> None: ...
    def unite(self, names: set[str], /) -> set[str]: ...
    def broadcast(self, data: bytes, /) -> bytes: ...

class Waiter:
    def wait(self) -> None: ...

_Describe = Callable[[], JobState]
_Step = Callable[[], None]
_Path = str | PathLike[str]

def save(ranks: Ranks, path: _Path, describe: _Describe, keep_last: int, /) -> None: ...
def start_save(ranks: Ranks, path: _Path, describe: _Describe, keep_last: int, /) -> Waiter: ...
def load(ranks: Ranks, path: _Path, steps: LoadSteps, /) -> None: ...
def load_weights(
    ranks: Ranks,
    paths: Sequence[_Path],
    prefix: str,
    translate: Callable[[dict[str, list[int]], bool], str] | None,
    advice: str,
    steps: LoadSteps,
    /,
) -> list[str]: ...
def dtype_name(dtype: torch.dtype, /) -> str: ...
def is_present(path: _Path, /) -> bool: ...
def is_folder(path: _Path, /) -> bool: ...
def read_file(path: _Path, max_bytes: int, /) -> bytes: ...
def inspect(path: _Path, all_tensors: bool, /) -> bytes: ...
def verify(path: _Path, /) -> bytes: ...
def export(path: _Path, folder: _Path, overwrite: bool, max_shard_size: int | None, rank: int | None, /) -> None: ...
def holds_torch_checkpoint(ranks: Ranks, path: _Path, /) -> bool: ...
def set_store_opener(open: Callable[[str], object], /) -> None: ...
def prepare_for_exit() -> bool: ...
