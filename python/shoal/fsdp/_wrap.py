"""Chooses units by an `auto_wrap_policy`."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from shoal._torch import private
from shoal._torch.composable import is_claimed
from shoal.fsdp._parameters import managed_of, outside_units

# Given a module, whether the question is about its children, and how many elements in it no unit has. The answer may
# be a dictionary of arguments for that unit.
_Decision = Callable[[nn.Module, bool, int], Any]


def can_be_called(module: nn.Module) -> bool:
    """A container with no forward is never called, so only `unshard()` would give it its weights."""
    containers = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
    return not isinstance(module, containers) or type(module).forward is not nn.Module.forward


def choose_units(top: nn.Module, policy: Any, ignored: frozenset[nn.Parameter]) -> Iterator[tuple[nn.Module, Any]]:
    """The submodules to shard, innermost first, each with its own arguments. Shard each before taking the next."""
    decide = _as_decision(top, policy)

    def free_elements(module: nn.Module) -> int:
        held = {p for _, inner in outside_units(module) for p in inner.parameters(recurse=False)}
        free = (p for p in held if p not in ignored and managed_of(p) is None)
        return sum(parameter.numel() for parameter in free if not nn.parameter.is_lazy(parameter))

    def visit(module: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
        if is_claimed(module) or not decide(module, True, free_elements(module)):
            return
        for child in module.children():
            yield from visit(child)
        answer = module is not top and can_be_called(module) and decide(module, False, free_elements(module))
        if answer or answer == {}:
            yield module, answer if isinstance(answer, dict) else {}

    return visit(top)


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
