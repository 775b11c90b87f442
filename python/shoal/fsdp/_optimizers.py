"""What optimizers need in order to be right, and fast, on sharded parameters."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shoal._C import fsdp as native
from shoal._torch import patches, private
from shoal._torch.optimizers import catch_up
from shoal._torch.private import lists_its_tensors, steps_as_known
from shoal._torch.untraced import untraced
from shoal.fsdp._adamw import AdamW
from shoal.fsdp._dtensors import local_of
from shoal.fsdp._matrix_optimizers import is_hugging_faces_adafactor, step_shards, stock_step, without_shards
from shoal.fsdp._mesh import all_reduce_max
from shoal.fsdp._parameters import managed_of
from shoal.fsdp._strays import check_strays
from shoal.fsdp._tree import before_writes, tree_of
from shoal.fsdp._unit import Unit, owner_of

# Their steps treat each element alone, and get all their tensors, state included, from `_init_group`.
_ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW, AdamW)


class _Checked(NamedTuple):
    parameter_count: int
    units: list[weakref.ref[Unit]]


_checked: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Checked] = weakref.WeakKeyDictionary()


def check_at_next_step() -> None:
    _register_hooks()
    _checked.clear()


@functools.cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    patches.wrap(patches.PARAMETER_GROUPS, _add_param_group)
    patches.wrap(patches.MATRIX_STEPS, stock_step, stock_step)


def _add_param_group(stock: Callable[..., None], optimizer: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
    stock(optimizer, param_group)
    _take_shards(optimizer.param_groups[-1]["params"])


@untraced
def _take_shards(parameters: list[torch.Tensor]) -> None:
    """After a forward, `parameters()` yields whole ones for the units that keep their weights."""
    for index, parameter in enumerate(parameters):
        managed = managed_of(parameter)
        if managed and parameter is managed.whole and managed.sharded is not None:
            parameters[index] = managed.sharded


def has_foreign_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    shared = private.global_pre_hooks.values()
    return any(hook not in (_before_step, catch_up) for hook in shared) or bool(private.step_pre_hooks(optimizer))


def has_foreign_post_hooks(optimizers: list[torch.optim.Optimizer]) -> bool:
    shared = private.global_post_hooks.values()
    return any(hook is not _after_step for hook in shared) or any(private.step_post_hooks(each) for each in optimizers)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def units_of(optimizer: torch.optim.Optimizer) -> list[Unit]:
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    if optimizer not in _checked or _checked[optimizer].parameter_count != count:
        _checked[optimizer] = _Checked(count, [weakref.ref(unit) for unit in _check(optimizer)])
    return [unit for reference in _checked[optimizer].units if (unit := reference())]


def _check(optimizer: torch.optim.Optimizer) -> list[Unit]:
    units = []
    for parameter in parameters_of(optimizer):
        if managed := managed_of(parameter):
            if parameter is not managed.sharded and (parameter is managed.whole or not isinstance(parameter, DTensor)):
                raise RuntimeError(
                    f"shoal: the optimizer holds the unsharded {managed.names[0]}, so it would train nothing. "
                    "Make the optimizer after fully_shard. With flat shards, call reshard() first."
                )
            units.append(owner_of(managed))
    if units and type(optimizer) in _ELEMENTWISE and lists_its_tensors(type(optimizer)):
        patches.set_on(optimizer, patches.TENSOR_LISTS, functools.partial(_list_local_tensors, weakref.ref(optimizer)))
    kinds = torch.optim.Muon, torch.optim.Adafactor
    needs_matrices = isinstance(optimizer, kinds) or is_hugging_faces_adafactor(optimizer)
    if needs_matrices and not all(unit.settings.use_orig_params for unit in units):
        name = type(optimizer).__name__
        raise RuntimeError(f"shoal: {name} needs matrices, not flat shards. Use use_orig_params=True.")
    for kind in kinds:
        if units and isinstance(optimizer, kind) and steps_as_known(type(optimizer), kind):
            patches.set_on(
                optimizer, patches.TENSOR_LISTS, functools.partial(step_shards, kind, weakref.ref(optimizer))
            )
    return list(dict.fromkeys(units))


def _running_roots(units: list[Unit]) -> list[native.Root]:
    return list(dict.fromkeys(root for unit in units if unit.core.is_running() and (root := tree_of(unit).core)))


@untraced
def _before_step(optimizer: torch.optim.Optimizer, args: Any = (), kwargs: Any = None) -> Any:
    units = units_of(optimizer)
    check_strays(optimizer)
    before_writes(units)
    for root in _running_roots(units):
        root.before_step()
    return ((without_shards(optimizer), *args[1:]), kwargs) if units and is_hugging_faces_adafactor(optimizer) else None


@untraced
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for root in _running_roots(units_of(optimizer)):
        root.after_step()


def _list_local_tensors(reference: Callable[[], Any], group: dict[str, Any], *lists: list[Any]) -> Any:
    """Hands the step local tensors. The arithmetic is the same, and DTensor's dispatch costs more than it does."""
    optimizer = reference()
    result = private.init_group(type(optimizer))(optimizer, group, *lists)
    operands = [tensors for tensors in lists[:-1] if tensors]  # The last list has the step counts.
    if not operands or group["differentiable"] or torch.compiler.is_compiling():
        return result
    spec, local = private.spec.name, private.local_tensor.name  # A step reads thousands, and getattr is the quickest.
    layouts = [[(found := getattr(each, spec, None)) and found.placements for each in tensors] for tensors in operands]
    if all(layout == layouts[0] for layout in layouts):
        if not group["fused"]:
            torch.autograd.graph.increment_version(lists[0])  # As the step would, had it been given the DTensors.
        for tensors in operands:
            tensors[:] = [getattr(each, local, each) for each in tensors]
    return result


class GradScaler(torch.amp.GradScaler):
    """Loss scaling for float16. If any rank's shard of any gradient overflows, every rank skips the step.

    PyTorch's own class lets ranks disagree when the first parameter is replicated, as a scalar is.
    """

    def __init__(self, device: str | None = None, *args: Any, **kwargs: Any) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        super().__init__(device or (accelerator.type if accelerator else "cpu"), *args, **kwargs)

    @private.unscale_gradients.overridden
    def _unscale(
        self, optimizer: torch.optim.Optimizer, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        parameters = parameters_of(optimizer)
        gradients = [local_of(parameter.grad) for parameter in parameters if parameter.grad is not None]
        if not allow_fp16 and any(gradient.dtype == torch.float16 for gradient in gradients):
            raise ValueError("shoal: float16 gradients cannot be unscaled. Use float32 weights and mp_policy.")
        native.unscale_gradients(gradients, inv_scale, found_inf)
        for mesh in dict.fromkeys(each.device_mesh for each in parameters if isinstance(each, DTensor)):
            all_reduce_max(found_inf, mesh, "look for gradients that overflowed")
        return {found_inf.device: found_inf}
