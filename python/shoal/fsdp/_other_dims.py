"""What gradients owe on the mesh's dimensions that the engine does not reduce over, such as tensor parallelism's."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Placement

from shoal._backend import label
from shoal._torch import private
from shoal.fsdp._dtensors import local_of, make_dtensor, make_spec
from shoal.fsdp._parameters import Managed
from shoal.fsdp._placing import Placing
from shoal.fsdp._wrappers import plain_values


def settle_gradient(
    parameter: Managed, gradient: torch.Tensor | None, dtype: torch.dtype | None, *, may_be_unused: bool
) -> torch.Tensor | None:
    """Makes a plain tensor of a whole parameter's gradient. One that is partial, as a norm's is under sequence
    parallelism, is summed in `dtype`. With `may_be_unused`, ranks that have no gradient take part in that."""
    placing = parameter.placing
    gradient = None if gradient is None else _without_subclass(gradient)
    if placing.outer is None:
        return gradient
    placements = placing.gradient or getattr(gradient, "placements", None)
    whole = parameter.whole
    if may_be_unused and whole is not None and whole.requires_grad:
        placements = placing.gradient or _agree_on_placements(placing, placements)
        if gradient is None and placements is not None:
            gradient = torch.zeros(placing.whole_shape, dtype=dtype or whole.dtype, device=placing.groups.device)
    if gradient is None or placements is None:
        return gradient
    wanted = list(placements)
    for index, needed in enumerate(placing.outer.placements):
        # The engine adds up the data parallel ranks' parts.
        if index in placing.other_dims or not wanted[index].is_partial():
            wanted[index] = needed
    plain = _without_subclass(local_of(gradient))
    if tuple(wanted) == placements:
        return plain
    if dtype is not None and plain.is_floating_point():
        plain = plain.to(dtype)
    gradient = make_dtensor(plain, make_spec(placing.outer.mesh, placements, placing.spec.shape, plain.dtype))
    remedy = "ranks that differ in using it need set_reduce_scatter_unused_params(True)"
    with label(f"sum the gradient of {parameter.names[0]}; {remedy}"):
        return _without_subclass(local_of(gradient.redistribute(placements=wanted)))


def _without_subclass(tensor: torch.Tensor) -> torch.Tensor:
    """Other than DTensor. The result of a collective is waited for."""
    if type(tensor) is not torch.Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()
    return tensor if isinstance(tensor, DTensor) else plain_values(tensor)


def _other_groups(placing: Placing) -> list[dist.ProcessGroup]:
    assert placing.outer is not None
    return [placing.outer.mesh.get_group(dim) for dim in placing.other_dims if placing.outer.mesh.size(dim) > 1]


def _agree_on_placements(placing: Placing, own: tuple[Placement, ...] | None) -> tuple[Placement, ...] | None:
    """A rank without a gradient learns on which dimensions the others' are partial."""
    assert placing.outer is not None
    placed = placing.outer.placements
    if not any(placed[dim].is_replicate() for dim in placing.other_dims):
        return own
    flags = torch.tensor([each.is_partial() for each in own or placed], device=placing.groups.device).int()
    for group in _other_groups(placing):
        dist.all_reduce(flags, dist.ReduceOp.MAX, group)
    if own is not None or not any(partial := flags.tolist()):
        return own
    return tuple(Partial() if flag else each for flag, each in zip(partial, placed, strict=True))


class Usage:
    """Gives zeros to the ranks that did not use their part of a parameter while others did, as an expert may go
    unused. Otherwise they would skip its collectives in clipping, and its decay."""

    def __init__(self, shards: Sequence[Managed]) -> None:
        self._by_group: dict[dist.ProcessGroup, list[Managed]] = {}
        for shard in shards:
            for group in _other_groups(shard.placing) if shard.placing.outer is not None else ():
                self._by_group.setdefault(group, []).append(shard)

    def __bool__(self) -> bool:
        return bool(self._by_group)

    def share(self) -> None:
        """A collective, after a backward that reduced gradients."""
        for group, members in self._by_group.items():
            shards = [each.sharded for each in members if isinstance(each.sharded, DTensor)]
            have = [each.grad is not None for each in shards]
            flags = torch.tensor(have, dtype=torch.uint8).to(members[0].placing.groups.device, non_blocking=True)
            with label("find the parameters that only some ranks used"):
                dist.all_reduce(flags, dist.ReduceOp.MAX, group)
            if all(has or not shard.requires_grad for has, shard in zip(have, shards, strict=True)):
                continue  # Reading the answer would stall a device.
            for shard, has, used in zip(shards, have, flags.tolist(), strict=True):
                if used and not has:
                    own = private.local_tensor(shard)
                    zeros = torch.zeros(own.shape, dtype=shard.grad_dtype or own.dtype, device=own.device)
                    shard.grad = make_dtensor(zeros, private.spec(shard))
