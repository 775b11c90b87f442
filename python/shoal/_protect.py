"""SHOAL_PROTECT=1. It loads nothing until a framework starts to train."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

from shoal._torch import patches

_VARIABLE = "SHOAL_PROTECT"


def follow_environment() -> None:
    value = os.environ.get(_VARIABLE, "")
    if value not in ("", "0", "1"):
        raise ValueError(f'{_VARIABLE} is "{value}", but must be 0 or 1.')
    if value == "1":
        _install()


@functools.cache
def _install() -> None:
    wrappers = [(patches.TRAINER, "trainer", "train"), *((each, "lightning", "run") for each in patches.LIGHTNINGS)]
    for patch, module, name in wrappers:
        patches.when_imported(patch, functools.partial(patches.wrap, patch, functools.partial(_call, module, name)))


def _call(module: str, name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return getattr(importlib.import_module(f"shoal.survival.frameworks.{module}"), name)(stock, *args, **kwargs)
