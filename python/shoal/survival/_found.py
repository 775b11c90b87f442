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
from shoal.survival._objects import access_to, fresh, make_loadable
from shoal.survival._variables import Caller, Finder

# Modules have a document of their own, since they take rank 0's buffers when the number of ranks changes.
MODULES, OTHERS = DOCUMENTS = "found/modules", "found/others"
_REMEDY = "Make it before protect, and give it in `state`"


@dataclass
class _Object:
    reference: Callable[[], Any]
    fingerprint: object
    is_made_in_turn: bool
    is_kept: bool = False


def _refer_to(value: Any) -> Callable[[], Any]:
    return weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value


class Found:
    def __init__(self, model: nn.Module, given: Iterable[Any], caller: Caller) -> None:
        """`caller` is that of `protect`."""
        self._finder, self._model = Finder(model, given), model
        self._objects = {
            name: _Object(_refer_to(value), self._finder.fingerprint(value), is_made_in_turn=False)
            for name, value in self._finder.find(caller.variables()).items()
            if isinstance(value, nn.Module)
        }
        # By document and name: the type's name and the state, until the program has caught up.
        self._loaded: dict[str, dict[str, tuple[str, Any]]] = {}

    def kept(self) -> dict[str, Any]:
        kept = ((name, each.reference()) for name, each in self._objects.items() if each.is_kept)
        return {name: value for name, value in kept if value is not None}

    def look(self, caller: Caller, *, after_turn: bool) -> None:
        """Raises for an object that changes, and that no recovery could restore."""
        known = {id(each.reference()): each for each in self._objects.values()}
        self._objects = {}
        for name, value in self._finder.find(caller.variables()).items():
            if (one := known.get(id(value))) is None:
                one = _Object(_refer_to(value), self._finder.fingerprint(value), after_turn)
                one.is_kept = not after_turn and self._may_be_copy(value)
            elif not one.is_kept and one.fingerprint != self._finder.fingerprint(value):
                self._check(name, value, one)
                one.is_kept = True
            self._objects[name] = one

    def _may_be_copy(self, value: Any) -> bool:
        """After a fault, a copy of the model that is made after `protect` would be one of its later state."""
        if not isinstance(value, nn.Module):
            return False
        shapes = [each.shape for each in value.parameters()]
        return bool(shapes) and shapes == [each.shape for each in self._model.parameters()]

    @staticmethod
    def _check(name: str, value: Any, one: _Object) -> None:
        what = f"shoal: the job changes `{name}`, a {type(value).__name__} that"
        if one.is_made_in_turn:
            raise RuntimeError(f"{what} an earlier turn has made, so a recovery would lose its state. {_REMEDY}")
        if hasattr(type(value), "__next__") and not hasattr(type(value), "state_dict"):
            raise RuntimeError(f"{what} is older than the run, so a recovery would lose its position. Make it later")
        if hasattr(type(value), "__iter__") and not isinstance(value, nn.Module):
            raise RuntimeError(f"{what} protect was not given, so a recovery would lose its position. {_REMEDY}")

    def documents(self) -> dict[str, native_checkpoint.Document]:
        states = self._loaded
        if not states:
            states = {name: {} for name in DOCUMENTS}
            for name, value in self.kept().items():
                state = type(value).__name__, access_to(name, value).get()
                states[MODULES if isinstance(value, nn.Module) else OTHERS][name] = state
        return {name: document(own, "the variable ") for name, own in states.items() if own}

    def accept(self, values: Mapping[str, Any], loaded: native_checkpoint.Loaded) -> None:
        self._loaded = {name: values[name] for name in DOCUMENTS if name in values}
        if OTHERS in self._loaded:
            native.check_same(loaded, OTHERS, " or ".join(f"`{name}`" for name in self._loaded[OTHERS]))

    def install_modules(self) -> list[str]:
        """Inside `protect`, since a job that has made all its steps may begin no loop. Returns those not yet made."""
        return [name for name, saved in self._loaded.get(MODULES, {}).items() if not self._install(name, *saved)]

    def _install(self, name: str, kind: str, state: Any) -> bool:
        value = self._objects[name].reference() if name in self._objects else None
        if type(value).__name__ != kind:
            return False
        make_loadable(value)
        access_to(name, value).set(fresh(state))
        self._objects[name].is_kept = True
        return True

    def install(self) -> list[Any]:
        """As the program catches up. Returns the objects."""
        states = {name: state for own in self._loaded.values() for name, state in own.items()}
        self._loaded = {}
        for name, (kind, state) in states.items():
            if not self._install(name, kind, state):
                raise CheckpointError(
                    f"`{name}` could not be restored: the job had changed a {kind} of that name, and the function that "
                    "calls run.steps has none now"
                )
        return [self._objects[name].reference() for name in states]
