"""Shoal: a torch.distributed backend, fully sharded training and checkpoints."""

import importlib
from typing import TYPE_CHECKING, Any

# Importing torch may import parts of this package, and they must not find the check half done.
import torch  # noqa: F401

from shoal._torch import version as _version  # noqa: F401

# isort: split
from shoal import _backend, _protect, _replace
from shoal._backend import describe, label, split_group
from shoal._build import VERSION as __version__
from shoal._C import AbortedError, MismatchError, Options, PeerLostError, TimedOutError
from shoal._record_streams import avoid_record_streams
from shoal._replace import replace
from shoal._torch import followers as _followers  # noqa: F401
from shoal._torch import optimizers as _optimizers
from shoal._torch import private as _private

if TYPE_CHECKING:
    from shoal.checkpoint import CheckpointError, PendingSave, async_save, export, load, load_pretrained, save
    from shoal.fsdp import (
        AdamW,
        CPUOffloadPolicy,
        FSDPModule,
        GradScaler,
        MixedPrecisionPolicy,
        OffloadPolicy,
        backward_and_step,
        fully_shard,
        materialize,
        microbatches,
        register_fsdp_forward_method,
        replicate,
        statistics,
        summon_full_params,
        time_summary,
    )
    from shoal.survival import Run, protect, survive

__all__ = [
    "AbortedError",
    "AdamW",
    "CPUOffloadPolicy",
    "CheckpointError",
    "FSDPModule",
    "GradScaler",
    "MismatchError",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "Options",
    "PeerLostError",
    "PendingSave",
    "Run",
    "TimedOutError",
    "__version__",
    "async_save",
    "avoid_record_streams",
    "backward_and_step",
    "describe",
    "export",
    "fully_shard",
    "label",
    "load",
    "load_pretrained",
    "materialize",
    "microbatches",
    "protect",
    "register_fsdp_forward_method",
    "replace",
    "replicate",
    "save",
    "split_group",
    "statistics",
    "summon_full_params",
    "survive",
    "time_summary",
]

_private.check()
_optimizers.watch_new()
_backend.register()
_replace.follow_environment()
_protect.follow_environment()

_CHECKPOINT_NAMES = ("CheckpointError", "PendingSave", "async_save", "export", "load", "load_pretrained", "save")
_SURVIVAL_NAMES = ("Run", "protect", "survive")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Loads the upper layers on first use: they import DTensor, which users of the backend alone do not need."""
        if name in ("checkpoint", "fsdp"):
            return importlib.import_module(f"shoal.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'shoal' has no attribute '{name}'")
        layer = "checkpoint" if name in _CHECKPOINT_NAMES else "survival" if name in _SURVIVAL_NAMES else "fsdp"
        globals()[name] = getattr(importlib.import_module(f"shoal.{layer}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
