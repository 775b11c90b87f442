"""Finds the parameters that a model has gained since it was sharded, whose gradients nothing would reduce."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from shoal._torch import private
from shoal.fsdp._parameters import managed_at, managed_in
from shoal.fsdp._shared_memory import Overlap


class Census:
    """What the modules of one unit hold, in a form that the engine compares before each pass with gradients.

    With `allows_strays` the program may reduce the gradients of such parameters itself, as it can on FSDP2.

    Raises:
        RuntimeError: A parameter would train differently on each rank.
    """

    def __init__(
        self,
        modules: Iterable[tuple[str, nn.Module]],
        is_ignored: Callable[[dict[str, Any], str], bool],
        overlaps: Iterable[Overlap],
        *,
        allows_strays: bool,
    ) -> None:
        self._allows_strays = allows_strays
        self.strays: dict[str, nn.Parameter] = {}
        self.sizes: list[tuple[dict[str, Any], int]] = []
        self.values: list[tuple[dict[str, Any], str, object]] = []
        # Those that are harmless until they are unfrozen.
        self.frozen: list[torch.Tensor] = [shard for each in overlaps for shard in each.must_stay_frozen()]
        for prefix, module in modules:
            if not isinstance(private.parameters(module), dict):
                continue  # TorchScript's modules cannot gain any.
            self.sizes += [
                (private.children(module), len(private.children(module))),
                (private.parameters(module), len(private.parameters(module))),
            ]
            self.values += [(private.children(module), key, inner) for key, inner in private.children(module).items()]
            for key in private.parameters(module):
                self._count(prefix + key, private.parameters(module), key, is_ignored(private.parameters(module), key))

    def _count(self, name: str, parameters: dict[str, Any], key: str, ignored: bool) -> None:
        value, expected, held = parameters[key], managed_in(parameters, key), managed_at(parameters, key)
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
        if held is not None or (value is None and expected is not None and expected.whole is None):
            return
        self.values.append((parameters, key, value))
        # A plain tensor comes from functional_call, and is this rank's own, like an input.
        if ignored or not isinstance(value, nn.Parameter):
            return
        if self._allows_strays:
            self.strays[name] = value
            return
        if value.requires_grad:
            raise RuntimeError(
                f"shoal: parameter {name} was {'replaced' if expected else 'added'} after fully_shard, so its gradient "
                "would not be reduced. Make it before sharding, freeze it, or put it in a new module and shard that."
            )
        self.frozen.append(value)
