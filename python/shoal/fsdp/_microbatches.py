"""A step as a fixed list of microbatches, with the same bits on any number of ranks."""

import operator
import random
import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.shards import clipping
from shoal.fsdp._model import model_of
from shoal.fsdp._parameters import fsdp_param_of
from shoal.fsdp._unit import units_in

_named: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def microbatches(model: nn.Module, count: int, *, seed: int) -> Iterator[int]:
    """Yields this rank's share of the indices below `count`. Make one forward and one backward for each.

    The gradients are then the mean over all of them, with the same bits on any number of ranks. Inside the loop, the
    default generators of torch, `random` and NumPy depend only on `seed` and the index. All ranks call it alike.

    Args:
        model: Holds every sharded module that the loop calls.
        count: Need not be a multiple of the number of ranks, and may be below it.
        seed: Give each step another, such as its number.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    return _indices(model, operator.index(count), operator.index(seed) % 2**64)


def _indices(model: nn.Module, count: int, seed: int) -> Iterator[int]:
    units = units_in(model)
    cores = [each.start() for each in dict.fromkeys(map(model_of, units))]
    plain = [each for each in model.parameters() if each.requires_grad and not fsdp_param_of(each)]
    device = units[0].groups.device if units else next(model.parameters(), torch.empty(0)).device
    everyone: Any = dist.group.WORLD
    world = native.Group(everyone, device) if dist.is_initialized() else None
    clipping.install()
    rounds = native.Microbatches(cores, plain, world, count, seed)
    numpy = sys.modules.get("numpy")
    outside, buffers = (random.getstate(), numpy and numpy.random.get_state()), _versions(model)
    try:
        while (index := rounds.next()) is not None:
            random.seed(own := rounds.seed_of(index))
            if numpy:
                numpy.random.seed(divmod(own, 2**32))
            yield index
    finally:
        rounds.end()
        random.setstate(outside[0])
        if numpy:
            numpy.random.set_state(outside[1])
    if changed := _versions(model).items() - buffers.items():
        _named.add(model)
        warnings.warn(
            f"shoal: a microbatch has changed the buffer {min(changed)[0]}, as batch statistics do. Its values "
            "depend on the number of ranks, and so does all that is computed from them.",
            stacklevel=2,
        )


def _versions(model: nn.Module) -> dict[str, tuple[int, int]]:
    buffers = () if model in _named else model.named_buffers()
    return {name: (id(each), private.version(each)) for name, each in buffers if not each.is_inference()}
