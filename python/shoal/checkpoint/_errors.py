"""The error of checkpoints, in a module of its own so that every part can raise it."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, is damaged, or does not fit the model. The process group stays usable."""

    __module__ = "shoal.checkpoint"
