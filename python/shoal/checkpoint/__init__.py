"""Atomic, verified checkpoints that load at any world size, and Hugging Face weights in and out.

All ranks of `group`, by default the world, call these together, with one path on a file system that they share, or
one URL that fsspec knows. When one rank fails, all raise. Without a process group they work alone.
"""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shoal._C import checkpoint as _native
from shoal._torch import private
from shoal.checkpoint import _exit, _loading, _pretrained, _saving, _stores
from shoal.checkpoint._errors import CheckpointError
from shoal.checkpoint._optimizer import Optimizers as _Optimizers
from shoal.checkpoint._pretrained import PretrainedReport

__all__ = [
    "CheckpointError",
    "PendingSave",
    "PretrainedReport",
    "async_save",
    "export",
    "load",
    "load_pretrained",
    "save",
]

_Path = str | os.PathLike[str]

_native.set_store_opener(_stores.Store)
_exit.install()


class PendingSave:
    """A save in the background. It completes whether or not anyone waits, and the next save or load waits for it.

    If it fails and no call has raised its error, the process exits with 1.
    """

    def __init__(self, _waiter: _native.Waiter) -> None:
        self._waiter = _waiter

    def wait(self) -> None:
        """Returns once the checkpoint is durable, or raises. All ranks must call it, or none."""
        self._waiter.wait()


def save(
    path: _Path,
    model: nn.Module,
    optimizer: _Optimizers = None,
    extra: Mapping[str, Any] | None = None,
    *,
    keep_last: int = 1,
    trainable_only: bool = False,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Adds a checkpoint to the folder `path`, durably. If this raises or is killed, the earlier one remains.

    It holds what the state dicts of the model and of one optimizer or several would, each rank's random-number states
    and `extra`. The newest `keep_last` checkpoints stay in the folder. With `trainable_only`, frozen parameters are
    left out, and a load needs a model that already has them.
    """
    describe = functools.partial(_saving.describe, model, optimizer, extra, trainable_only)
    _native.save(_ranks(group), _stores.location(path), describe, keep_last)


def async_save(
    path: _Path,
    model: nn.Module,
    optimizer: _Optimizers = None,
    extra: Mapping[str, Any] | None = None,
    *,
    keep_last: int = 1,
    trainable_only: bool = False,
    group: dist.ProcessGroup | None = None,
) -> PendingSave:
    """As `save`, but returns once this rank's shards are copied."""
    describe = functools.partial(_saving.describe, model, optimizer, extra, trainable_only)
    return PendingSave(_native.start_save(_ranks(group), _stores.location(path), describe, keep_last))


def load(
    path: _Path,
    model: nn.Module,
    optimizer: _Optimizers = None,
    *,
    take_first_copy: bool = False,
    group: dist.ProcessGroup | None = None,
) -> dict[str, Any]:
    """Loads the newest checkpoint in `path`, however it was sharded, and returns its `extra`.

    Everything is verified before anything is changed. Gradients are dropped, and the random-number states are restored
    only with an optimizer. Raises FileNotFoundError only if there is no checkpoint at all. `path` may also be a folder
    of torch.distributed.checkpoint.

    If ranks saved the same shard with different values, a load into another layout is an error. With `take_first_copy`
    it takes the lowest ranks' values.
    """
    ranks, folder = _ranks(group), _stores.location(path)
    if _native.holds_torch_checkpoint(ranks, folder):
        from shoal.checkpoint import _torch_format  # torch's reader takes a while to import.

        return _torch_format.load(ranks, folder, model, optimizer)
    loading = _loading.CheckpointLoading(model, optimizer)
    steps = loading.steps()
    steps.takes_first_copy = take_first_copy
    _native.load(ranks, folder, steps)
    return loading.extra


def load_pretrained(
    path: _Path, model: nn.Module, *, initialize_missing: bool = False, group: dist.ProcessGroup | None = None
) -> PretrainedReport:
    """Gives the model the weights that `from_pretrained` would. Each rank reads only its shards.

    Args:
        path: A folder that `save_pretrained` wrote, a safetensors file, an index, or a model's name on the Hub.
        model: May be sharded, and on the meta device.
        initialize_missing: Initialise what the files lack, and a head that they hold in another size. Otherwise these
            are errors.

    Returns:
        A list of the files' tensors that the model has no place for, whose `initialized` lists the converse.
    """
    return _pretrained.load(_ranks(group), path, model, initialize_missing)


def export(
    path: _Path,
    folder: _Path,
    *,
    overwrite: bool = False,
    max_shard_size: int | str | None = None,
    rank: int | None = None,
) -> None:
    """Streams a checkpoint's whole weights to `folder`, as `save_pretrained` writes a Hugging Face model or an adapter.

    Weights above `max_shard_size`, in bytes or such as "5GB", go into parts with an index. The default is 50 GB.
    Tensors that differed between the ranks that saved are an error, unless `rank` says whose values to take. This is
    not a collective: call it on one rank, or with no job at all.
    """
    size = _bytes_in(max_shard_size) if isinstance(max_shard_size, str) else max_shard_size
    _native.export(_stores.location(path), _stores.location(folder), overwrite, size, rank)


def _bytes_in(size: str) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([KMGT])(I?)B\s*", size.upper())
    if match is None:
        raise ValueError(f"max_shard_size must be a number of bytes, or such as '5GB' or '512MiB', not {size!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2]) + 1))


def _ranks(group: dist.ProcessGroup | None) -> _native.Ranks:
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    if group is None:
        return _native.Ranks()
    kinds = [device.type for device in private.device_types(group)]
    device = torch.device("cpu") if "cpu" in kinds else torch.device(kinds[0], torch.accelerator.current_device_index())
    return _native.Ranks(private.get_backend(group)(device), device)
