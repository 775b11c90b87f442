"""Brings a loader of any kind back to where it was in its epoch, by reading that epoch's batches again."""

import contextlib
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from shoal._C import checkpoint as native_checkpoint
from shoal._C import survive as native
from shoal.checkpoint import CheckpointError
from shoal.survival._objects import access_to, is_generator

_Batch = TypeVar("_Batch")
# Where loaders, and the wrappers of Accelerate and Lightning, keep their parts.
_PARTS = ("generator", "synchronized_generator", "sampler", "batch_sampler", "base_dataloader", "dataset", "flattened")


def parts_of(loader: Any, depth: int = 5) -> Iterator[Any]:
    yield loader
    for name in _PARTS if depth else ():
        part = getattr(loader, name, None)
        for each in part if name == "flattened" and part else [part]:
            if each is not None and not isinstance(each, torch.Tensor):
                yield from parts_of(each, depth - 1)


def generators_in(loader: Any) -> list[Any]:
    near = (each for part in parts_of(loader) for each in (part, *getattr(part, "__dict__", {}).values()))
    return list(
        {id(each): each for each in near if is_generator(each) and each is not torch.default_generator}.values()
    )


def _tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield from [batch] * batch.is_cpu
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors_in(part)


class Position:
    """Notes the generators as an iterator is made, and at its first and last two batches, since it may read ahead."""

    def __init__(self) -> None:
        self._own: list[Any] = []
        self.marks: dict[str, Any] = {"count": 0, "states": {}}

    @property
    def count(self) -> int:
        return int(self.marks["count"])

    def _follow(self, loader: Any) -> None:
        self._own = generators_in(loader)
        if any(getattr(each, "persistent_workers", False) for each in parts_of(loader)):
            warnings.warn(
                "shoal: persistent workers carry their generators from one epoch to the next, which a recovery cannot "
                "restore. If they draw random numbers, set persistent_workers=False.",
                stacklevel=2,
            )

    def _states(self) -> list[Any]:
        own = [access_to("", each).get() for each in (torch.default_generator, *self._own)]
        numpy = sys.modules.get("numpy")
        return [random.getstate(), numpy and numpy.random.get_state(), *own]

    def _set_states(self, states: list[Any]) -> None:
        random.setstate(states[0])
        if states[1] and (numpy := sys.modules.get("numpy")):
            numpy.random.set_state(states[1])
        for generator, state in zip((torch.default_generator, *self._own), states[2:], strict=False):
            access_to("", generator).set(state)

    def begin(self, loader: Any) -> None:
        """An iterator over it is about to be made."""
        self._follow(loader)
        self.marks = {"count": 0, "made": self._states(), "states": {}}

    def undo_beginning(self) -> None:
        """Takes back what making the iterator has drawn from the default generators."""
        self._set_states(self.marks["made"][:3])

    def fetch(self, take: Callable[[], _Batch]) -> _Batch:
        states = self._states()
        batch = take()
        count = self.marks["count"]
        kept = {index: each for index, each in self.marks["states"].items() if index in (0, count - 1)}
        self.marks |= {"states": kept | {count: states}, "count": count + 1}
        self.marks["digest"] = native.digest(native_checkpoint.Document("", list(_tensors_in(batch))))
        return batch

    def fetch_again(self, marks: Mapping[str, Any], take: Callable[[], _Batch]) -> _Batch:
        """Takes a batch that `marks` has behind it, and leaves the default generators as they are."""
        defaults = self._states()[:3]
        self._set_states(marks["states"].get(self.count, defaults))
        try:
            return self.fetch(take)
        finally:
            self._set_states([*defaults, *(marks["now"][3:] if self.count == marks["count"] else ())])

    def kept(self) -> dict[str, Any]:
        return self.marks | {"now": self._states()}

    def replay(
        self,
        loader: Any,
        marks: Mapping[str, Any],
        make: Callable[[], Iterator[_Batch]],
        *,
        keeps_generators: bool = False,
    ) -> Iterator[_Batch]:
        """`marks` are from `kept`. `make` and its iterator must not come back here.

        The default generators end as they were then, or with `keeps_generators` as they are now.
        """
        self._follow(loader)
        defaults = (self._states() if keeps_generators else marks["now"])[:3]
        self._set_states(marks["made"])
        self.begin(loader)
        batches = make()
        with contextlib.suppress(StopIteration):
            for index in range(marks["count"]):
                if index in marks["states"]:
                    self._set_states(marks["states"][index])
                self.fetch(batches.__next__)
        self._set_states([*defaults, *marks["now"][3:]])
        if (self.count, self.marks.get("digest")) != (marks["count"], marks.get("digest")):
            raise CheckpointError(
                f"the position in the data could not be restored: batch {marks['count']} of this epoch is not what it "
                "was. The loader must give the same batches whenever it starts an epoch from the same seeds"
            )
        return batches
