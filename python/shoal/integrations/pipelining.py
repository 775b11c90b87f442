"""What torch.distributed.pipelining needs of a sharded stage, beyond FSDP2's public methods."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from shoal._torch import patches
from shoal.fsdp._parameters import fsdp_param_of


def prepare_schedules() -> None:
    """A schedule turns off the sync of gradients before each of its backwards, and that call leads here."""
    if "torch.distributed.pipelining.stage" in sys.modules:
        _patch_split_backward()


class _Weight:
    """What a split backward needs of a whole parameter: its node in the graph, and a place for its gradient."""

    requires_grad = True

    def __init__(self, whole: torch.Tensor) -> None:
        self.whole = whole
        self.grad_fn = torch.autograd.graph.get_gradient_edge(whole).node
        self.grad: torch.Tensor | None = None


def _as_in_graph(parameters: Iterable[torch.Tensor]) -> list[Any]:
    weights: list[Any] = []
    for each in parameters:
        if (fsdp_param := fsdp_param_of(each)) is None:
            weights.append(each)
        else:
            wholes = [part.parameter.whole for part in fsdp_param.slices] or [fsdp_param.whole]
            weights += [_Weight(whole) for whole in wholes if whole is not None and whole.requires_grad]
    return weights


@functools.cache
def _patch_split_backward() -> None:
    """Zero-bubble schedules look for a stage's parameters in its graph, where they would not find shards."""
    patches.wrap(patches.SPLIT_BACKWARD, _backward_for_inputs, _backward_for_weights)


def _backward_for_inputs(stock: Callable[..., Any], outputs: Any, gradients: Any, inputs: Any, weights: Any) -> Any:
    return stock(outputs, gradients, inputs, iter(_as_in_graph(weights)))


def _backward_for_weights(stock: Callable[..., Any], weights: Any, *args: Any, **kwargs: Any) -> Any:
    found = _as_in_graph(weights)
    result = stock(iter(found), *args, **kwargs)
    if reached := [each for each in found if isinstance(each, _Weight) and each.grad is not None]:
        torch.autograd.backward([each.whole for each in reached], [each.grad for each in reached])
    return result
