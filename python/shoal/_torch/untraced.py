"""Keeps torch.compile out of Shoal's own code. It would trace whatever the engine calls back inside a compiled call."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    return cast(_Function, torch.compiler.disable(function))
