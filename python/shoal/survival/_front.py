"""How a run reaches a program's objects in Python. See `Front` and `Loop` in C++, which decide."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shoal._C import checkpoint as native_checkpoint
from shoal._C import survive as native
from shoal._torch import private
from shoal._torch.dtensors import make_dtensor, placed_like
from shoal.checkpoint import CheckpointError, _generators, _model, _saving
from shoal.checkpoint._values import decoder, document
from shoal.fsdp._unit import units_in
from shoal.survival._changes import Changes, settings_of
from shoal.survival._description import Describer, Restoring
from shoal.survival._forwards import ForwardWatch
from shoal.survival._loaders import Loaders
from shoal.survival._objects import Objects, access_to, assigned, fresh
from shoal.survival._steps import Strays, steps_seen


class Front(native.Front):
    loop: native.Loop

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], schedulers: Sequence[Any], state: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self._model, self._optimizers, self._schedulers = model, optimizers, schedulers
        self._objects = Objects(state)
        self._kept = [*optimizers, *schedulers, *state.values()]
        steps_seen().forget()
        self._describer = Describer(model, optimizers)
        self._changes = Changes(model, optimizers)
        self._forwards = ForwardWatch(model, self.before_forward, self._before_reading)
        self._strays: Strays | None = None
        self._loaders: Loaders | None = None

        self._units = units_in(model)
        self._items: list[_model.ModelTensor] = []
        self._next_extra: Mapping[str, Any] | None = None
        self.extra: dict[str, Any] = {}
        # What cannot be kept is refused now.
        document(self._values(), "the scheduler's state")
        self._objects.documents()

    def watch_surroundings(self) -> None:
        """For what the program has not given."""
        self._strays, self._loaders = Strays(self._optimizers, self._kept, self._model), Loaders(self._kept)

    def _before_reading(self, what: str) -> None:
        self.loop.note_use(what)

    def before_forward(self, trains: bool, inputs: list[torch.Tensor]) -> None:
        self.loop.before_forward(self, trains, inputs)

    def report_forwards(self, reports: bool) -> None:
        self._forwards.arm(self._changes.evaluating) if reports else self._forwards.disarm()

    def prepare_step(self, extra: Mapping[str, Any] | None) -> None:
        """Refuses before anything changes."""
        if any(isinstance(each, torch.optim.lr_scheduler.ReduceLROnPlateau) for each in self._schedulers):
            raise TypeError("ReduceLROnPlateau needs a metric, so step it yourself, in a turn of run.steps")
        self._next_extra = extra
        if extra is not None:
            _saving.extra_document(extra)

    def step(self) -> None:
        for each in (*self._optimizers, *self._schedulers):
            each.step()
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        self._changes.note_step()
        if self._next_extra is not None and self._next_extra is not self.extra:
            self.extra = fresh(dict(self._next_extra))

    def count_steps(self) -> int:
        return steps_seen().count

    def expect_loop(self) -> None:
        if self._loaders:
            self._loaders.is_loop_due = True

    def before_loop(self, limit: int) -> None:
        if self._strays and self._loaders:
            self._strays.refuse_moved()
            self._loaders.begin_loop(is_new=limit != self.loop.limit)

    def begin_turn(self) -> None:
        if self._loaders:
            self._loaders.is_in_turn = True

    def end_loop(self, *, counts_last_turn: bool) -> None:
        if self._loaders:
            self._loaders.end_loop(counts_last_turn=counts_last_turn)

    def end_turn(self) -> None:
        if self._strays and self._loaders:
            self._strays.refuse_moved()
            self._loaders.end_turn()
        steps_seen().refuse_others(self._model, self._kept)

    def settings(self) -> dict[str, str]:
        return settings_of(self._optimizers, self._schedulers)

    def step_in_extra(self) -> int | None:
        return step if isinstance(step := self.extra.get("step"), int) else None

    def describe(self) -> native.Snapshot:
        self._changes.note_step()
        snapshot = self._describer.describe(self._documents(), self._values())
        self._items = self._describer.items
        return snapshot

    def describe_for_save(self, trainable_only: bool, is_after_turn: bool) -> native_checkpoint.JobState:
        if is_after_turn:
            self._changes.note_step()
        own = {native.DOCUMENT: document(self._values(), "the scheduler's state")} | self._objects.documents()
        self._items = _model.model_tensors(_model.unwrap(self._model))
        return _saving.describe(self._model, self._optimizers, self.extra, trainable_only, own)

    def _values(self) -> dict[str, Any]:
        states = [scheduler.state_dict() for scheduler in self._schedulers]
        values = {"schedulers": states, "scheduler kinds": self._scheduler_kinds(), "changes": self._changes.values()}
        return values | ({"loaders": self._loaders.values()} if self._loaders else {})

    def _scheduler_kinds(self) -> list[str]:
        return [type(scheduler).__name__ for scheduler in self._schedulers]

    def steps_to_load(self) -> native_checkpoint.LoadSteps:
        return Restoring(
            self._model, self._optimizers, self._changes, self._objects, self._accept, self._install
        ).steps()

    def _accept(self, values: dict[str, Any], loaded: native_checkpoint.Loaded) -> None:
        if self._loaders:
            self._loaders.accept(values.get(native.DOCUMENT, {}).get("loaders", {}), loaded.has_same_ranks)

    def _install(self, restoring: Restoring) -> None:
        extra, values = restoring.extra, restoring.values
        # A checkpoint from shoal.save usually has it in its extra.
        states = values.get("schedulers", [extra["scheduler"]] if "scheduler" in extra else [])
        if self._schedulers and len(states) != len(self._schedulers):
            raise CheckpointError(
                f"the restored state has {len(states)} schedulers, but protect was given {len(self._schedulers)}"
            )
        for saved, own in zip(values.get("scheduler kinds", ()), self._scheduler_kinds(), strict=False):
            if saved != own:
                raise CheckpointError(
                    f"the restored state is that of a {saved}, but protect was given a {own}. To change the schedule, "
                    "load the checkpoint with shoal.load, and protect the run with another folder"
                )
        self._restored = extra, states, self._changes.hold()
        self.reinstall(True)
        for optimizer in self._optimizers:
            # Or a scheduler that is stepped between two loops would warn.
            setattr(optimizer, private.STEPPED_MARK, True)

    def reinstall(self, with_objects: bool) -> None:
        extra, states, put_back_changes = self._restored
        assigned(self.extra, extra)
        for scheduler, state in zip(self._schedulers, states, strict=False):
            scheduler.load_state_dict(fresh(state, clones=True))
        put_back_changes()
        if with_objects:
            self._objects.install()

    def forget_load(self) -> None:
        if self._loaders:
            self._loaders.catch_up()
        del self._restored
        self._objects.forget_load()

    def gradients(self) -> dict[str, torch.Tensor]:
        own = ((item, item.tensor.grad) for item in self._items if item.inner is None and item.tensor.is_leaf)
        return {item.name: placed_like(gradient, item.tensor) for item, gradient in own if gradient is not None}

    def set_gradients(self, gradients: dict[str, torch.Tensor]) -> None:
        for item in _model.model_tensors(_model.unwrap(self._model)):
            gradient, parameter = gradients.get(item.name), item.tensor
            if gradient is not None and isinstance(parameter, DTensor):
                gradient = make_dtensor(gradient, private.spec(parameter))
            if item.is_parameter:
                parameter.grad = gradient

    def has_unsynced_gradients(self) -> bool:
        return any(unit.core.has_unsynced_gradients() for unit in self._units)

    def _documents(self) -> dict[str, native_checkpoint.Document]:
        return _generators.documents() | {"extra": _saving.extra_document(self.extra)} | self._objects.documents()

    def positions(self, all_kinds: bool) -> dict[str, native_checkpoint.Document]:
        if not all_kinds:
            states = {name: access_to(name, each).get() for name, each in self._objects.generators().items()}
            return _generators.documents() | {native.OWN_GENERATORS: document(states, "a generator")}
        buffers = self._changes.plain_buffers().items()
        return self._documents() | {
            native.BUFFER_PREFIX + name: native_checkpoint.Document("{}", [each]) for name, each in buffers
        }

    def set_positions(self, positions: dict[str, native_checkpoint.Document]) -> None:
        values = {name: decoder(saved.tensors)(saved.text) for name, saved in positions.items()}
        for name, saved in positions.items():
            if name.startswith(native.BUFFER_PREFIX):
                self._changes.set_buffer(name.removeprefix(native.BUFFER_PREFIX), saved.tensors[0])
        _generators.install(values, {})
        self._objects.load(values)
        for name, generator in self._objects.generators().items():
            if name in values.get(native.OWN_GENERATORS, ()):
                access_to(name, generator).set(values[native.OWN_GENERATORS][name])
