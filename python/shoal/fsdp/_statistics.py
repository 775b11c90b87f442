"""What the engine has done, and where the time went."""

from dataclasses import dataclass, fields
from typing import Any

from torch import nn

from shoal.fsdp._model import Model, model_of
from shoal.fsdp._unit import unit_of


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """This rank's counts since the model's first pass."""

    #: The units whose weights are mapped once per host.
    shared_units: int
    all_gathers: int
    #: The all-gathers that started ahead of need.
    prefetches: int
    reductions: int
    #: Communication and gradient buffers. The count stops growing after the first steps.
    buffers_allocated: int
    bytes_allocated: int
    #: The most units that held gathered weights at once, prefetched ones included.
    max_units_present: int
    max_gathers_in_flight: int


@dataclass(frozen=True, kw_only=True)
class TimeSummary:
    """This rank's seconds inside forward and backward passes."""

    passes: int
    compute: float
    #: Blocked in collectives for as long as even the last rank to arrive was.
    communication: float
    #: Blocked for longer than that, because another rank was slower.
    waiting: float

    def __str__(self) -> str:
        parts = {"compute": self.compute, "communication": self.communication, "waiting": self.waiting}
        total = sum(parts.values()) or 1.0
        shares = ", ".join(f"{name} {seconds:.3f} s ({seconds / total:.0%})" for name, seconds in parts.items())
        return f"{self.passes} passes: {shares}"


def statistics(module: nn.Module) -> Statistics:
    """The counters of the whole sharded model that `module` belongs to."""
    model = _model_of(module)
    counters = model.start().counters()
    shared = sum(unit.core.shared_groups() for unit in model.units)
    return Statistics(shared_units=shared, **_read(Statistics, counters))


def time_summary(module: nn.Module) -> TimeSummary:
    """Divides the time since the previous call, for the whole model. All ranks must call it."""
    return TimeSummary(**_read(TimeSummary, _model_of(module).start().time_summary()))


def _read(kind: type, source: object) -> dict[str, Any]:
    return {field.name: getattr(source, field.name) for field in fields(kind) if hasattr(source, field.name)}


def _model_of(module: nn.Module) -> Model:
    if (unit := unit_of(module)) is None:
        raise ValueError(f"shoal: this {type(module).__name__} was not passed to fully_shard or replicate")
    return model_of(unit)
