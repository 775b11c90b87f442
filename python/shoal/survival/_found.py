"""Keeps the objects that `protect` was not given, if the loop's function can name them and the job changes them."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from shoal._C import checkpoint as native_checkpoint
from shoal._C import survive as native
from shoal.checkpoint import CheckpointError
from shoal.checkpoint._values import document
from shoal.survival._objects import access_to, assigned, fresh, is_generator, make_loadable
from shoal.survival._variables import Caller, Finder

# Modules have a document of their own, since they take rank 0's buffers when the number of ranks changes.
MODULES, OTHERS = DOCUMENTS = "found/modules", "found/others"
# By their classes' names. The set-up draws from them what it drew the first time.
_GENERATORS = ("Generator", "Random", "RandomState")
_REMEDY = "Make it before protect, and give it in `state`"


@dataclass
class _Object:
    reference: Callable[[], Any]
    fingerprint: object
    is_made_in_turn: bool = False
    is_kept: bool = False
    # The one that it had as a loop began. A loop's own variables give it others, which a restored program lacks.
    name: str | None = None


def _refer_to(value: Any) -> Callable[[], Any]:
    return weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value


def _state_of(name: str, value: Any) -> Any:
    return value if isinstance(value, list | dict) else access_to(name, value).get()


def _load(name: str, value: Any, state: Any) -> None:
    make_loadable(value)
    assigned(value, state) if isinstance(value, list | dict) else access_to(name, value).set(fresh(state))


class Found:
    def __init__(self, model: nn.Module, given: Iterable[Any], caller: Caller) -> None:
        """`caller` is that of `protect`."""
        self._finder, self._model = Finder(model, given), model
        self._objects = {
            name: _Object(_refer_to(value), self._finder.fingerprint(value))
            for name, value in self._finder.find(caller.variables()).items()
            if isinstance(value, nn.Module | list | dict)
        }
        # By document and name: the type's name and the state, until the program has caught up.
        self._loaded: dict[str, dict[str, tuple[str, Any]]] = {}
        self._missing: dict[str, tuple[str, Any]] = {}

    def _living(self) -> dict[str, Any]:
        return {name: value for name, each in self._objects.items() if (value := each.reference()) is not None}

    def kept(self) -> dict[str, Any]:
        return {name: value for name, value in self._living().items() if self._objects[name].is_kept}

    def generators(self) -> dict[str, Any]:
        return {name: value for name, value in self._living().items() if is_generator(value)}

    def look(self, caller: Caller, *, after_turn: bool) -> None:
        """Raises for an object that changes, and that no recovery could restore."""
        known = {id(each.reference()): each for each in self._objects.values()}
        found, self._objects = self._finder.find(caller.variables()), {}
        for name, value in found.items():
            if (one := known.get(id(value))) is None:
                if after_turn and isinstance(value, list | dict):
                    continue
                one = _Object(_refer_to(value), self._finder.fingerprint(value), after_turn)
                one.is_kept = not after_turn and self._may_be_copy(value)
            elif not one.is_kept and one.fingerprint != self._finder.fingerprint(value):
                self._check(name, value, one)
                one.is_kept = True
            if one.name is None or one.name in found:
                one.name = name
            self._objects[one.name] = one

    def _may_be_copy(self, value: Any) -> bool:
        """After a fault, a copy of the model that is made after `protect` would be one of its later state."""
        if not isinstance(value, nn.Module):
            return isinstance(value, list | dict)
        shapes = [each.shape for each in value.parameters()]
        return bool(shapes) and shapes == [each.shape for each in self._model.parameters()]

    @staticmethod
    def _check(name: str, value: Any, one: _Object) -> None:
        what = f"shoal: the job changes `{name}`, a {type(value).__name__} that"
        if one.is_made_in_turn:
            raise RuntimeError(
                f"{what} was not in reach as the loop began, so a recovery would lose its state. {_REMEDY}"
            )
        if hasattr(type(value), "__next__") and not hasattr(type(value), "state_dict"):
            raise RuntimeError(
                f"{what} is older than the run, so a recovery would lose its position. Make it after protect"
            )
        if hasattr(type(value), "__iter__") and not isinstance(value, nn.Module | list | dict):
            raise RuntimeError(f"{what} protect was not given, so a recovery would lose its position. {_REMEDY}")

    def documents(self) -> dict[str, native_checkpoint.Document]:
        states = self._loaded
        if not states:
            states = {name: {} for name in DOCUMENTS}
            for name, value in self.kept().items():
                state = type(value).__name__, _state_of(name, value)
                states[MODULES if isinstance(value, nn.Module) else OTHERS][name] = state
        return {name: document(own, "the variable ") for name, own in states.items() if own}

    def accept(self, values: Mapping[str, Any], loaded: native_checkpoint.Loaded) -> None:
        self._loaded = {name: values[name] for name in DOCUMENTS if name in values}
        self._missing = {name: saved for name, saved in self._states().items() if saved[0] not in _GENERATORS}
        if OTHERS in self._loaded:
            native.check_same(loaded, OTHERS, " or ".join(f"`{name}`" for name in self._loaded[OTHERS]))

    def _states(self) -> dict[str, tuple[str, Any]]:
        return {name: saved for own in self._loaded.values() for name, saved in own.items()}

    @property
    def missing(self) -> list[str]:
        return list(self._missing)

    def install_early(self, caller: Caller) -> None:
        """Gives those that the program has made so far their state, since a job that is done may begin no loop."""
        for name, value in self._finder.find(caller.variables()).items():
            if name in self._missing and self._missing[name][0] == type(value).__name__:
                _load(name, value, self._missing.pop(name)[1])

    def install(self) -> list[Any]:
        """As the program catches up. Returns the objects."""
        states, living = self._states(), self._living()
        self._loaded, self._missing = {}, {}
        for name, (kind, state) in states.items():
            if type(living.get(name)).__name__ != kind:
                raise CheckpointError(
                    f"`{name}` could not be restored: the job had changed a {kind} of that name, and the function that "
                    "calls run.steps has none now"
                )
            _load(name, living[name], state)
            self._objects[name].is_kept = True
        return [living[name] for name in states]
