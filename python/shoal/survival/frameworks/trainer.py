"""Hugging Face's Trainer, and so TRL's. A turn goes from one reading of a step's batches to the next."""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from shoal.survival.frameworks.guard import Guard, marked_unfinished


class _Batches:
    def __init__(self, guard: Guard, batches: Iterator[Any]) -> None:
        self._guard, self._batches = guard, batches

    def __next__(self) -> Any:
        return self._guard.position.fetch(self._batches.__next__)


class _Training:
    """Stands in for some of one trainer's methods, for one call of `train`."""

    def __init__(self, trainer: Any) -> None:
        self.guard, self._trainer = Guard(), trainer
        self._stock = {name: getattr(trainer, name) for name in self.methods()}
        self._begin_epoch = trainer.callback_handler.on_epoch_begin
        # Where the program's own checkpoint, if any, has it start: the epoch, and the batches to skip in that.
        self._start = (0, 0)
        self._place: dict[str, int] = {}
        self._loader: Any = None
        self._batches: Iterator[Any] | None = None

    @staticmethod
    def methods() -> tuple[str, ...]:
        return "_init_training_state", "_run_epoch", "get_batch_samples", "_save_checkpoint"

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Memory may be an epoch behind a checkpoint that its last try saved, so all epochs are to come here."""
        self._start = self._stock["_init_training_state"](*args, **kwargs)
        return 0, 0

    def _protect(self) -> None:
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:
            raise RuntimeError("shoal: SHOAL_PROTECT cannot reach DeepSpeed's state. Use FSDP or DDP, or unset it")
        owners = {"trainer": trainer, "state": trainer.state, "control": trainer.control}
        owners |= {f"callback {index}": each for index, each in enumerate(trainer.callback_handler.callbacks)}
        stateful = {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        self.guard.start(
            trainer.model,
            [getattr(trainer.optimizer, "optimizer", trainer.optimizer)],
            owners,
            {name: each for name, each in stateful.items() if each is not None},
            lambda: dict(self._place),
            trainer.state.global_step,
            whole=("state", "control"),
        )

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, resume_from_checkpoint: Any, **others: Any) -> None:
        trainer, home = self._trainer, sys.modules["transformers.trainer"]
        if not self.guard.has_started:
            self._protect()
        restored = self.guard.restored
        if epoch < (restored["epoch"] if restored else self._start[0]):
            return
        self._loader, self._batches = train_dataloader, None
        stock = functools.partial(self._stock["_run_epoch"], epoch=epoch, train_dataloader=train_dataloader)
        if not restored:
            self._place = {"epoch": epoch, "skipped": self._start[1] * (epoch == self._start[0])}
            trainer.control = self._begin_epoch(trainer.args, trainer.state, trainer.control)
            others |= {"epochs_trained": self._start[0], "steps_trained_in_current_epoch": self._start[1]}
            stock(resume_from_checkpoint=resume_from_checkpoint, **others)
            return
        # The trainer counts as if it resumed, but skips only what it did before. The replay reads the rest.
        self._place = {"epoch": epoch, "skipped": (skipped := restored["skipped"])}
        others |= {"epochs_trained": epoch, "steps_trained_in_current_epoch": skipped + restored["position"]["count"]}
        skip = home.skip_first_batches
        with (
            mock.patch.object(
                home, "skip_first_batches", lambda loader, _: skip(loader, skipped) if skipped else loader
            ),
            mock.patch.object(trainer, "_load_rng_state", lambda _: None),
            mock.patch.object(trainer.args, "ignore_data_skip", new=False),
        ):
            stock(resume_from_checkpoint="memory", **others)

    def get_batch_samples(self, batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """Accelerate's iterators do nothing until their first batch."""
        guard = self.guard
        if self._batches is None and not guard.restored:
            guard.position.begin(self._loader)
        self._batches = batches
        guard.next_turn()
        if guard.restored:
            guard.position.replay(self._loader, guard.restored["position"], lambda: batches)
            guard.restored = None
        return self._stock["get_batch_samples"](_Batches(guard, batches), *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        trainer = self._trainer
        with marked_unfinished(Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")):
            self._stock["_save_checkpoint"](model, trial)


def train(
    stock: Callable[..., Any], trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if not all(hasattr(trainer, name) for name in _Training.methods()):
        raise RuntimeError(
            f"shoal: SHOAL_PROTECT does not know transformers {sys.modules['transformers'].__version__}. "
            "Install 5.24 or a later 5.x, or unset it"
        )
    training, home = _Training(trainer), sys.modules["transformers.trainer"]
    if resume_from_checkpoint is True:
        resume_from_checkpoint = home.get_last_checkpoint(trainer.args.output_dir) or True
    try:
        with (
            mock.patch.multiple(trainer, **{name: getattr(training, name) for name in training.methods()}),
            mock.patch.object(trainer.callback_handler, "on_epoch_begin", lambda _, __, control: control),
        ):
            return stock(trainer, training.guard.usable(resume_from_checkpoint), *args, **kwargs)
    finally:
        training.guard.end()
