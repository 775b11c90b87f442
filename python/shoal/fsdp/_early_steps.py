"""The optimizer's step inside backward."""

import contextlib
import functools
from typing import Any

import torch
from torch import optim

from shoal._torch import private
from shoal._torch.shards.optimizers import has_foreign_pre_hooks, units_of
from shoal._torch.untraced import untraced
from shoal.fsdp._adamw import AdamW
from shoal.fsdp._model import model_of

# They treat each parameter on its own, and count its steps in its own state.
_SEPARABLE = (
    *(AdamW, optim.AdamW, optim.Adam, optim.SGD, optim.RMSprop, optim.Adagrad),
    *(optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop),
)


@untraced
def backward_and_step(loss: torch.Tensor, optimizer: optim.Optimizer) -> None:
    """Does what `loss.backward()`, `optimizer.step()` and `optimizer.zero_grad()` do, with the same result.

    Each unit is stepped as soon as it is reduced, and its gradients are freed, so they never all exist. That leaves no
    moment at which to clip them. If it raises, some units may have been stepped.
    """
    if type(optimizer) not in _SEPARABLE:
        raise TypeError(
            f"shoal: {type(optimizer).__name__} may need all gradients at once, so give it an ordinary backward and "
            f"step. backward_and_step takes {', '.join(dict.fromkeys(kind.__name__ for kind in _SEPARABLE))}."
        )
    if has_foreign_pre_hooks(optimizer) or _has_foreign_wrapper(optimizer):
        raise ValueError(
            "shoal: backward_and_step cannot show all gradients to a hook before the optimizer's step, or to a wrapper "
            "around it. Give this optimizer an ordinary backward and step."
        )
    groups = {id(each): index for index, group in enumerate(optimizer.param_groups) for each in group["params"]}
    with contextlib.ExitStack() as stack:
        for core in dict.fromkeys(model_of(unit).core for unit in units_of(optimizer)):
            core.set_stepper(functools.partial(_step_part, optimizer, groups))
            stack.callback(core.set_stepper, None)
        torch.autograd.backward(loss)
    optimizer.step()
    optimizer.zero_grad()


def _has_foreign_wrapper(optimizer: optim.Optimizer) -> bool:
    """A scheduler's wrapper only notes that a step was made."""
    step = vars(optimizer).get("step")
    is_schedulers = hasattr(step, private.SCHEDULER_MARK) and getattr(step, "__wrapped__", None) is type(optimizer).step
    return step is not None and not is_schedulers


@untraced
def _step_part(optimizer: optim.Optimizer, groups: dict[int, int], shards: list[torch.Tensor]) -> None:
    shards = [each for each in shards if id(each) in groups]
    everything = optimizer.param_groups
    narrowed: dict[int, dict[str, Any]] = {}
    for shard in shards:
        index = groups[id(shard)]
        if index not in narrowed:
            narrowed[index] = {**everything[index], "params": []}
        narrowed[index]["params"].append(shard)
    step: Any = type(optimizer).step
    optimizer.param_groups = list(narrowed.values())
    try:
        # Without the wrapper that runs hooks. They run once, with the step that follows the backward.
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)
    finally:
        optimizer.param_groups = everything
    for shard in shards:
        shard.grad = None
