"""Checks that a program has itself reduced the gradients of the parameters that it added after sharding."""

import weakref

import torch

from shoal._C import fsdp as native
from shoal.fsdp._census import Census
from shoal.fsdp._mesh import Groups, all_reduce_max

_censuses: weakref.WeakKeyDictionary[Census, Groups] = weakref.WeakKeyDictionary()


def note_strays(census: Census, groups: Groups) -> None:
    if census.strays:
        _censuses[census] = groups


def check_strays(optimizer: torch.optim.Optimizer) -> None:
    """A collective, if it is about to step any."""
    if not _censuses:
        return
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for census, groups in list(_censuses.items()):
        strays = {name: each for name, each in census.strays.items() if id(each) in held and each.requires_grad}
        if strays:
            _check_alike(strays, groups)


def _check_alike(strays: dict[str, torch.nn.Parameter], groups: Groups) -> None:
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in strays.values()]
    digests = torch.stack([native.spread_digest([], [each], groups.device) for each in gradients])
    bounds = torch.stack([digests, -digests])
    all_reduce_max(bounds, groups.mesh, "compare the gradients of parameters that no unit has")
    for name, spread in zip(strays, bounds.sum(0).tolist(), strict=True):
        if spread != 0:
            raise RuntimeError(
                f"shoal: parameter {name} was added or replaced after fully_shard, and its gradient differs between "
                "ranks. Make it before sharding, shard its module, or reduce the gradient before the step."
            )
