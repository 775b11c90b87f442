"""Makes Accelerate, and so Hugging Face's Trainer and TRL, keep a request for FSDP2 on CPUs.

By itself it drops the request and runs DDP. If the CPU was not asked for by name, it even runs each rank alone.
"""

import functools
import importlib.metadata
import inspect
import os
import warnings
from typing import Any

import torch

from shoal._imports import after_import

# From the first with FSDP2 up to, and not including, the next major version.
_VERSIONS = ((1, 6), (2, 0))


def install() -> None:
    after_import("accelerate.state", _adapt)


def _adapt(home: Any) -> None:
    make_state, choose_backend = home.AcceleratorState.__init__, home.PartialState._prepare_backend
    signature = inspect.signature(make_state)
    kinds = home.DistributedType

    @functools.wraps(choose_backend)
    def choose_cpus_if_nothing_else(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        backend, kind = choose_backend(self, cpu, *args, **kwargs)
        wanted = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        if wanted and kind == kinds.NO and not torch.accelerator.is_available():
            _check_version()
            return choose_backend(self, True, *args, **kwargs)
        return backend, kind

    @functools.wraps(make_state)
    def keep_plugin(self: Any, *args: Any, **kwargs: Any) -> None:
        make_state(self, *args, **kwargs)
        plugin = signature.bind(self, *args, **kwargs).arguments.get("fsdp_plugin")
        if plugin is None or self.distributed_type != kinds.MULTI_CPU:
            return
        _check_version()
        if plugin.fsdp_version != 2:
            warnings.warn(
                "shoal: Accelerate was asked for FSDP version 1, which does not run on CPUs, so it will run DDP. "
                "Set fsdp_version to 2 to shard the model.",
                stacklevel=2,
            )
            return
        if self._mixed_precision != "no":
            plugin.set_mixed_precision(self._mixed_precision)
        self.fsdp_plugin = plugin
        self.distributed_type = home.PartialState._shared_state["distributed_type"] = kinds.FSDP

    home.AcceleratorState.__init__, home.PartialState._prepare_backend = keep_plugin, choose_cpus_if_nothing_else


def _check_version() -> None:
    version = importlib.metadata.version("accelerate")
    if not _VERSIONS[0] <= tuple(int(part) for part in version.split(".")[:2]) < _VERSIONS[1]:
        raise RuntimeError(
            f"shoal: FSDP on CPUs needs Accelerate 1.6 or a later 1.x, and this is {version}, which would drop the "
            "request. Install such a version, or take fsdp out of SHOAL_REPLACE."
        )
