"""The error of checkpoints, in a module of its own so that every part can raise it."""

import enum


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, is damaged, or does not fit the model. The process group stays usable.

    Attributes:
        kind: Which of those it is. It is the same on all ranks.
    """

    __module__ = "shoal.checkpoint"

    class Kind(enum.Enum):
        """Those of shoal::CheckpointError in C++, whose NotFound is a FileNotFoundError here."""

        DAMAGED = 1
        UNFIT = 2
        SYSTEM = 3

    def __init__(self, message: str, kind: Kind = Kind.UNFIT) -> None:
        super().__init__(message)
        self.kind = kind
