"""Brings the iterators of plain DataLoaders back to where they were, unless the program does so itself.

Shoal counts the batches that an iterator has given, which are those that the turns have used only if the program
neither skips any nor reads ahead. Either shows as a first turn that takes more than the second.
"""

import contextlib
import functools
import gc
import itertools
import operator
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import GeneratorType
from typing import Any

from torch.utils.data import DataLoader

from shoal._torch import patches
from shoal.checkpoint import CheckpointError
from shoal.survival._position import Position, parts_of

_REMEDY = "Give protect a loader or a sampler that has a state dict in `state`, and write zip(run.steps(n), loader)"
_Note = dict[str, Any]


def _length_of(sized: Any) -> int | None:
    with contextlib.suppress(TypeError):
        return len(sized)
    return None


def _has_run_out(note: _Note) -> bool:
    return bool(note["marks"]["count"] == note["lengths"][0])


def _lost(why: str) -> CheckpointError:
    return CheckpointError(f"the position of a DataLoader could not be restored: {why}. {_REMEDY}")


class _Batches:
    """Stands in for a loader's iterator."""

    def __init__(self, owner: "Loaders", loader: DataLoader[Any], make: Callable[[], Iterator[Any]]) -> None:
        self._owner, self._loader, self._make, self._position = weakref.ref(owner), loader, make, Position()
        self._position.begin(loader)
        self._inner = make()
        self.kind = f"{type(loader.dataset).__name__} {loader.batch_size}"
        self.is_made_in_turn, self.has_ended = owner.is_in_turn, False
        # It was made between run.steps and the loop's start, as by zip, and so ends with the loop.
        self.is_of_loop = owner.is_loop_due
        self.is_shared = owner.has_shared(self.kind)
        # What the job had noted of it, until this one has got there.
        self.due: _Note | None = None
        # The batches that it has given in this turn, and in its first two.
        self._taking, self._taken = 0, list[int]()
        self._is_ahead = self._was_moved = self._may_have_gone_on = False
        self._digests: list[int] = []

    def __iter__(self) -> "_Batches":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)

    def __next__(self) -> Any:
        owner = self._owner()
        if owner is not None and self.due is not None and self._position.count == 0:
            self._go_to(self.due, owner.has_same_ranks)
        try:
            is_again = self.due is not None and self._position.count < self.due["marks"]["count"]
            fetch = (
                functools.partial(self._position.fetch_again, self.due["marks"])
                if self.due and is_again
                else self._position.fetch
            )
            batch = fetch(self._inner.__next__)
        except StopIteration:
            self.has_ended = True
            raise
        self._taking += 1
        if owner is not None and (owner.is_catching_up or self.due is not None):
            self._digests.append(self._position.marks["digest"])
        return batch

    def pass_for_earlier(self) -> None:
        """If it goes on with an iterator of an earlier turn, the job drew no seed in this one."""
        if self.due is not None and not self.due["is uncertain"]:
            self._position.undo_beginning()

    def make_again(self) -> None:
        """From the generators as they are now."""
        if self._position.count == 0:
            self._position.begin(self._loader)
            self._inner = self._make()

    def _is_held_by(self, kind: type) -> bool:
        return any(type(each) is kind for each in gc.get_referrers(self))

    def _lengths(self) -> list[int | None]:
        return [_length_of(self._loader), _length_of(self._loader.dataset)]

    def _is_placed_by_program(self, note: _Note, has_same_ranks: bool) -> bool:
        index = 0 if has_same_ranks else 1
        return bool(self._lengths()[index] != note["lengths"][index])

    def _go_to(self, note: _Note, has_same_ranks: bool) -> None:
        if note["is uncertain"] or self._is_placed_by_program(note, has_same_ranks):
            self.due, self._may_have_gone_on = None, note["is uncertain"]
            return
        if note["is ahead"] or self._is_held_by(itertools.islice):
            start = note["marks"] | {"count": 0, "digest": None, "now": note["marks"]["made"]}
            self._inner = self._position.replay(self._loader, start, self._make, keeps_generators=True)
            return
        self.due, afresh = None, self._position.kept()
        try:
            self._inner = self._position.replay(self._loader, note["marks"], self._make, keeps_generators=True)
            self._was_moved = self._position.count > 0
        except CheckpointError as error:
            if note["lengths"][0] is not None:
                raise _lost("it does not give the batches that it gave, from the same seeds") from error
            # A stream that begins where the program has told it to.
            self._inner = self._position.replay(self._loader, afresh, self._make, keeps_generators=True)

    def end_turn(self, has_same_ranks: bool, *, is_first_of_kind: bool) -> None:
        if (note := self.due) is not None and self._position.count > 0:
            count, digest = note["marks"]["count"], note["marks"].get("digest")
            has_passed = count == 0 or self._digests[count - 1 : count] == [digest]
            if not has_passed and not self._is_placed_by_program(note, has_same_ranks):
                raise _lost(f"the program reads ahead in it or skips, and has not come to what was batch {count}")
            self.due = None
        taking, self._taking = self._taking, 0
        if taking == 0 or len(self._taken) == 2:
            return
        self._taken.append(taking)
        if is_first_of_kind and self._is_held_by(itertools.cycle):
            raise RuntimeError(
                "shoal: itertools.cycle keeps the first epoch's batches, which a recovery would lose. Take them from "
                "a generator that does `while True: yield from loader`"
            )
        self.is_shared |= len(self._taken) == 2 or (is_first_of_kind and self._is_held_by(GeneratorType))
        if len(self._taken) == 2 and self._may_have_gone_on:
            raise _lost("the death came before Shoal had seen that the turns share its iterator")
        if self._taken[0] > taking and not self.has_ended and self._position.count != _length_of(self._loader):
            self._is_ahead = True
            if self._was_moved:
                raise _lost("the program reads ahead in it or skips")
            if not self._digests:
                warnings.warn(
                    "shoal: the program reads ahead in a DataLoader. Unless it also skips the batches that are done, "
                    f"a recovery will fail. {_REMEDY}.",
                    stacklevel=1,
                )

    @property
    def has_given(self) -> bool:
        return self._position.count > 0

    def note(self) -> _Note:
        return self.due or {
            "kind": self.kind,
            "lengths": self._lengths(),
            "marks": self._position.kept(),
            "is of loop": self.is_of_loop,
            "is ahead": self._is_ahead,
            "is made in turn": self.is_made_in_turn,
            "is uncertain": self.is_made_in_turn and not self.is_shared and not self._was_moved,
        }


