"""Judges what ranks make of a random program by what one process does, and shrinks a program that fails."""

import dataclasses
import enum
import math
import re
from typing import NamedTuple

from program_model import Skip
from program_ranks import Stuck
from program_sides import NEEDS_SHARDS, Plain
from program_writer import NAMES, Layout

# A layer that is sharded after the root is a root of its own, so its parameter is just "weight".
NAMES_A_PARAMETER = re.compile("|".join(map(re.escape, (*NAMES, "extra.weight", "unsharded weight,", "_flat_param_"))))
BEGINNING = ("model, optimizer = build()",)
# Brings out what a program has left wrong behind the scenes.
ENDING = (
    "train(model, 0)",
    "optimizer.step()",
    "with torch.no_grad(): see(model(x(0)))",
    "kept.update(model.state_dict())",
)


class Step(NamedTuple):
    statement: str
    # None if the statement raises, since a tensor that backward needs was written.
    values: dict | None
    # The place of its line in the program. One that a careful program puts before a line has half a place less.
    line: float


class Rehearsal(NamedTuple):
    """What one process does."""

    steps: list
    # The places of the lines that it left out, or at which it could not go on.
    skipped: list
    is_complete: bool


class Result(enum.Enum):
    SAME = "gives one process's result"
    REFUSED = "is refused"
    DIFFERENT = "gives another result"
    UNCLEAR_ERROR = "raises an error that names no parameter"
    STUCK = "hangs or crashes"


class Outcome(NamedTuple):
    result: Result
    # The steps that were tried. Unless all went well, the last one is to blame.
    steps: list
    reason: str = ""
    is_promised: bool = True


def rehearse(program):
    plain, steps, skipped = Plain(program.layout, program.ranks, None), [], []

    def execute(statement, line):
        plain.execute(statement)
        steps.append(Step(statement, plain.observe(), line))

    for line, statement in enumerate((*BEGINNING, *(each for _, each in program.lines), *ENDING), -len(BEGINNING)):
        try:
            if program.layout.careful and plain.lacks_sync(statement):
                execute("train(model, 0)", line - 0.5)
            if program.layout.careful and NEEDS_SHARDS.search(statement):
                steps.append(Step("reshard_if_whole(model)", {}, line - 0.5))
            execute(statement, line)
        except (Skip, NameError, KeyError, AttributeError):
            skipped.append(line)
        except RuntimeError as error:
            if "modified by an inplace operation" in str(error):
                steps.append(Step(statement, None, line))
            else:
                skipped.append(line)
            return Rehearsal(steps, skipped, False)
    return Rehearsal(steps, skipped, True)


