"""Lets the engine call the objects that FSDP2 takes for custom communication."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.untraced import untraced
from shoal.fsdp._mesh import Groups, twin_of


class CustomComms:
    """What a program has put into one unit's communication. The engine holds it weakly.

    `groups` starts with the unit's own, and has those of all its parameters.
    """

    def __init__(self, core: native.Unit, groups: Sequence[Groups]) -> None:
        self._core = core
        self.meshes = {(each.shard, each.replicas): each for each in groups}
        self.groups = groups[0]
        self.collectives: dict[str, _Collective | None] = {}
        self.all_reduce_hook: Callable[[torch.Tensor], None] | None = None
        self.scatters_apart = False
        self._hook: Any = None
        self._rework: Any = None

    def copy(self, other: "CustomComms") -> None:
        self.set_separate_group(other.scatters_apart)
        for kind, collective in other.collectives.items():
            self.set_collective(kind, collective and collective.comm)
        self.all_reduce_hook, self._hook, self._rework = other.all_reduce_hook, other._hook, other._rework

    def _require_one_mesh(self, method: str) -> None:
        if len(self.meshes) > 1:
            raise ValueError(
                f"shoal: {method} serves one mesh, and the parameters of {self._core.owner.name} lie on several"
            )

    def set_collective(self, kind: str, comm: Any) -> None:
        """`kind` is all_gather, reduce_scatter or all_reduce."""
        self._require_one_mesh(f"set_custom_{kind}")
        if (self.groups.replicas if kind == "all_reduce" else self.groups.shard) is None:
            raise ValueError(
                f"shoal: set_custom_{kind} has nothing to replace, because {self._core.owner.name} runs no {kind}"
            )
        collective = None if comm is None else _Collective(kind, comm, self)
        getattr(self._core.controls, f"set_custom_{kind}")(collective)
        self.collectives[kind] = collective

    def set_all_reduce_hook(self, hook: Callable[[torch.Tensor], None]) -> None:
        self._require_one_mesh("set_all_reduce_hook")
        # Not every callable can be held weakly.
        self.all_reduce_hook, self._hook = hook, functools.partial(hook)
        self._core.controls.set_all_reduce_hook(self._hook)

    def set_separate_group(self, enable: bool) -> None:
        self.scatters_apart, device = enable, self.groups.device
        for group in dict.fromkeys(shard for shard, _ in self.meshes if shard):
            self._core.set_scatter_group(
                native.Group(group, device), native.Group(twin_of(group), device) if enable else None
            )

    def set_input_function(self, function: Any, dtype: torch.dtype | None) -> None:
        self._rework = function and functools.partial(_through_input_function, function, dtype)
        self._core.controls.set_gradient_rework(self._rework)


class _Collective:
    def __init__(self, kind: str, comm: Any, owner: CustomComms) -> None:
        self.name = getattr(comm, "__name__", type(comm).__name__)
        if not callable(comm) or not (kind == "all_reduce" or hasattr(comm, "allocate")):
            raise TypeError(f"shoal: a custom {kind} must be callable and have `allocate`, unlike {self.name}")
        self._kind, self.comm, self._owner = kind, comm, owner

    @untraced
    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> Any:
        # As in FSDP2, an all-reduce works on the reduce-scatter's output.
        source = self._owner.collectives.get("reduce_scatter") if self._kind == "all_reduce" else self
        return (source.comm.allocate if source else torch.empty)((numel,), dtype=dtype, device=device)

    @untraced
    def run(self, output: torch.Tensor, source: torch.Tensor) -> None:
        groups, add = self._owner.groups, dist.ReduceOp.SUM
        if self._kind == "all_gather":
            work = self.comm(output_tensor=output, input_tensor=source, group=groups.shard, async_op=False)
        elif self._kind == "reduce_scatter":
            group = twin_of(groups.shard) if self._owner.scatters_apart and groups.shard else groups.shard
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


@untraced
def _through_input_function(
    function: Any, dtype: torch.dtype | None, given: list[tuple[torch.Tensor, list[int], int]], ranks: int
) -> list[torch.Tensor]:
    """Has FSDP2's `set_reduce_scatter_input_fn` fill a buffer in its layout.

    Each gradient is given with its shape and the dimension that is cut, and comes and goes shard by shard.
    """
    gradients, shapes, dims = zip(*given, strict=True)
    shards = [torch.empty(shape or 1, device="meta").chunk(ranks, dim) for shape, dim in zip(shapes, dims, strict=True)]
    wholes = []
    for gradient, dim, parts in zip(gradients, dims, shards, strict=True):
        flat = gradient.flatten().split([part.numel() for part in parts])
        wholes.append(torch.cat([each.view(part.shape) for each, part in zip(flat, parts, strict=True)], dim))
    fill = function(wholes, shard_dims=list(dims), world_size=ranks)
    widths = [parts[0].numel() for parts in shards]
    dtype = dtype or functools.reduce(torch.promote_types, (each.dtype for each in gradients))
    fill(buffer := gradients[0].new_empty(ranks * sum(widths), dtype=dtype))
    results = []
    for rows, dim, parts in zip(buffer.view(ranks, -1).split(widths, 1), dims, shards, strict=True):
        pairs = zip(rows, parts, strict=False)
        results.append(
            torch.cat([row.view(parts[0].shape).narrow(dim, 0, part.shape[dim]).flatten() for row, part in pairs])
        )
    return results
