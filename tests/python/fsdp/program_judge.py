"""Runs a random program on both sides, judges the outcome, and shrinks a program that fails."""

import dataclasses
import enum
import re
import traceback

import torch
import torch.distributed as dist
from program_actions import NAMES
from program_sides import ROWS, Plain, Sharded, Skip
from torch.distributed.tensor import DTensor
from twins import local

import shoal

NAMES_A_PARAMETER = re.compile("|".join(map(re.escape, (*NAMES, "extra.weight", "_flat_param_"))))
# An unsynced gradient is not in `grad` yet, and a failure or a load drops it. Such statements wait for the sync.
NEEDS_SYNCED_GRADIENTS = re.compile(r"\.grad\b|optimizer|clip_grad|hook\(|raises_in|kept\[|load\(|inputs=|extra|twin")
RAW_WRITE = re.compile(r"^[\w.\[\]]+\.data(\.\w+_\(| \*=)")
SYNCS = re.compile(r"^(train|loss)\(model\b")


class Verdict(enum.IntEnum):
    SAME = 0
    REFUSED = 1
    UNCLEAR_ERROR = 2
    DIFFERENT = 3


class Difference(Exception):
    pass


def _pairs(sharded, plain):
    """What must be equal. Looks without changing the engine's state, which would hide faults."""
    while plain.seen:
        yield "a result", sharded.seen.pop(), plain.seen.pop()[dist.get_rank() * ROWS :][:ROWS]
    for slot, expected in () if plain.unsynced else plain.scope["kept"].items():
        yield f"kept[{slot}]", sharded.scope["kept"][slot], expected
    parameters = dict(sharded.scope["model"].named_parameters())
    for name, expected in plain.scope["model"].named_parameters():
        if isinstance(actual := parameters.get(name), DTensor):
            if (actual.dtype, actual.requires_grad) != (expected.dtype, expected.requires_grad):
                raise Difference(f"{name} has dtype {actual.dtype} and requires_grad={actual.requires_grad}")
            yield name, actual, expected
            if not plain.unsynced:
                yield f"the gradient of {name}", actual.grad, expected.grad


def _own_rows(shard, whole):
    if not isinstance(shard, DTensor) or shard._spec.placements[-1].is_replicate():
        return whole
    mesh = shard._spec.mesh
    count = -(-len(whole) // mesh.size(-1))
    return whole[mesh.get_coordinate()[-1] * count :][:count]


def _close(actual, expected):
    return actual.shape == expected.shape and torch.allclose(actual.double(), expected.double(), rtol=1e-3, atol=1e-4)


@torch.no_grad()
def _compare_sides(sharded, plain):
    found = []
    for what, actual, expected in _pairs(sharded, plain):
        if (actual is None) != (expected is None):
            raise Difference(f"{what} is {actual}, not {expected}")
        if actual is not None:
            found.append((what, local(actual), _own_rows(actual, expected)))
    # One comparison of everything is several times faster.
    if found and not _close(*(torch.cat([each[side].reshape(-1) for each in found]) for side in (1, 2))):
        what, actual, expected = next(each for each in found if not _close(*each[1:]))
        raise Difference(f"{what} is {actual}, not {expected}")


def _run_line(line, sharded, plain):
    """Returns False if the program cannot go on in one process either."""
    drops_from_aliases = "zero_grad" in line and plain.scope["kept"]
    if plain.unsynced and (NEEDS_SYNCED_GRADIENTS.search(line) or drops_from_aliases):
        _run_line("train(model, 0)", sharded, plain)
    code = compile(line, "<program>", "exec")
    try:
        exec(code, plain.scope)
    except (Skip, NameError, KeyError, AttributeError):
        return True
    except RuntimeError as error:
        if "modified by an inplace operation" in str(error):
            try:
                exec(code, sharded.scope)
            except RuntimeError:
                return False
            raise Difference(f"one process raises: {error}") from None
        return False
    exec(code, sharded.scope)
    if SYNCS.search(line) or line == "model.zero_grad()":
        plain.unsynced = False
    return True


def _agree(verdict):
    worst = torch.tensor(int(verdict))
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return Verdict(int(worst))


def _shards_of(sharded):
    return [local(parameter).detach().clone() for parameter in sharded.scope["model"].parameters()]


def _reshard_after_an_uneven_write(sharded, before):
    """A collective. Kept weights would be refused only on the ranks that the write changed, and the others go on."""
    writers = torch.tensor(int(not all(map(torch.equal, before, _shards_of(sharded)))))
    dist.all_reduce(writers)
    if 0 < writers < dist.get_world_size():
        for module in sharded.scope["model"].modules():
            if isinstance(module, shoal.FSDPModule):
                module.reshard()


def judge(program, folder):
    """A collective. Returns the worst verdict of any rank, and this rank's reason."""
    sharded, plain = Sharded(program.layout, folder), Plain(program.layout, folder)
    ending = ("with torch.no_grad(): see(model(x(0)))", "model.zero_grad()", "kept.update(model.state_dict())")
    for line in (*program.lines, *ending):
        verdict, reason, goes_on = Verdict.SAME, "", False
        before = _shards_of(sharded) if sharded.keeps_weights and RAW_WRITE.search(line) else None
        try:
            if goes_on := _run_line(line, sharded, plain):
                _compare_sides(sharded, plain)
        except Difference as difference:
            verdict, reason = Verdict.DIFFERENT, f"After `{line}`, {difference}"
        except Exception as error:
            clear = isinstance(error, RuntimeError | ValueError) and NAMES_A_PARAMETER.search(str(error))
            verdict = Verdict.REFUSED if clear else Verdict.UNCLEAR_ERROR
            reason = str(error) if clear else f"`{line}` raised {traceback.format_exc(limit=-2)}"
        verdict = _agree(verdict)
        if verdict != Verdict.SAME or not goes_on:
            break
        if before is not None:
            _reshard_after_an_uneven_write(sharded, before)
    return verdict, reason


def shrink(program, verdict, folder):
    """A collective. Drops statements and options for as long as the verdict stays."""
    simplest = {"units": {}, "tied": False, "replicas": 1, "reshard_after_forward": None, "use_orig_params": True}
    while True:
        lines, layout = program.lines, program.layout
        shorter = (
            dataclasses.replace(program, lines=lines[:index] + lines[index + 1 :]) for index in range(len(lines))
        )
        simpler = (
            dataclasses.replace(program, layout=layout | {key: simplest.get(key, False)})
            for key, value in layout.items()
            if value != simplest.get(key, False)
        )
        smaller = next((each for each in (*shorter, *simpler) if judge(each, folder)[0] == verdict), None)
        if smaller is None:
            return program
        program = smaller
