"""Finds the iterators that a loop takes its data from, and pairs them with those of the restored state."""

import functools
import gc
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from shoal._torch import patches
from shoal.survival._batches import Batches, Note, has_run_out
from shoal.survival._position import parts_of


def zipped_with(turns: object) -> list[Any]:
    """The iterators that a zip has beside `turns`, if they say how much is left, as those of lists and tensors do."""
    rows = (each for each in gc.get_referrers(turns) if type(each) is tuple)
    return [each for row in rows for each in row if hasattr(type(each), "__length_hint__")]


class Loaders:
    """Watches the iterators that this thread makes from now on."""

    current: Callable[[], "Loaders | None"] = staticmethod(lambda: None)

    def __init__(self, given: Iterable[Any]) -> None:
        self._given, self._place = list(given), (os.getpid(), threading.get_ident())
        self._iterators: list[weakref.ref[Batches]] = []
        self._shared_kinds: set[str] = set()
        self._seen_kinds: set[str] = set()
        self._zipped: list[Any] = []
        # As the loop began, and those of the restored state.
        self._zipped_lengths: list[int] = []
        self._restored_lengths: list[int] = []
        self._zipped_left: list[int] = []
        # The open loop's own iterators, and where they and the zipped ones stood as its last turn ended.
        self._of_loop: list[Batches] = []
        self._left_off: dict[str, list[Any]] = {}
        # Those of the restored state that no iterator has taken over.
        self._notes: list[Note] = []
        self.is_in_turn = self.is_loop_due = self.is_catching_up = self._has_turns = self._is_new_loop = False
        self.has_same_ranks = True
        _patch()
        Loaders.current = weakref.ref(self)

    def iterate(self, loader: DataLoader[Any], make: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        has_position = (
            any(part is each for each in self._given) and hasattr(part, "state_dict") for part in parts_of(loader)
        )
        if self._place != (os.getpid(), threading.get_ident()) or any(has_position):
            return make()
        batches = Batches(self, loader, make)
        self._iterators = [*map(weakref.ref, self._living()), weakref.ref(batches)]
        if self.is_in_turn:
            self._assign(batches)
            batches.pass_for_earlier()
        return batches

    def _living(self) -> list[Batches]:
        return [each for reference in self._iterators if (each := reference()) is not None and not each.has_ended]

    def _assign(self, batches: Batches) -> None:
        index = next((index for index, note in enumerate(self._notes) if note["kind"] == batches.kind), None)
        batches.due = None if index is None else self._notes.pop(index)

    def has_shared(self, kind: str) -> bool:
        """Whether an iterator of that kind has served several turns."""
        return kind in self._shared_kinds

    def begin_loop(self, zipped: list[Any], *, is_new: bool) -> None:
        self._zipped, self._is_new_loop, self._has_turns, self.is_loop_due = zipped, is_new, True, False
        self._zipped_lengths = list(map(operator.length_hint, zipped))
        self._of_loop, self._left_off = [each for each in self._living() if each.is_of_loop], {}

    def _note_left_off(self) -> None:
        notes = [each.note() for each in self._of_loop if not each.has_ended]
        self._left_off = {"notes": notes, "left": list(map(operator.length_hint, self._zipped))}

    def end_loop(self, *, counts_last_turn: bool) -> None:
        """A save that follows has where the loop left off, for a job that goes on with it."""
        if counts_last_turn and not self.is_catching_up:
            self._note_left_off()
        if any(each.has_ended for each in self._of_loop) or 0 in self._left_off.get("left", ()):
            self._left_off = {}
        self.is_in_turn, self._zipped, self._of_loop = False, [], []

    def end_turn(self) -> None:
        for each in self._living():
            each.end_turn(self.has_same_ranks, is_first_of_kind=each.kind not in self._seen_kinds)
        self._note_left_off()
        self._seen_kinds |= {each.kind for each in self._living() if each.has_given}
        self._shared_kinds |= {each.kind for each in self._living() if each.is_shared}

    def values(self) -> dict[str, Any]:
        values = {"notes": self._notes, "shared": sorted(self._shared_kinds)}
        if self.is_catching_up or not self._has_turns:
            return values | {"left": self._zipped_left, "lengths": self._restored_lengths}
        if self._zipped or self._of_loop:
            self._note_left_off()
        notes = [each.note() for each in self._living() if not each.is_of_loop]
        return values | {
            "notes": [*notes, *self._left_off.get("notes", ()), *self._notes],
            "left": self._left_off.get("left", []),
            "lengths": self._zipped_lengths,
        }

    def accept(self, values: dict[str, Any], has_same_ranks: bool) -> None:
        self._notes, self._shared_kinds = list(values.get("notes", ())), set(values.get("shared", ()))
        self._zipped_left, self._restored_lengths = list(values.get("left", ())), list(values.get("lengths", ()))
        self.is_catching_up, self.has_same_ranks = True, has_same_ranks

    def catch_up(self) -> None:
        """Follows the generators' last restoring."""
        self.is_catching_up = False
        # Another limit is that of the next epoch if the data had run out, and otherwise that of a longer job.
        if self._is_new_loop:
            self._notes = [note for note in self._notes if not (note["is of loop"] and has_run_out(note))]
        for each in self._living():
            self._assign(each)
            if each.due is None and each.is_of_loop:
                each.make_again()
        self._notes = [note for note in self._notes if note["is made in turn"]]
        # Otherwise the program has dealt its data out anew.
        if self.has_same_ranks or self._zipped_lengths == self._restored_lengths:
            self._drop_zipped()

    def _drop_zipped(self) -> None:
        for iterator, left in zip(self._zipped, self._zipped_left, strict=False):
            for _ in range(0 if self._is_new_loop and left == 0 else operator.length_hint(iterator) - left):
                next(iterator)


@functools.cache
def _patch() -> None:
    def iterate(stock: Callable[[DataLoader[Any]], Iterator[Any]], loader: DataLoader[Any]) -> Iterator[Any]:
        make = functools.partial(stock, loader)
        return make() if (loaders := Loaders.current()) is None else loaders.iterate(loader, make)

    patches.wrap(patches.LOADERS, iterate)