def _difference(actual, expected):
    if actual is None or expected is None:
        return None if actual is expected else f"is {actual and actual.numbers}, not {expected and expected.numbers}"
    if actual.kind != expected.kind:
        return f"is {actual.kind}, not {expected.kind}"
    shape, numbers = expected.shape, expected.numbers
    if actual.parts > 1:
        count, width = -(-shape[0] // actual.parts), math.prod(shape[1:])
        numbers = numbers[actual.index * count * width :][: count * width]
        shape = (len(numbers) // width, *shape[1:])
    if actual.shape != shape:
        return f"has the shape {actual.shape}, not {shape}"
    if all(abs(one - other) <= 1e-4 + 1e-3 * abs(other) for one, other in zip(actual.numbers, numbers, strict=True)):
        return None
    return f"is {[round(each, 4) for each in actual.numbers]}, not {[round(each, 4) for each in numbers]}"


def _check(step, replies):
    """The result of one step, and its reason."""
    errors = [reply for reply in replies.values() if reply.error]
    if step.values is None:
        if any(issubclass(reply.error, RuntimeError) for reply in errors):
            return Result.SAME, ""
        return Result.DIFFERENT, "one process raises, since a tensor that backward needs was written"
    for reply in errors:
        if not (issubclass(reply.error, RuntimeError | ValueError) and NAMES_A_PARAMETER.search(reply.message)):
            return Result.UNCLEAR_ERROR, reply.where
    if errors:
        return Result.REFUSED, errors[0].message
    for rank, reply in sorted(replies.items()):
        # A rank leaves out the parameters that its modules do not hold as shards.
        for what in (each for each in step.values if each in reply.values):
            if difference := _difference(reply.values[what], step.values[what]):
                return Result.DIFFERENT, f"on rank {rank}, {what} {difference}"
    return Result.SAME, ""


def perform(steps, layout, ranks):
    ranks.begin(layout)
    for count, step in enumerate(steps, 1):
        try:
            replies = ranks.execute(step.statement)
        except Stuck as stuck:
            return Outcome(Result.STUCK, steps[:count], str(stuck))
        result, reason = _check(step, replies)
        if result != Result.SAME:
            return Outcome(result, steps[:count], reason, all(reply.is_promised for reply in replies.values()))
    return Outcome(Result.SAME, steps)


def fsdp2_is_right(program, fsdp2):
    """A program that one process cannot take to its ending proves nothing. Nor would a single rank."""
    if program.layout.has_shoals_arguments():
        return False
    rehearsal = rehearse(dataclasses.replace(program, ranks=fsdp2.size))
    return rehearsal.is_complete and perform(rehearsal.steps, program.layout, fsdp2).result == Result.SAME


def _as_far_as(program, outcome):
    return dataclasses.replace(program, lines=program.lines[: math.ceil(outcome.steps[-1].line) + 1])


class Verdict(NamedTuple):
    rehearsal: Rehearsal
    outcome: Outcome
    # Why the outcome is a failure, or "" if it is none.
    charge: str


def judge(program, shoal, fsdp2):
    """Shoal must give one process's result wherever FSDP2 does. Elsewhere it may also refuse, by a parameter's name,
    and may differ after a statement that the docs say is not as in one process. It may never hang or crash."""
    rehearsal = rehearse(program)
    outcome = perform(rehearsal.steps, program.layout, shoal)
    if outcome.result == Result.SAME:
        return Verdict(rehearsal, outcome, "")
    charge = f"On Shoal it {outcome.result.value}"
    # What FSDP2 makes of later lines does not matter.
    if fsdp2_is_right(_as_far_as(program, outcome), fsdp2):
        return Verdict(rehearsal, outcome, f"{charge}, where FSDP2 is right")
    is_excused = outcome.result == Result.REFUSED or not outcome.is_promised
    return Verdict(rehearsal, outcome, "" if is_excused else charge)


def _smaller(program):
    lines, layout = program.lines, program.layout
    for index in reversed(range(len(lines))):
        yield dataclasses.replace(program, lines=lines[:index] + lines[index + 1 :])
    simpler = [{"units": tuple(each for each in layout.units if each != unit)} for unit in layout.units]
    simpler += [{key: getattr(Layout, key)} for key, value in vars(layout).items() if value != getattr(Layout, key)]
    needed = {
        "by_name": layout.has_shoals_arguments(),
        "reshard_after_forward": layout.units and any(re.search(r"\bW\b", action) for action, _ in lines),
    }
    for change in simpler:
        if not any(map(needed.get, change)):
            yield dataclasses.replace(program, layout=dataclasses.replace(layout, **change))


def shrink(program, verdict, shoal, fsdp2):
    """Drops lines and options for as long as the program fails in the same way. Returns it and its verdict."""

    def kind_of(verdict):
        return verdict.charge, re.findall(r"^[\w.]+Error\b", verdict.outcome.reason, re.MULTILINE)

    patience, shoal.patience = shoal.patience, min(shoal.patience, fsdp2.patience)  # It may hang many times.
    while True:
        program = _as_far_as(program, verdict.outcome)
        trials = ((each, judge(each, shoal, fsdp2)) for each in _smaller(program))
        if (found := next((each for each in trials if kind_of(each[1]) == kind_of(verdict)), None)) is None:
            shoal.patience = patience
            return program, verdict
        program, verdict = found


def describe(program, verdict):
    statements = [step.statement for step in verdict.outcome.steps]
    title = f"# Program {program.seed} on {program.ranks} ranks, with Layout({program.layout})"
    return "\n".join([title, *statements, f"# {verdict.charge}: {verdict.outcome.reason}"])
