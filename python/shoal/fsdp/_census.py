"""Finds the parameters that a model has gained since it was sharded, whose gradients nothing would reduce."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from shoal._torch import private
from shoal.fsdp._parameters import fsdp_param_at, fsdp_param_in


class Census(NamedTuple):
    """What the modules of one unit hold. The engine compares the first three before each pass with gradients."""

    sizes: list[tuple[dict[str, Any], int]]
    values: list[tuple[dict[str, Any], str, object]]
    #: Those that are harmless until they are unfrozen.
    frozen: list[torch.Tensor]
    #: Those whose gradients the program may reduce itself, as it can on FSDP2.
    strays: dict[str, nn.Parameter]


def take_census(
    modules: Iterable[tuple[str, nn.Module]], is_ignored: Callable[[dict[str, Any], str], bool], *, allows_strays: bool
) -> Census:
    """Raises if a parameter would train differently on each rank."""
    census = Census([], [], [], {})
    for prefix, module in modules:
        parameters, children = private.parameters(module), private.children(module)
        if not isinstance(parameters, dict):
            continue  # TorchScript's modules cannot gain any.
        census.sizes.extend([(children, len(children)), (parameters, len(parameters))])
        census.values.extend((children, key, inner) for key, inner in children.items())
        for key, value in parameters.items():
            if _is_sharded(prefix + key, parameters, key):
                continue
            census.values.append((parameters, key, value))
            # A plain tensor comes from functional_call, and is this rank's own, like an input.
            if not isinstance(value, nn.Parameter) or is_ignored(parameters, key):
                continue
            if allows_strays:
                census.strays[prefix + key] = value
            elif value.requires_grad:
                raise RuntimeError(
                    f"shoal: parameter {prefix}{key} was {'replaced' if fsdp_param_in(parameters, key) else 'added'} "
                    "after fully_shard, so its gradient would not be reduced. Make it before sharding, freeze it, or "
                    "put it in a new module and shard that."
                )
            else:
                census.frozen.append(value)
    return census


def _is_sharded(name: str, parameters: dict[str, Any], key: str) -> bool:
    expected, held = fsdp_param_in(parameters, key), fsdp_param_at(parameters, key)
    if held is not None and held is not expected:
        raise RuntimeError(
            f"shoal: parameter {name} was tied after fully_shard, or moved there from {held.names[0]}. "
            "Tie, prune or parametrize it before."
        )
    if held is not None and held.sharded is not None and not held.sharded.is_leaf:
        raise RuntimeError(
            f"shoal: parameter {name} was replaced by the result of a computation, and a gradient cannot flow "
            "through a shard. Detach it, or run the model under torch.no_grad()."
        )
    return held is not None or (parameters[key] is None and expected is not None and expected.whole is None)
