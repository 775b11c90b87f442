"""Explains DTensor's "mixed torch.Tensor and DTensor" where the cause is a module that ran outside its unit's forward.

torch's C++ raises that error. Watching every module's calls would slow them, so it is explained when it is printed.
"""

import functools
import inspect
import sys
import traceback
from types import TracebackType

from torch import nn

from shoal.fsdp._forward import run_forward
from shoal.fsdp._parameters import Managed, managed_of
from shoal.fsdp._unit import owner_of


@functools.cache
def install() -> None:
    earlier = sys.excepthook

    def explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if kind is RuntimeError and "mixed torch.Tensor and DTensor" in str(error) and (shard := _shard_at(trace)):
            error.args = (
                f"{error}\nshoal: {shard.names[0]} is only a shard here, outside the forward of its unit, "
                f"{owner_of(shard).name}. Call that module, or name the method that you call with "
                'register_fsdp_forward_method(module, "method"), or use shoal.summon_full_params.',
            )
        earlier(kind, error, trace)

    sys.excepthook = explain


def _shard_at(trace: TracebackType | None) -> Managed | None:
    """One of the innermost module that was running, unless a unit's forward had made it whole."""
    frames = [frame for frame, _ in traceback.walk_tb(trace)]
    modules = [owner for frame in frames if isinstance(owner := frame.f_locals.get("self"), nn.Module)]
    running = {frame.f_locals.get("unit") for frame in frames if frame.f_code is inspect.unwrap(run_forward).__code__}
    shards = (managed_of(parameter) for parameter in (modules[-1].parameters() if modules else ()))
    return next((shard for shard in shards if shard is not None and shard.owner not in running), None)
