"""What optimizers need in order to be right, and fast, on sharded parameters."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal.fsdp._mesh import all_reduce_max, local_of
from shoal.fsdp._parameters import managed_of
from shoal.fsdp._unit import Unit

# Their steps treat each element alone, and get all their tensors, state included, from `_init_group`.
_ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW)

_checked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
_unsharded: weakref.WeakSet[Unit] = weakref.WeakSet()


def check_at_next_step() -> None:
    _register_hook()
    _checked.clear()


def reshard_before_step(unit: Unit) -> None:
    _unsharded.add(unit)


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if optimizer not in _checked:
        for parameter in _parameters_of(optimizer):
            if (managed := managed_of(parameter)) and parameter is managed.whole:
                raise RuntimeError(
                    f"shoal: the optimizer holds the unsharded {managed.names[0]}, so it would train nothing. "
                    "Make the optimizer after fully_shard."
                )
        if type(optimizer) in _ELEMENTWISE and any(map(managed_of, _parameters_of(optimizer))):
            vars(optimizer)["_init_group"] = functools.partial(_list_local_tensors, weakref.ref(optimizer))
        _checked.add(optimizer)
    # While a unit is unsharded, other ranks may be reading the shard that the step is about to write.
    if _unsharded:
        for unit in dict.fromkeys(each.unit for each in map(managed_of, _parameters_of(optimizer)) if each):
            if unit in _unsharded:
                _unsharded.discard(unit)
                unit.reshard()


def _list_local_tensors(reference: Callable[[], Any], group: dict[str, Any], *lists: list[Any]) -> Any:
    """Hands the step local tensors. The arithmetic is the same, and DTensor's dispatch costs more than it does."""
    optimizer = reference()
    result = type(optimizer)._init_group(optimizer, group, *lists)
    operands = [tensors for tensors in lists[:-1] if tensors]  # The last list has the step counts.
    if not operands or group["differentiable"] or torch.compiler.is_compiling():
        return result
    layouts = [[each._spec.placements if type(each) is DTensor else None for each in tensors] for tensors in operands]
    if all(layout == layouts[0] for layout in layouts):
        for tensors in operands:
            tensors[:] = [each._local_tensor if type(each) is DTensor else each for each in tensors]
    return result


class GradScaler(torch.amp.GradScaler):
    """Loss scaling for float16. If any rank's shard of any gradient overflows, every rank skips the step.

    PyTorch's own class lets ranks disagree when the first parameter is replicated, as a scalar is.
    """

    def __init__(self, device: str | None = None, *args: Any, **kwargs: Any) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        super().__init__(device or (accelerator.type if accelerator else "cpu"), *args, **kwargs)

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        parameters = _parameters_of(optimizer)
        batches: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                if gradient.dtype == torch.float16 and not allow_fp16:
                    raise ValueError("shoal: float16 gradients cannot be unscaled. Use float32 weights and mp_policy.")
                local = gradient._values() if gradient.is_sparse else local_of(gradient)
                batches.setdefault((local.device, local.dtype), []).append(local.detach())
        for (device, _), gradients in batches.items():
            found = torch.zeros_like(found_inf, device=device)
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, inv_scale.to(device))
            found_inf.copy_(torch.maximum(found_inf, found.to(found_inf.device)))
        for mesh in dict.fromkeys(each.device_mesh for each in parameters if isinstance(each, DTensor)):
            all_reduce_max(found_inf, mesh)
        return {found_inf.device: found_inf}
