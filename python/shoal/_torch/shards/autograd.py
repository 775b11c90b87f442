"""Makes the `inputs` of a backward mean what they do in one process.

A model's graph leads to its whole parameters, so autograd would find no path to a shard, and say nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shoal._torch import patches
from shoal._torch.untraced import untraced
from shoal.fsdp._parameters import FSDPParam, fsdp_param_of
from shoal.fsdp._unit import owner_of


@functools.cache
def install() -> None:
    run = patches.stock(patches.BACKWARD)

    @functools.wraps(run)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 4 and args[4] and (wanted := _parameters_behind(args[4])):
            return _run_with_wholes(run, wanted, args, kwargs)
        return run(*args, **kwargs)

    patches.replace(patches.BACKWARD, torch.compiler.disable(run_backward, recursive=False))


@untraced
def _parameters_behind(inputs: tuple[Any, ...]) -> list[tuple[int, FSDPParam]]:
    return [
        (index, part.parameter)
        for index, value in enumerate(inputs)
        if (shard := fsdp_param_of(value)) and value is shard.sharded
        for part in shard.slices
        if part.parameter.whole is not None and part.parameter.whole.requires_grad
    ]


@untraced
def _run_with_wholes(
    run: Callable[..., Any], wanted: list[tuple[int, FSDPParam]], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    inputs = args[4]
    extended = (*inputs, *(parameter.whole for _, parameter in wanted))
    if kwargs["accumulate_grad"]:
        for _, parameter in wanted:
            owner_of(parameter).core.expect_gradient(parameter.index)
        return run(*args[:4], extended, *args[5:], **kwargs)

    allow_unused = args[5]
    results = run(*args[:4], extended, True, *args[6:], **kwargs)
    for (_, parameter), gradient in zip(wanted, results[len(inputs) :], strict=True):
        if gradient is not None:
            raise RuntimeError(
                f"shoal: autograd.grad cannot return the gradient of the sharded parameter {parameter.names[0]}. "
                "Call backward(inputs=...), and read the parameter's grad."
            )
    results = results[: len(inputs)]
    for index, gradient in enumerate(results):
        if gradient is None and not allow_unused:
            unused = shard.names[0] if (shard := fsdp_param_of(inputs[index])) else f"input {index}"
            raise RuntimeError(f"shoal: autograd.grad found no use of {unused}. Pass allow_unused=True to get None.")
    return results
