"""Keeps DDP's logger from reading Shoal's backend as if it were Gloo's.

The stand-in keeps Gloo's backend type, on which torch and frameworks base choices such as the device of a barrier. The
logger's C++ trusts that type, casts the backend to ProcessGroupGloo, and follows a pointer in it. So the group has
no type during that one call. Collectives choose their backend by device, and do not notice.
"""

import functools
import weakref
from typing import Any

import torch.distributed as dist

from shoal._backend import find_backend

# By reducer and by logger.
_groups: weakref.WeakKeyDictionary[object, dist.ProcessGroup] = weakref.WeakKeyDictionary()


def install() -> None:
    reducer: Any = dist.Reducer
    logger: Any = dist.Logger
    make_reducer, make_logger, log = reducer.__init__, logger.__init__, logger.set_construction_data_and_log

    @functools.wraps(make_reducer)
    def remember_group(self: object, *args: Any, **kwargs: Any) -> None:
        make_reducer(self, *args, **kwargs)
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, dist.ProcessGroup):
                _groups[self] = argument

    @functools.wraps(make_logger)
    def remember_reducer(self: object, reducer: object) -> None:
        make_logger(self, reducer)
        if reducer in _groups:
            _groups[self] = _groups[reducer]

    @functools.wraps(log)
    def log_without_cast(self: object, *args: Any, **kwargs: Any) -> None:
        group = _groups.get(self)
        if group is None or group._get_backend_name() != "gloo" or find_backend(group) is None:
            return log(self, *args, **kwargs)  # type: ignore[no-any-return]
        group._set_default_backend(dist.ProcessGroup.BackendType.UNDEFINED)
        try:
            log(self, *args, **kwargs)
        finally:
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)

    reducer.__init__, logger.__init__ = remember_group, remember_reducer
    logger.set_construction_data_and_log = log_without_cast
