"""Lightning's Trainer. A turn goes from the reading of one step's first batch to that of the next's.

Lightning's own resuming is not used, since it does not bring a loader back to the middle of an epoch.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from shoal.survival.frameworks.guard import Guard, marked_unfinished

_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter")


class _Fitting:
    def __init__(self, trainer: Any) -> None:
        self.guard, self._trainer, self._is_replaying = Guard(), trainer, False
        # What `self.log` had summed over the epoch, for the keys that it has not been given again.
        self._sums: dict[str, dict[str, Any]] = {}

    def _is_own(self, fetcher: Any) -> bool:
        return fetcher is self._trainer.fit_loop._data_fetcher and not self._is_replaying

    def iterate(self, stock: Callable[[Any], Any], fetcher: Any) -> Any:
        if self._is_own(fetcher):
            self.guard.position.begin(fetcher.combined_loader)
            self._sums = {}
        return stock(fetcher)

    def fetch(self, stock: Callable[[Any], Any], fetcher: Any) -> Any:
        return self.guard.position.fetch(lambda: stock(fetcher)) if self._is_own(fetcher) else stock(fetcher)

    def update_metrics(self, stock: Callable[..., None], results: Any, key: str, *args: Any) -> None:
        for name, value in self._sums.pop(key, {}).items():
            setattr(results[key], name, value.to(results[key].value.device))
        stock(key, *args)

    def advance(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        trainer, guard = self._trainer, self.guard
        if not guard.has_started:
            self._protect(fetcher)
        if guard.restored:
            self._go_back(guard.restored, fetcher)
        elif trainer.fit_loop.epoch_loop.batch_progress.current.ready % trainer.accumulate_grad_batches == 0:
            guard.next_turn()
        stock(fetcher)

    def _protect(self, fetcher: Any) -> None:
        trainer, model = self._trainer, self._trainer.lightning_module
        if type(fetcher).__name__ != "_PrefetchDataFetcher" or "DeepSpeed" in type(trainer.strategy).__name__:
            raise RuntimeError("shoal: SHOAL_PROTECT takes neither DeepSpeed nor a training_step with dataloader_iter")
        if trainer.reload_dataloaders_every_n_epochs:
            raise RuntimeError(
                "shoal: SHOAL_PROTECT cannot restore loaders that reload_dataloaders_every_n_epochs makes"
            )
        for kind in (kind.__name__ for each in trainer.callbacks for kind in type(each).__mro__):
            if kind in ("StochasticWeightAveraging", "ModelPruning"):
                raise RuntimeError(f"shoal: SHOAL_PROTECT cannot restore what {kind} replaces as the training goes on")
        self._kept = self._steppers()
        callbacks = {f"callback {index}": each for index, each in enumerate(trainer.callbacks)}
        metrics = {f"metric {name}": each for name, each in model.named_modules() if hasattr(each, "add_state")}
        stateful = {f"scheduler {index}": each.scheduler for index, each in enumerate(trainer.lr_scheduler_configs)}
        stateful |= callbacks | {"precision": trainer.precision_plugin, "data": trainer.datamodule}
        self.guard.start(
            model,
            trainer.optimizers,
            {"trainer": trainer, "module": model} | callbacks | metrics,
            {name: each for name, each in stateful.items() if each is not None},
            self._more,
            trainer.global_step,
        )

    def _steppers(self) -> list[Any]:
        return [*self._trainer.optimizers, *(each.scheduler for each in self._trainer.lr_scheduler_configs)]

    def _more(self) -> dict[str, Any]:
        if self._steppers() != self._kept:
            raise RuntimeError("shoal: an optimizer or scheduler has been replaced, which SHOAL_PROTECT cannot restore")
        loop, connector = self._trainer.fit_loop, self._trainer._logger_connector
        results = loop.epoch_loop._results
        sums = {
            key: {name: getattr(each, name) for name in each._defaults}
            for key, each in results.items()
            if each.is_tensor and each.meta.on_epoch and not each.has_reset
        }
        return {
            "loops": {key: value for key, value in loop.state_dict().items() if key != "state_dict"},
            "fetched": (loop._data_fetcher.fetched, loop._data_fetcher.done),
            "metrics": {name: getattr(connector, name) for name in _METRICS},
            "sums": self._sums | sums,
        }

    def _go_back(self, restored: dict[str, Any], fetcher: Any) -> None:
        loop, guard = self._trainer.fit_loop, self.guard
        guard.next_turn()
        loop.load_state_dict(restored["loops"])
        loop.restarting = False
        for each in _loops_in(loop):
            each.on_iteration_done()
        vars(self._trainer._logger_connector).update(restored["metrics"])
        for loader in fetcher.combined_loader.flattened:
            sys.modules[type(loop).__module__]._set_sampler_epoch(loader, loop.epoch_progress.current.processed)
        self._is_replaying = True
        guard.position.replay(fetcher.combined_loader, restored["position"], lambda: iter(fetcher))
        self._is_replaying, self._sums, guard.restored = False, restored["sums"], None
        fetcher.fetched, fetcher.done = restored["fetched"]


def _loops_in(loop: Any) -> Iterator[Any]:
    yield loop
    for part in vars(loop).values():
        if hasattr(part, "on_iteration_done"):
            yield from _loops_in(part)


def _save(stock: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
    with marked_unfinished(filepath):
        stock(filepath, *args, **kwargs)


def run(stock: Callable[..., Any], trainer: Any, model: Any, ckpt_path: Any = None, **kwargs: Any) -> Any:
    if trainer.state.fn != "fit":
        return stock(trainer, model, ckpt_path=ckpt_path, **kwargs)
    fitting, epochs = _Fitting(trainer), trainer.fit_loop.epoch_loop
    kind = sys.modules[type(epochs).__module__.rpartition(".")[0] + ".fetchers"]._PrefetchDataFetcher
    iterate, fetch, results = kind.__iter__, kind.__next__, epochs._results
    try:
        with (
            mock.patch.object(kind, "__iter__", lambda fetcher: fitting.iterate(iterate, fetcher)),
            mock.patch.object(kind, "__next__", lambda fetcher: fitting.fetch(fetch, fetcher)),
            mock.patch.object(epochs, "advance", functools.partial(fitting.advance, epochs.advance)),
            mock.patch.object(
                results, "update_metrics", functools.partial(fitting.update_metrics, results.update_metrics, results)
            ),
            mock.patch.object(trainer, "save_checkpoint", functools.partial(_save, trainer.save_checkpoint)),
        ):
            return stock(trainer, model, ckpt_path=fitting.guard.usable(ckpt_path), **kwargs)
    finally:
        fitting.guard.end()
