"""Lets the engine call the objects that FSDP2 takes for custom communication."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from shoal._torch import private
from shoal._torch.untraced import untraced
from shoal.fsdp._mesh import Groups, twin_of
from shoal.fsdp._placing import Placing


class Collective:
    """`others` has the unit's custom collectives by kind: all_gather, reduce_scatter and all_reduce."""

    def __init__(self, kind: str, comm: Any, groups: Groups, others: "dict[str, Collective | None]") -> None:
        self.name = getattr(comm, "__name__", type(comm).__name__)
        if not callable(comm) or not (kind == "all_reduce" or hasattr(comm, "allocate")):
            raise TypeError(f"shoal: a custom {kind} must be callable and have `allocate`, unlike {self.name}")
        self._kind, self.comm, self._groups, self._others = kind, comm, groups, others
        self.scatters_apart = False

    @untraced
    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> Any:
        # As in FSDP2, an all-reduce works on the reduce-scatter's output.
        source = self._others.get("reduce_scatter") if self._kind == "all_reduce" else self
        return (source.comm.allocate if source else torch.empty)((numel,), dtype=dtype, device=device)

    @untraced
    def run(self, output: torch.Tensor, source: torch.Tensor) -> None:
        groups, add = self._groups, dist.ReduceOp.SUM
        if self._kind == "all_gather":
            work = self.comm(output_tensor=output, input_tensor=source, group=groups.shard, async_op=False)
        elif self._kind == "reduce_scatter":
            group = twin_of(groups.shard) if self.scatters_apart and groups.shard else groups.shard
            work = self.comm(output_tensor=output, input_tensor=source, group=group, op=add)
        else:
            work = self.comm(output, group=groups.replicas, op=add)
        if hasattr(work, "wait"):
            work.wait()


def symmetric_memory_collectives(groups: Groups, backend: str) -> dict[str, Any]:
    kinds = {"all_gather": "SymmMemAllGather", "reduce_scatter": "SymmMemReduceScatter"}
    if not all(hasattr(private.fsdp2_collectives, name) for name in kinds.values()):
        raise NotImplementedError(f"shoal: torch {torch.__version__} has no collectives on symmetric memory")
    return {kind: getattr(private.fsdp2_collectives, name)(groups.shard, backend) for kind, name in kinds.items()}


def call_on(stream: Any, hook: Callable[[torch.Tensor], None], reduced: torch.Tensor) -> None:
    """Runs `hook` on `stream`, between what the current stream has been given and what it is given next."""
    runtime = torch.get_device_module(reduced.device)
    current = runtime.current_stream()
    stream.wait_stream(current)
    with runtime.stream(stream):
        hook(reduced)
    current.wait_stream(stream)


def through_input_function(
    function: Any, gradients: list[torch.Tensor], placings: list[Placing], dtype: torch.dtype | None
) -> list[torch.Tensor]:
    """Has FSDP2's `set_reduce_scatter_input_fn` fill a buffer in its layout. Gradients come and go shard by shard."""
    if not gradients:
        return []
    ranks = placings[0].groups.shard_size
    shards = [torch.empty(each.whole_shape or 1, device="meta").chunk(ranks, each.dim) for each in placings]
    wholes = []
    for gradient, placing, parts in zip(gradients, placings, shards, strict=True):
        flat = gradient.flatten().split([part.numel() for part in parts])
        wholes.append(torch.cat([each.view(part.shape) for each, part in zip(flat, parts, strict=True)], placing.dim))
    fill = function(wholes, shard_dims=[each.dim for each in placings], world_size=ranks)
    widths = [parts[0].numel() for parts in shards]
    dtype = dtype or functools.reduce(torch.promote_types, (each.dtype for each in gradients))
    fill(buffer := gradients[0].new_empty(ranks * sum(widths), dtype=dtype))
    results = []
    for rows, placing, parts in zip(buffer.view(ranks, -1).split(widths, 1), placings, shards, strict=True):
        pairs = zip(rows, parts, strict=False)
        unpadded = [row.view(parts[0].shape).narrow(placing.dim, 0, part.shape[placing.dim]) for row, part in pairs]
        results.append(torch.cat([each.flatten() for each in unpadded]))
    return results
