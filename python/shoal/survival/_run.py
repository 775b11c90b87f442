"""A model and its optimizers, whose last whole step outlives any process."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shoal import fsdp  # Before its parts under _torch, which import it back.
from shoal._backend import find_backend
from shoal._C import checkpoint as native_checkpoint
from shoal._C import survive as native
from shoal._torch import private
from shoal._torch.dtensors import local_of
from shoal._torch.shards.optimizers import has_foreign_post_hooks
from shoal.checkpoint import CheckpointError, PendingSave, _optimizer, _saving, _stores
from shoal.checkpoint._values import document
from shoal.survival._changes import Changes, settings_of
from shoal.survival._description import Describer, Restoring


def protect(
    model: nn.Module,
    optimizer: _optimizer.Optimizers,
    scheduler: Any = None,
    *,
    folder: str | os.PathLike[str] | None = None,
    redundancy: int = 0,
    name: str | None = None,
) -> "Run":
    """Restores the last whole step, if there is one. All ranks call it, inside a function that survives.

    It ends any earlier run.

    Args:
        model: May be on the meta device. If nothing is restored it stays there, so initialise it afterwards.
        optimizer: One or several. With `shoal.AdamW` on the CPU the state is not copied.
        scheduler: None, one or several, each with `step`, `state_dict` and `load_state_dict`.
        folder: The path or URL where `Run.save` writes, and no other job may. Its newest checkpoint is loaded if memory
            has nothing as new.
        redundancy: Above 0, every rank sends its state to another host once in this many steps.
        name: What a recovery finds the run's state in memory by. The default is the folder.
    """
    optimizers = _optimizer.listed(optimizer)
    if not optimizers:
        raise ValueError("shoal.protect needs an optimizer")
    schedulers = [] if scheduler is None else list(scheduler) if isinstance(scheduler, Sequence) else [scheduler]
    for each in schedulers:
        if not all(hasattr(each, name) for name in ("step", "state_dict", "load_state_dict")):
            raise TypeError(f"a scheduler needs step, state_dict and load_state_dict, unlike {type(each).__name__}")
        if isinstance(each, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise TypeError("ReduceLROnPlateau needs a metric, so step it yourself, and keep its state_dict() in extra")
    core = native.Protection(_own_group(), os.fsencode(_stores.location(folder or "")), redundancy, name)
    return Run(model, optimizers, schedulers, core)


def _own_group() -> Any:
    if not dist.is_initialized():
        return None
    world: Any = dist.group.WORLD
    backend = next(iter(private.backends_of(world).values()))
    options = getattr(getattr(backend, "wrapped_pg", backend), "options", None)
    group: Any = dist.new_group(backend="cpu:shoal", timeout=getattr(options, private.timeout.name, None))
    return find_backend(group)


class Run:
    """What `protect` returns. All ranks make the same calls."""

    def __init__(
        self,
        _model: nn.Module,
        _optimizers: list[torch.optim.Optimizer],
        _schedulers: list[Any],
        _core: native.Protection,
    ) -> None:
        self._model, self._optimizers, self._schedulers, self._core = _model, _optimizers, _schedulers, _core
        self._describer = Describer(_model, _optimizers)
        self._changes = Changes(_model, _optimizers)
        self._extra: dict[str, Any] = {}
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._restore()

    @property
    def steps_done(self) -> int:
        return self._core.steps_done

    @property
    def extra(self) -> dict[str, Any]:
        """What the last whole step was given."""
        return self._extra

    def step(self, extra: Mapping[str, Any] | None = None) -> None:
        """Steps the optimizers and schedulers and clears the gradients. After a fault all ranks have done so, or none.

        `extra` may hold what a checkpoint's does.
        """
        encoded, defers = _saving.extra_document({} if extra is None else extra), self._defers()

        def advance() -> native.Snapshot:
            snapshot = native.Snapshot(defers)
            for optimizer in self._optimizers:
                if defers and isinstance(optimizer, fsdp.AdamW):
                    optimizer._step_into(snapshot.defer)
                else:
                    optimizer.step()
            for scheduler in self._schedulers:
                scheduler.step()
            self._changes.note_step()
            return self._describe(snapshot, encoded) if self._core.is_recording else snapshot

        written = [local_of(tensor) for tensor, version in self._versions if private.version(tensor) != version]
        self._core.step(defers, written, advance)
        self._extra = dict(extra or {})
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        self._note_versions()

    def save(self, *, keep_last: int = 1, trainable_only: bool = False) -> None:
        """Adds a checkpoint of the last step to the folder, as `shoal.save` would. Call it before the next forward."""
        self._core.save(functools.partial(self._describe_for_save, trainable_only), keep_last, False)

    def async_save(self, *, keep_last: int = 1, trainable_only: bool = False) -> PendingSave:
        """As `save`, but returns once this rank's shards are copied."""
        return PendingSave(self._core.save(functools.partial(self._describe_for_save, trainable_only), keep_last, True))

    def _defers(self) -> bool:
        """A hook after the step would see the old weights."""
        is_fused = (type(each) is fsdp.AdamW and each._can_defer() for each in self._optimizers)
        return self._core.is_recording and all(is_fused) and not has_foreign_post_hooks(self._optimizers)

    def _values(self) -> dict[str, Any]:
        states = [scheduler.state_dict() for scheduler in self._schedulers]
        return {"schedulers": states, "scheduler kinds": self._scheduler_kinds(), "changes": self._changes.values()}

    def _scheduler_kinds(self) -> list[str]:
        return [type(scheduler).__name__ for scheduler in self._schedulers]

    def _describe(self, snapshot: native.Snapshot, extra: native_checkpoint.Document) -> native.Snapshot:
        self._describer.describe(snapshot, extra, self._values())
        return snapshot

    def _describe_for_save(self, trainable_only: bool) -> native_checkpoint.JobState:
        own = {native.DOCUMENT: document(self._values(), "the scheduler's state")}
        return _saving.describe(self._model, self._optimizers, self._extra, trainable_only, own)

    def _note_versions(self) -> None:
        tensors = (tensor for each in self._describer.parameters() for tensor in (each, local_of(each)))
        self._versions = [(tensor, private.version(tensor)) for tensor in tensors]

    def _restore(self) -> None:
        restoring = Restoring(self._model, self._optimizers, self._changes)
        given = settings_of(self._optimizers, self._schedulers)
        if not self._core.restore(restoring.steps(), self._defers()):
            return
        self._extra = restoring.extra
        # A checkpoint from shoal.save usually has these two in its extra.
        states = restoring.values.get("schedulers", [self._extra["scheduler"]] if "scheduler" in self._extra else [])
        if self._schedulers and len(states) != len(self._schedulers):
            raise CheckpointError(
                f"the restored state has {len(states)} schedulers, but protect was given {len(self._schedulers)}"
            )
        for saved, own in zip(restoring.values.get("scheduler kinds", ()), self._scheduler_kinds(), strict=False):
            if saved != own:
                raise CheckpointError(
                    f"the restored state is that of a {saved}, but protect was given a {own}. To change the schedule, "
                    "load the checkpoint with shoal.load, and protect the run with another folder"
                )
        for scheduler, state in zip(self._schedulers, states, strict=False):
            scheduler.load_state_dict(state)
        steps = self._extra.get("step")
        self._core.resume(
            steps if isinstance(steps, int) else None,
            given,
            settings_of(self._optimizers, self._schedulers),
            lambda: self._describe(native.Snapshot(self._defers()), _saving.extra_document(self._extra)),
        )
        self._note_versions()
