"""Atomic, verified checkpoints that load at any world size, and Hugging Face weights in and out.

All ranks of `group`, by default the world, call these together, with one path on a file system that they share. When
one rank fails, all raise. Without a process group they work alone.
"""

import os
import random
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from shoal._C import checkpoint as _native
from shoal.checkpoint import _model, _optimizer, _values

__all__ = ["CheckpointError", "PendingSave", "async_save", "export", "load", "load_pretrained", "save"]

_Path = str | os.PathLike[str]
_Optimizers = Optimizer | Sequence[Optimizer] | None


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, is damaged, or does not fit the model. The process group stays usable."""


class PendingSave:
    """A save in the background. It completes whether or not anyone waits, and the next save or load waits for it."""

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
    group: dist.ProcessGroup | None = None,
) -> None:
    """Adds a checkpoint to the folder `path`, durably. If this raises or is killed, the earlier one remains.

    It holds the parameters, the buffers, one optimizer or several, each rank's random-number states and `extra`. The
    newest `keep_last` checkpoints stay in the folder.
    """
    _native.save(_ranks(group), os.fsencode(path), lambda: _describe(model, optimizer, extra), keep_last)


def async_save(
    path: _Path,
    model: nn.Module,
    optimizer: _Optimizers = None,
    extra: Mapping[str, Any] | None = None,
    *,
    keep_last: int = 1,
    group: dist.ProcessGroup | None = None,
) -> PendingSave:
    """As `save`, but returns once this rank's shards are copied."""
    return PendingSave(
        _native.start_save(_ranks(group), os.fsencode(path), lambda: _describe(model, optimizer, extra), keep_last)
    )


def load(
    path: _Path, model: nn.Module, optimizer: _Optimizers = None, *, group: dist.ProcessGroup | None = None
) -> dict[str, Any]:
    """Loads the newest checkpoint in `path`, however it was sharded, and returns its `extra`.

    Everything is verified before anything is changed. Raises FileNotFoundError only if there is no checkpoint at all.
    """
    loading = _Loading(model, optimizer)
    _native.load(_ranks(group), os.fsencode(path), loading.describe, loading.allocate, loading.accept, loading.install)
    return loading.extra


def load_pretrained(path: _Path, model: nn.Module, *, group: dist.ProcessGroup | None = None) -> list[str]:
    """Loads Hugging Face weights: a safetensors file, an index, or a folder with either.

    Each rank reads only its shards, and the model may be on the meta device. Every one of its tensors must be in the
    files. Returns the names of those in the files that it has no place for, and warns of them.
    """
    loading = _Loading(model, None)
    inner = _model.unwrap(model)
    prefix = f"{base}." if (base := getattr(inner, "base_model_prefix", "")) else ""
    unused = _native.load_weights(_ranks(group), os.fsencode(path), prefix, loading.describe, loading.allocate)
    obsolete = getattr(inner, "_keys_to_ignore_on_load_unexpected", None) or ()
    unused = [name for name in unused if not any(re.search(pattern, name) for pattern in obsolete)]
    if unused:
        warnings.warn(f"the model has no place for {len(unused)} tensors of {path}, such as {unused[0]}", stacklevel=2)
    return unused


def export(path: _Path, folder: _Path, *, overwrite: bool = False) -> None:
    """Streams a checkpoint's whole weights to `folder`/model.safetensors, beside a Hugging Face model's config.json.

    This is not a collective: call it on one rank, or with no job at all.
    """
    _native.export(os.fsencode(path), os.fsencode(folder), overwrite)


def _ranks(group: dist.ProcessGroup | None) -> _native.Ranks:
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    if group is None:
        return _native.Ranks()
    kinds = [device.type for device in group._device_types]
    device = torch.device("cpu") if "cpu" in kinds else torch.device(kinds[0], torch.accelerator.current_device_index())
    return _native.Ranks(group._get_backend(device), device)


def _listed(optimizer: _Optimizers) -> list[Optimizer]:
    optimizers = [] if optimizer is None else list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    for one in optimizers:
        if not isinstance(one, Optimizer):
            raise TypeError(f"the optimizer must be a torch.optim.Optimizer, not a {type(one).__name__}")
    return optimizers


def _document(value: Any, name: str) -> _native.Document:
    tensors: list[torch.Tensor] = []
    text = _values.encode(value, tensors, name)
    return _native.Document(text, tensors)


def _describe(model: nn.Module, optimizer: _Optimizers, extra: Mapping[str, Any] | None) -> _native.JobState:
    model = _model.unwrap(model)
    held = _model.held_tensors(model)
    generators = {"random": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        generators["numpy"] = numpy.random.get_state(legacy=False)
    documents = {"random/python": _document(generators, "the random state")}
    if extra is not None:
        if not isinstance(extra, Mapping):
            raise TypeError(f"extra must be a dict, not a {type(extra).__name__}")
        documents["extra"] = _document(dict(extra), "extra")
    if modules := {name: module.get_extra_state() for name, module in _model.stateful_modules(model).items()}:
        documents["modules"] = _document(modules, "get_extra_state")
    if config := _model.pretrained_config(model, held):
        documents["config"] = _native.Document(config, [])
    optimizers = [_optimizer.describe(one, held, with_values=True) for one in _listed(optimizer)]
    return _native.JobState([item.describe() for item in held], optimizers, documents, _model.accelerator_of(held))


class _Loading:
    """The steps that the C++ side calls back, in this order. Only the last changes more than the meta device."""

    def __init__(self, model: nn.Module, optimizer: _Optimizers) -> None:
        self._model, self._optimizer = model, optimizer
        self._held: list[_model.Held] = []
        self._installers: list[Callable[[], None]] = []
        self._values: dict[str, Any] = {}

    @property
    def extra(self) -> dict[str, Any]:
        return dict(self._values.get("extra", {}))

    def describe(self) -> _native.JobState:
        self._model = _model.unwrap(self._model)
        self._held = held = _model.held_tensors(self._model)
        optimizers = [_optimizer.describe(one, held, with_values=False) for one in _listed(self._optimizer)]
        wanted = dict.fromkeys(("extra", "modules", "random/python"), _native.Document("", []))
        return _native.JobState([item.describe() for item in held], optimizers, wanted, _model.accelerator_of(held))

    def allocate(self) -> None:
        _model.allocate(self._model)

    def accept(self, loaded: _native.Loaded) -> None:
        self._values = {name: _values.decode(saved.text, saved.tensors) for name, saved in loaded.documents.items()}
        if missing := _model.stateful_modules(self._model).keys() - self._values.get("modules", {}).keys():
            raise CheckpointError(f"the checkpoint has no extra state for the module {min(missing)!r}")
        pairs = zip(_listed(self._optimizer), loaded.optimizers, strict=True)
        self._installers = [_optimizer.prepare(optimizer, state, self._held) for optimizer, state in pairs]

    def install(self) -> None:
        for install in self._installers:
            install()
        for name, module in _model.stateful_modules(self._model).items():
            module.set_extra_state(self._values["modules"][name])
        generators = self._values.get("random/python", {})
        if "random" in generators:
            random.setstate(generators["random"])
        if "numpy" in generators:
            import numpy

            numpy.random.set_state(generators["numpy"])
