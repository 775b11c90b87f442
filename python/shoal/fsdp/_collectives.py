"""Lets the engine call the objects that FSDP2 takes for custom communication."""

from typing import Any

import torch
import torch.distributed as dist

from shoal.fsdp._mesh import Groups


class Collective:
    """`others` has the unit's custom collectives by kind: all_gather, reduce_scatter and all_reduce."""

    def __init__(self, kind: str, comm: Any, groups: Groups, others: "dict[str, Collective | None]") -> None:
        self.name = getattr(comm, "__name__", type(comm).__name__)
        if not callable(comm) or not (kind == "all_reduce" or hasattr(comm, "allocate")):
            raise TypeError(f"shoal: a custom {kind} must be callable and have `allocate`, unlike {self.name}")
        self._kind, self.comm, self._groups, self._others = kind, comm, groups, others

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> Any:
        # As in FSDP2, an all-reduce works on the reduce-scatter's output.
        source = self._others.get("reduce_scatter") if self._kind == "all_reduce" else self
        return (source.comm.allocate if source else torch.empty)((numel,), dtype=dtype, device=device)

    def run(self, output: torch.Tensor, source: torch.Tensor) -> None:
        groups, add = self._groups, dist.ReduceOp.SUM
        if self._kind == "all_gather":
            work = self.comm(output_tensor=output, input_tensor=source, group=groups.shard, async_op=False)
        elif self._kind == "reduce_scatter":
            work = self.comm(output_tensor=output, input_tensor=source, group=groups.shard, op=add)
        else:
            work = self.comm(output, group=groups.replicas, op=add)
        if hasattr(work, "wait"):
            work.wait()
