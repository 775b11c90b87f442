"""Finds the iterators that a loop takes its data from, and pairs them with those of the restored state."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from shoal._torch import patches
from shoal.survival._batches import Batches, Note, has_run_out
from shoal.survival._position import parts_of


class Loaders:
    """Watches the iterators that this thread makes from now on."""

    current: Callable[[], "Loaders | None"] = staticmethod(lambda: None)

    def __init__(self, given: Iterable[Any]) -> None:
        self._given, self._place = list(given), (os.getpid(), threading.get_ident())
        self._iterators: list[weakref.ref[Batches]] = []
        self._shared_kinds: set[str] = set()
        # Those whose shared iterator has run out in this turn.
        self._ended_kinds: set[str] = set()
        # The open loop's own iterators, and where they stood as its last turn ended.
        self._of_loop: list[Batches] = []
        self._left_off: list[Note] = []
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

    def note_end(self, batches: Batches) -> None:
        if self.is_in_turn and batches.is_shared and not batches.is_made_in_turn:
            self._ended_kinds.add(batches.kind)

    def begin_loop(self, *, is_new: bool) -> None:
        self._is_new_loop, self._has_turns, self.is_loop_due = is_new, True, False
        self._of_loop, self._left_off, self._ended_kinds = (
            [each for each in self._living() if each.is_of_loop],
            [],
            set(),
        )

    def _note_left_off(self) -> None:
        if self._of_loop and not self.is_catching_up:
            self._left_off = [each.note() for each in self._of_loop]

    def end_loop(self, *, counts_last_turn: bool) -> None:
        """A save that follows has where the loop left off, for a job that goes on with it."""
        if counts_last_turn:
            self._note_left_off()
        if any(each.has_ended for each in self._of_loop):
            self._left_off = []
        self.is_in_turn, self._of_loop = False, []

    def end_turn(self) -> None:
        for each in self._living():
            each.end_turn(self.has_same_ranks)
        self._of_loop = [each for each in self._of_loop if not each.has_ended]
        self._left_off = [each.note() for each in self._of_loop]
        self._shared_kinds |= {each.kind for each in self._living() if each.is_shared}
        if self._ended_kinds - {each.kind for each in self._living()}:
            raise RuntimeError(
                "shoal: the loop goes on after its DataLoader has run out, as with itertools.cycle, so a recovery "
                "would lose its position. Take batches from a generator that does `while True: yield from loader`"
            )
        self._ended_kinds.clear()

    def values(self) -> dict[str, Any]:
        notes = self._notes
        if self._has_turns and not self.is_catching_up:
            self._note_left_off()
            notes = [*(each.note() for each in self._living() if not each.is_of_loop), *self._left_off, *notes]
        return {"notes": notes, "shared": sorted(self._shared_kinds)}

    def accept(self, values: dict[str, Any], has_same_ranks: bool) -> None:
        self._notes, self._shared_kinds = list(values.get("notes", ())), set(values.get("shared", ()))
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


@functools.cache
def _patch() -> None:
    def iterate(stock: Callable[[DataLoader[Any]], Iterator[Any]], loader: DataLoader[Any]) -> Iterator[Any]:
        make = functools.partial(stock, loader)
        return make() if (loaders := Loaders.current()) is None else loaders.iterate(loader, make)

    patches.wrap(patches.LOADERS, iterate)
