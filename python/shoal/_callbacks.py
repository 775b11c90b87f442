"""Shows the backend which callback a collective comes from, even one that runs at once on its caller's thread."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shoal import _C


@functools.cache
def watch_futures() -> None:
    for method in ("then", "add_done_callback"):
        setattr(torch._C.Future, method, _naming_callbacks(getattr(torch._C.Future, method)))


def _naming_callbacks(attach: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(attach)
    def attach_named(future: object, callback: Callable[..., Any], /) -> Any:
        name = _C._name_callback()
        return attach(future, callback if name is None else functools.partial(_C._run_callback, name, callback))

    return attach_named
