from collections.abc import Callable, Mapping, Sequence
from typing import overload

import torch
from torch._C._distributed_c10d import Backend

class Part:
    def __init__(self, names: Sequence[str], shape: Sequence[int], first: int, count: int, offset: int, /) -> None: ...

class LocalTensor:
    def __init__(
        self, tensor: torch.Tensor, parts: Sequence[Part], is_parameter: bool, synchronized: bool, /
    ) -> None: ...

class Document:
    text: str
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
    def __init__(
        self,
        kind: str,
        groups: Sequence[ParameterGroup],
        states: Mapping[int, ParameterState],
        tensors: Sequence[torch.Tensor],
        /,
    ) -> None: ...

class JobState:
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

class Ranks:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, backend: Backend, device: torch.device, /) -> None: ...

class Waiter:
    def wait(self) -> None: ...

_Describe = Callable[[], JobState]
_Step = Callable[[], None]

def save(ranks: Ranks, path: bytes, describe: _Describe, keep_last: int, /) -> None: ...
def start_save(ranks: Ranks, path: bytes, describe: _Describe, keep_last: int, /) -> Waiter: ...
def load(
    ranks: Ranks, path: bytes, describe: _Describe, allocate: _Step, accept: Callable[[Loaded], None], install: _Step, /
) -> None: ...
def load_weights(ranks: Ranks, path: bytes, prefix: str, describe: _Describe, allocate: _Step, /) -> list[str]: ...
def export(path: bytes, folder: bytes, overwrite: bool, /) -> None: ...
