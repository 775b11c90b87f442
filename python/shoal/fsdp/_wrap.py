"""Chooses units by an `auto_wrap_policy`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.composable import is_claimed
from shoal.fsdp._parameters import fsdp_param_of

# Given a module, whether the question is about its children, and how many elements in it no unit has. The answer may
# be a dictionary of arguments for that unit.
_Decision = Callable[[nn.Module, bool, int], Any]


def can_be_called(module: nn.Module) -> bool:
    """A container with no forward is never called, so only `unshard()` would give it its weights."""
    containers = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
    return not isinstance(module, containers) or type(module).forward is not nn.Module.forward


def make_inner_units(
    top: nn.Module, policy: Any, ignored: frozenset[nn.Parameter], make: Callable[[nn.Module, Any], None]
) -> None:
    """Calls `make` with each submodule to shard, innermost first, and with its own arguments."""
    decide = _as_decision(top, policy)
    modules: list[nn.Module] = []
    described: list[native.ModuleDescription] = []
    numbers: dict[torch.Tensor, int] = {}

    def describe(module: nn.Module, parent: int) -> None:
        free = [p for p in module.parameters(recurse=False) if not (p in ignored or fsdp_param_of(p) or is_lazy(p))]
        described.append(native.ModuleDescription(parent, [numbers.setdefault(each, len(numbers)) for each in free]))
        modules.append(module)
        own = len(modules) - 1
        for child in module.children():
            if not is_claimed(child):
                describe(child, own)

    def enters(index: int, numel: int) -> bool:
        return not is_claimed(modules[index]) and bool(decide(modules[index], True, numel))

    def takes(index: int, numel: int) -> bool:
        answer = can_be_called(modules[index]) and decide(modules[index], False, numel)
        if is_taken := bool(answer) or answer == {}:
            make(modules[index], answer if isinstance(answer, dict) else {})
        return is_taken

    describe(top, 0)
    native.choose_units(described, [each.numel() for each in numbers], enters, takes)


def _as_decision(top: nn.Module, policy: Any) -> _Decision:
    if isinstance(policy, type):
        policy = [policy]
    if isinstance(policy, (set, frozenset, list, tuple)) and all(isinstance(kind, type) for kind in policy):
        return lambda module, recurse, _: recurse or isinstance(module, tuple(policy))
    if hasattr(policy, private.run_policy.name):  # ModuleWrapPolicy and CustomPolicy
        chosen = private.run_policy(policy)(top, set(), {})
        return lambda module, recurse, _: recurse or chosen.get(module)
    if not callable(policy):
        raise TypeError(f"shoal: auto_wrap_policy must be module classes, a predicate or a policy, not {policy!r}")
    try:
        inspect.signature(policy).bind(module=top, recurse=True, nonwrapped_numel=0)
    except TypeError:
        return lambda module, recurse, _: recurse or policy(module)
    return lambda module, recurse, count: policy(module=module, recurse=recurse, nonwrapped_numel=count)
