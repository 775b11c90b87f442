"""What the frameworks have in common: a run whose turns their own loop makes."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shoal.checkpoint import CheckpointError, _model
from shoal.survival._front import Front
from shoal.survival._position import Position
from shoal.survival._run import start
from shoal.survival.frameworks.attributes import Attributes, pack, unpack

_ENDLESS = 2**62


class Guard:
    """One call of a framework's `train` or `fit`."""

    def __init__(self) -> None:
        self.position = Position()
        # What `more` gave at the step that was restored, until the framework has gone there.
        self.restored: dict[str, Any] | None = None
        self._turns: Iterator[int] | None = None
        self._unfinished: Path | None = None

    @property
    def has_started(self) -> bool:
        return self._turns is not None

    def usable(self, checkpoint: Any) -> Any:
        """The checkpoint to resume from, or None if a death has cut its save off. Memory must then have the state."""
        if isinstance(checkpoint, str | os.PathLike) and _mark_of(checkpoint).exists():
            self._unfinished = Path(checkpoint)
            return None
        return checkpoint

    def start(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        owners: Mapping[str, object],
        stateful: Mapping[str, Any],
        more: Callable[[], dict[str, Any]],
        steps_done: int,
        whole: tuple[str, ...] = (),
    ) -> None:
        """Keeps the plain attributes and the other modules of `owners`, the state dicts of `stateful`, and `more()`.

        The owners that `whole` names may have come from another checkpoint in each try, so all of them is kept.
        """
        self._attributes = {name: Attributes(owner, is_whole=name in whole) for name, owner in owners.items()}
        self._stateful, self._more = stateful, more
        models, known = nn.ModuleDict({"model": _model.unwrap(model)}), set(map(id, model.parameters()))
        for name, owner in owners.items():
            for key, value in getattr(owner, "__dict__", {}).items():
                if isinstance(value, nn.Module) and known.isdisjoint(own := set(map(id, value.parameters()))) and own:
                    models[f"{name} {key}".replace(".", " ")] = _model.unwrap(value)
                    known |= own
        front = Front(models, optimizers, [], {"the trainer's data and logs": _Kept(self)})
        run = start(front, name="a framework's training")
        if self.restored is None and self._unfinished is not None:
            raise CheckpointError(
                f"the save of {self._unfinished} was cut off. Remove it, and resume from an earlier one"
            )
        if self.restored is None:
            run._loop.count_from(steps_done)  # For the line about a recovery.
        self._turns = iter(run.steps(_ENDLESS))

    def next_turn(self) -> None:
        """Between two steps, before the batches of the second are read."""
        assert self._turns is not None
        next(self._turns)

    def end(self) -> None:
        self._turns = None

    def state(self) -> dict[str, Any]:
        return {
            "attributes": {name: each.changed() for name, each in self._attributes.items()},
            "state dicts": {name: each.state_dict() for name, each in self._stateful.items()},
            "more": self.restored or self._more() | {"position": self.position.kept()},
        }

    def load(self, state: dict[str, Any]) -> None:
        for name, each in self._stateful.items():
            each.load_state_dict(state["state dicts"][name])
        for name, attributes in self._attributes.items():
            attributes.restore(state["attributes"][name])
        self.restored = state["more"]


class _Kept:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def state_dict(self) -> list[torch.Tensor]:
        return pack(self._guard.state())

    def load_state_dict(self, packed: list[torch.Tensor]) -> None:
        self._guard.load(unpack(packed))


def _mark_of(path: str | os.PathLike[str]) -> Path:
    return Path(path).with_name(f".{Path(path).name}.unfinished")


@contextlib.contextmanager
def marked_unfinished(path: str | os.PathLike[str]) -> Iterator[None]:
    """Around a save that all ranks make. A mark lies beside the checkpoint until all have finished."""
    marks = "://" not in os.fspath(path) and (not dist.is_initialized() or dist.get_rank() == 0)
    barrier = dist.barrier if dist.is_initialized() else lambda: None
    if marks:
        _mark_of(path).parent.mkdir(parents=True, exist_ok=True)
        _mark_of(path).touch()
    barrier()
    yield
    barrier()
    if marks:
        _mark_of(path).unlink(missing_ok=True)