def zipped_with(turns: object) -> list[Any]:
    """The iterators that a zip has beside `turns`, if they say how much is left, as those of lists and tensors do."""
    rows = (each for each in gc.get_referrers(turns) if type(each) is tuple)
    return [each for row in rows for each in row if hasattr(type(each), "__length_hint__")]


class Loaders:
    """Watches the iterators that this thread makes from now on."""

    current: Callable[[], "Loaders | None"] = staticmethod(lambda: None)

    def __init__(self, given: Iterable[Any]) -> None:
        self._given, self._place = list(given), (os.getpid(), threading.get_ident())
        self._iterators: list[weakref.ref[_Batches]] = []
        self._shared_kinds: set[str] = set()
        self._seen_kinds: set[str] = set()
        self._zipped: list[Any] = []
        self._zipped_left: list[int] = []
        # The open loop's own iterators, and where they and the zipped ones stood as its last turn ended.
        self._of_loop: list[_Batches] = []
        self._left_off: dict[str, list[Any]] = {}
        # Those of the restored state that no iterator has taken over.
        self._notes: list[_Note] = []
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
        batches = _Batches(self, loader, make)
        self._iterators = [*map(weakref.ref, self._living()), weakref.ref(batches)]
        if self.is_in_turn:
            self._assign(batches)
            batches.pass_for_earlier()
        return batches

    def _living(self) -> list[_Batches]:
        return [each for reference in self._iterators if (each := reference()) is not None and not each.has_ended]

    def _assign(self, batches: _Batches) -> None:
        index = next((index for index, note in enumerate(self._notes) if note["kind"] == batches.kind), None)
        batches.due = None if index is None else self._notes.pop(index)

    def has_shared(self, kind: str) -> bool:
        """Whether an iterator of that kind has served several turns."""
        return kind in self._shared_kinds

    def begin_loop(self, zipped: list[Any], *, is_new: bool) -> None:
        self._zipped, self._is_new_loop, self._has_turns, self.is_loop_due = zipped, is_new, True, False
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
        values = {"notes": self._notes, "shared": sorted(self._shared_kinds), "left": self._zipped_left}
        if self.is_catching_up or not self._has_turns:
            return values
        if self._zipped or self._of_loop:
            self._note_left_off()
        notes = [each.note() for each in self._living() if not each.is_of_loop]
        return values | {
            "notes": [*notes, *self._left_off.get("notes", ()), *self._notes],
            "left": self._left_off.get("left", []),
        }

    def accept(self, values: dict[str, Any], has_same_ranks: bool) -> None:
        self._notes, self._shared_kinds = list(values.get("notes", ())), set(values.get("shared", ()))
        self._zipped_left = list(values.get("left", ()))
        self.is_catching_up, self.has_same_ranks = True, has_same_ranks

    def catch_up(self) -> None:
        """Follows the generators' last restoring."""
        self.is_catching_up = False
        # Another limit is that of the next epoch if the data had run out, and otherwise that of a longer job.
        if self._is_new_loop:
            self._notes = [note for note in self._notes if not (note["is of loop"] and _has_run_out(note))]
        for each in self._living():
            self._assign(each)
            if each.due is None and each.is_of_loop:
                each.make_again()
        self._notes = [note for note in self._notes if note["is made in turn"]]
        for iterator, left in zip(self._zipped, self._zipped_left, strict=False):
            for _ in range(0 if self._is_new_loop and left == 0 else operator.length_hint(iterator) - left):
                next(iterator)


@functools.cache
def _patch() -> None:
    def iterate(stock: Callable[[DataLoader[Any]], Iterator[Any]], loader: DataLoader[Any]) -> Iterator[Any]:
        make = functools.partial(stock, loader)
        return make() if (loaders := Loaders.current()) is None else loaders.iterate(loader, make)

    patches.wrap(patches.LOADERS, iterate)
