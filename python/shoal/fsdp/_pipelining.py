"""What torch.distributed.pipelining needs of a sharded stage, beyond FSDP2's public methods."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed.fsdp as fsdp2
from torch import nn
from torch.distributed._composable.contract import STATE_KEY

from shoal.fsdp._parameters import managed_of

# The key of FSDP2's state in a module.
_STOCK_FULLY_SHARD = inspect.unwrap(fsdp2.fully_shard)


class State:
    """Stands in for the parts of FSDP2's private state that schedules read. Before torch 2.16 they end a step by it."""

    __slots__ = ("_module",)
    _state_ctx = SimpleNamespace(all_states=())
    _modules_to_run_forward = ()

    def __init__(self, module: nn.Module) -> None:
        object.__setattr__(self, "_module", module)

    @property
    def _comm_ctx(self) -> object:
        """Only its identity is read."""
        return self._module._shoal_unit.tree

    def _root_post_backward_final_callback(self) -> None:
        self._module.finalize_backward()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _refuse(name)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        _refuse(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self._module,)


def _refuse(name: str) -> NoReturn:
    raise NotImplementedError(
        f"shoal: this needs {name} of FSDP2's private state, which a module sharded by Shoal lacks"
    )


def prepare_stage(module: nn.Module) -> None:
    """A schedule turns off the sync of gradients before each of its backwards, and that call leads here."""
    if (stage := sys.modules.get("torch.distributed.pipelining.stage")) is None:
        return
    _patch_split_backward(stage)
    module.__dict__.setdefault(STATE_KEY, {})[_STOCK_FULLY_SHARD] = State(module)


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
        if (managed := managed_of(each)) is None:
            weights.append(each)
        else:
            wholes = [part.parameter.whole for part in managed.slices] or [managed.whole]
            weights += [_Weight(whole) for whole in wholes if whole is not None and whole.requires_grad]
    return weights


@functools.cache
def _patch_split_backward(stage: Any) -> None:
    """Zero-bubble schedules look for a stage's parameters in its graph, where they would not find shards."""
    for_inputs, for_weights = stage.stage_backward_input, stage.stage_backward_weight
    stage.stage_backward_input = functools.partial(_backward_for_inputs, for_inputs)
    stage.stage_backward_weight = functools.partial(_backward_for_weights, for_weights)


def _backward_for_inputs(stock: Callable[..., Any], outputs: Any, gradients: Any, inputs: Any, weights: Any) -> Any:
    return stock(outputs, gradients, inputs, iter(_as_in_graph(weights)))


def _backward_for_weights(stock: Callable[..., Any], weights: Any, *args: Any, **kwargs: Any) -> Any:
    found = _as_in_graph(weights)
    result = stock(iter(found), *args, **kwargs)
    if reached := [each for each in found if isinstance(each, _Weight) and each.grad is not None]:
        torch.autograd.backward([each.whole for each in reached], [each.grad for each in reached])
    return result
