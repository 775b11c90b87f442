"""Describes a job after each step, and loads it back. Most steps change no tensor's identity, and cost little."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shoal._C import checkpoint as native
from shoal._C import survive as native_survive
from shoal._torch import private
from shoal._torch.dtensors import local_of
from shoal.checkpoint import _loading, _model, _optimizer, _overrides, _saving
from shoal.checkpoint._values import decoder, document
from shoal.survival._changes import Changes
from shoal.survival._objects import Objects, assigned


def _settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [_optimizer.settings_in(group) for group in optimizer.param_groups]


class Describer:
    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model, self._optimizers = _model.unwrap(model), optimizers
        self.items: list[_model.ModelTensor] = []
        self._documents: dict[str, native.Document] = {}
        # Everything that the last full description refers to, or None if it does not keep.
        self._members: list[Any] | None = None
        self._tables: list[dict[Any, Any]] = []
        self._layout: list[Any] = []
        # Of this rank's part of each tensor among them. They stay behind if that is given other data.
        self._aliases: list[torch.Tensor] = []
        self._first_names = self._parameter_names()

    def _parameter_names(self) -> set[str]:
        modules = _model.named_modules(self._model)
        tables = ((prefix, private.parameters(module)) for prefix, module in modules)
        return {prefix + key for prefix, table in tables for key, each in table.items() if each is not None}

    def _check_names(self) -> None:
        if changed := self._parameter_names() ^ self._first_names:
            raise RuntimeError(
                f"shoal: the parameter {min(changed)} has been added or removed since protect, so a recovery could not "
                "load this state into the model that it builds. Call protect again after such a change"
            )

    def describe(self, more: dict[str, native.Document], values: dict[str, Any]) -> native_survive.Snapshot:
        """`values` are the run's own."""
        tensors, optimizers = [], []
        if is_new := not self._is_unchanged():
            self._check_names()
            items = self.items = _model.model_tensors(self._model)
            self._documents = _saving.model_documents(self._model, self._optimizers, items)[0]
            self._members = None
            if keeps := self._keeps():
                self._tables = [
                    t
                    for m in self._model.modules()
                    for t in (private.parameters(m), private.buffers(m), private.children(m))
                ]
                self._members, self._layout, owns = self._survey()
                self._aliases = [own.detach() for own in owns]
            tensors = [item.describe() for item in items]
            optimizers = [_optimizer.describe(one, items, with_values=True, live=keeps) for one in self._optimizers]
        if self._members is not None:
            values = values | {"settings": [_settings_of(one) for one in self._optimizers]}
        documents = self._documents | more | {native_survive.DOCUMENT: document(values, "the run's state")}
        state = native.JobState(tensors, optimizers, documents, _model.accelerator_of(self.items[:1]))
        return native_survive.Snapshot(state, is_new)

    def _keeps(self) -> bool:
        """Whether all state lies in tensors that a description can refer to."""
        if any(item.inner is not None for item in self.items) or self._documents.keys() - {"origin"}:
            return False
        values = (value for one in self._optimizers for state in one.state.values() for value in state.values())
        return (
            not _overrides.customises_saving(self._model)
            and all(map(_optimizer.is_plain, self._optimizers))
            and all(isinstance(value, torch.Tensor | int | float | None) for value in values)
        )

    def _survey(self) -> tuple[list[Any], list[Any], list[torch.Tensor]]:
        members = [each for table in self._tables for each in table.values()]
        for optimizer in self._optimizers:
            members += [each for group in optimizer.param_groups for each in (group, *group["params"])]
            members += [value for state in optimizer.state.values() for value in state.values()]
        tensors = [each for each in members if isinstance(each, torch.Tensor)]
        owns = list(map(local_of, tensors))
        return (
            members,
            [*map(id, members), *(each.requires_grad for each in tensors), *(own.dtype for own in owns)],
            owns,
        )

    def _is_unchanged(self) -> bool:
        if self._members is None:
            return False
        _, layout, owns = self._survey()
        return layout == self._layout and all(map(torch.Tensor.is_set_to, owns, self._aliases))


class Restoring(_loading.CheckpointLoading):
    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        changes: Changes,
        objects: Objects,
        accept_rest: Callable[[dict[str, Any], native.Loaded], None],
        install_rest: Callable[["Restoring"], None],
    ) -> None:
        super().__init__(model, optimizers)
        self.documents = (*self.documents, native_survive.DOCUMENT, *objects.names)
        self._changes, self._objects, self._unfilled = changes, objects, []
        self._accept_rest, self._install_rest = accept_rest, install_rest

    def steps(self) -> native.LoadSteps:
        steps = super().steps()
        steps.set_regroup(self._regroup)
        return steps

    @property
    def values(self) -> dict[str, Any]:
        return dict(self._values.get(native_survive.DOCUMENT, {}))

    def accept(self, loaded: native.Loaded) -> None:
        self._objects.check(loaded)
        super().accept(loaded)
        self._accept_rest(self._values, loaded)

    def install(self) -> None:
        optimizers = _optimizer.listed(self._optimizer)
        given = [[_optimizer.settings_in(group) for group in each.param_groups] for each in optimizers]
        super().install()
        self._objects.accept(self._values)
        device = _model.accelerator_of(self._items) or torch.device("cpu")
        self._changes.restore(self.values.get("changes", {}), device)
        for optimizer, groups in zip(_optimizer.listed(self._optimizer), self.values.get("settings", ()), strict=False):
            for group, settings in zip(optimizer.param_groups, groups, strict=True):
                group.update(_optimizer.placed_like(settings, group))
        # The program may go on to write a learning rate that is a tensor.
        for optimizer, groups in zip(optimizers, given, strict=True):
            for group, own in zip(optimizer.param_groups, groups, strict=False):
                group.update({key: assigned(each, group[key]) for key, each in own.items() if torch.is_tensor(each)})
        self._install_rest(self)

    def _regroup(self, documents: dict[str, native.Document]) -> bool:
        saved = documents.get(native_survive.DOCUMENT)
        changes = decoder(saved.tensors, sharded=lambda _: None)(saved.text).get("changes", {}) if saved else {}
        _model.refuse_unfilled([name for name in self._unfilled or () if name not in changes.get("buffers", {})])
        return self._changes.restore_dtypes(changes) | self._changes.restore_groups(changes)
