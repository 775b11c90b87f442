"""Shows the backend which callback a collective comes from, even one that runs at once on its caller's thread."""

import functools
from collections.abc import Callable
from typing import Any

from shoal import _C
from shoal._torch import patches


@functools.cache
def watch_futures() -> None:
    patches.wrap(patches.CALLBACKS, _attach_named, _attach_named)


def _attach_named(attach: Callable[..., Any], future: object, callback: Callable[..., Any], /) -> Any:
    name = _C._name_callback()
    return attach(future, callback if name is None else functools.partial(_C._run_callback, name, callback))
