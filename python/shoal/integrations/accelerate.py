"""Makes Accelerate, and so Hugging Face's Trainer and TRL, keep a request for FSDP2 on CPUs.

By itself it drops the request and runs DDP. If the CPU was not asked for by name, it even runs each rank alone.
"""

import importlib.metadata
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from shoal._torch import patches

# From the first with FSDP2 up to, and not including, the next major version.
_VERSIONS = ((1, 6), (2, 0))


def install() -> None:
    patches.when_imported(patches.ACCELERATE, lambda: patches.wrap(patches.ACCELERATE, _keep_plugin, _choose_backend))


def _choose_backend(stock: Callable[..., Any], state: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
    """The CPUs, if there is nothing else."""
    backend, kind = stock(state, cpu, *args, **kwargs)
    wanted = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    if wanted and kind == type(kind).NO and not torch.accelerator.is_available():
        _check_version()
        return stock(state, True, *args, **kwargs)
    return backend, kind


def _keep_plugin(stock: Callable[..., None], state: Any, *args: Any, **kwargs: Any) -> None:
    stock(state, *args, **kwargs)
    home = sys.modules["accelerate.state"]
    plugin = inspect.signature(stock).bind(state, *args, **kwargs).arguments.get("fsdp_plugin")
    if plugin is None or state.distributed_type != home.DistributedType.MULTI_CPU:
        return
    _check_version()
    if plugin.fsdp_version != 2:
        warnings.warn(
            "shoal: Accelerate was asked for FSDP version 1, which does not run on CPUs, so it will run DDP. "
            "Set fsdp_version to 2 to shard the model.",
            stacklevel=3,
        )
        return
    if state._mixed_precision != "no":
        plugin.set_mixed_precision(state._mixed_precision)
    state.fsdp_plugin = plugin
    state.distributed_type = home.PartialState._shared_state["distributed_type"] = home.DistributedType.FSDP


def _check_version() -> None:
    version = importlib.metadata.version("accelerate")
    if not _VERSIONS[0] <= tuple(int(part) for part in version.split(".")[:2]) < _VERSIONS[1]:
        raise RuntimeError(
            f"shoal: FSDP on CPUs needs Accelerate 1.6 or a later 1.x, and this is {version}, which would drop the "
            "request. Install such a version, or take fsdp out of SHOAL_REPLACE."
        )
