"""Follows one iterator of a plain DataLoader, and brings it back to where it was unless the program does.

Shoal counts the batches that an iterator has given, which are those that the turns have used only if the program
neither skips any nor reads ahead. Either shows as a first turn that takes more than the second.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch.utils.data import DataLoader

from shoal.checkpoint import CheckpointError
from shoal.survival._position import Position

_REMEDY = "Give protect a loader or a sampler that has a state dict in `state`, and write zip(run.steps(n), loader)"
Note = dict[str, Any]


class Owner(Protocol):
    is_in_turn: bool
    is_loop_due: bool
    is_catching_up: bool
    has_same_ranks: bool

    def has_shared(self, kind: str) -> bool: ...
    def note_end(self, batches: "Batches") -> None: ...


def _length_of(sized: Any) -> int | None:
    with contextlib.suppress(TypeError):
        return len(sized)
    return None


def has_run_out(note: Note) -> bool:
    return bool(note["marks"]["count"] == note["lengths"][0])


def _lost(why: str) -> CheckpointError:
    return CheckpointError(f"the position of a DataLoader could not be restored: {why}. {_REMEDY}")


class Batches:
    """Stands in for a loader's iterator."""

    def __init__(self, owner: Owner, loader: DataLoader[Any], make: Callable[[], Iterator[Any]]) -> None:
        self._owner, self._loader, self._make, self._position = weakref.ref(owner), loader, make, Position()
        self._position.begin(loader)
        self._inner = make()
        self.kind = f"{type(loader.dataset).__name__} {loader.batch_size}"
        self.is_made_in_turn, self.has_ended = owner.is_in_turn, False
        # It was made between run.steps and the loop's start, as by zip, and so ends with the loop.
        self.is_of_loop = owner.is_loop_due
        self.is_shared = owner.has_shared(self.kind)
        # What the job had noted of it, until this one has got there.
        self.due: Note | None = None
        # The batches that it has given in this turn, and in its first two.
        self._taking, self._taken = 0, list[int]()
        self._is_ahead = self._was_moved = self._may_have_gone_on = False
        self._digests: list[int] = []

    def __iter__(self) -> "Batches":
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
            if self.due is not None and self._position.count < self.due["marks"]["count"]:
                batch = self._position.fetch_again(self.due["marks"], self._inner.__next__)
            else:
                batch = self._position.fetch(self._inner.__next__)
        except StopIteration:
            self.has_ended = True
            if owner is not None:
                owner.note_end(self)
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

    def _lengths(self) -> list[int | None]:
        return [_length_of(self._loader), _length_of(self._loader.dataset)]

    def _is_placed_by_program(self, note: Note, has_same_ranks: bool) -> bool:
        index = 0 if has_same_ranks else 1
        return bool(self._lengths()[index] != note["lengths"][index])

    def _go_to(self, note: Note, has_same_ranks: bool) -> None:
        if note["is uncertain"] or self._is_placed_by_program(note, has_same_ranks):
            self.due, self._may_have_gone_on = None, note["is uncertain"]
            return
        if note["is ahead"]:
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

    def end_turn(self, has_same_ranks: bool) -> None:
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
        self.is_shared |= len(self._taken) == 2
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

    def note(self) -> Note:
        return self.due or {
            "kind": self.kind,
            "lengths": self._lengths(),
            "marks": self._position.kept(),
            "is of loop": self.is_of_loop,
            "is ahead": self._is_ahead,
            "is made in turn": self.is_made_in_turn,
            "is uncertain": self.is_made_in_turn and not self.is_shared and not self._was_moved,
        }
