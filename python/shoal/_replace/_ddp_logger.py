"""Keeps DDP's logger from reading Shoal's backend as if it were Gloo's.

The stand-in keeps Gloo's backend type, on which torch and frameworks base choices such as the device of a barrier. The
logger's C++ trusts that type, casts the backend to ProcessGroupGloo, and follows a pointer in it. So the group has
no type during that one call. Collectives choose their backend by device, and do not notice.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shoal._backend import find_backend
from shoal._torch import patches, private

# By reducer and by logger.
_groups: weakref.WeakKeyDictionary[object, dist.ProcessGroup] = weakref.WeakKeyDictionary()


def install() -> None:
    patches.wrap(patches.DDP_LOGGER, _remember_group, _remember_reducer, _log_without_cast)


def _remember_group(stock: Callable[..., None], reducer: object, *args: Any, **kwargs: Any) -> None:
    stock(reducer, *args, **kwargs)
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, dist.ProcessGroup):
            _groups[reducer] = argument


def _remember_reducer(stock: Callable[..., None], logger: object, reducer: object) -> None:
    stock(logger, reducer)
    if reducer in _groups:
        _groups[logger] = _groups[reducer]


def _log_without_cast(stock: Callable[..., None], logger: object, *args: Any, **kwargs: Any) -> None:
    group = _groups.get(logger)
    if group is None or private.get_backend_name(group)() != "gloo" or find_backend(group) is None:
        return stock(logger, *args, **kwargs)
    private.set_default_backend(group)(dist.ProcessGroup.BackendType.UNDEFINED)
    try:
        stock(logger, *args, **kwargs)
    finally:
        private.set_default_backend(group)(dist.ProcessGroup.BackendType.GLOO)
