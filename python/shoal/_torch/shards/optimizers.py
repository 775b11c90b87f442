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
from shoal._torch.dtensors import whole_of
from shoal._torch.optimizers import catch_up
from shoal._torch.private import lists_its_tensors, steps_as_known
from shoal._torch.shards.matrix_optimizers import step_shards, stock_step
from shoal._torch.untraced import untraced
from shoal._torch.wrappers import plain_values
from shoal.fsdp._adamw import AdamW
from shoal.fsdp._model import before_writes, model_of
from shoal.fsdp._parameters import fsdp_param_of
from shoal.fsdp._unit import Unit, owner_of, units_with_strays
from shoal.integrations.adafactor import is_hugging_faces_adafactor, without_shards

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
        fsdp_param = fsdp_param_of(parameter)
        if fsdp_param and parameter is fsdp_param.whole and fsdp_param.sharded is not None:
            parameters[index] = fsdp_param.sharded


def has_foreign_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    shared = private.global_pre_hooks.values()
    return any(hook not in (_before_step, catch_up) for hook in shared) or bool(private.step_pre_hooks(optimizer))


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
        if fsdp_param := fsdp_param_of(parameter):
            if parameter is not fsdp_param.sharded and (
                parameter is fsdp_param.whole or not isinstance(parameter, DTensor)
            ):
                raise RuntimeError(
                    f"shoal: the optimizer holds the unsharded {fsdp_param.names[0]}, so it would train nothing. "
                    "Make the optimizer after fully_shard. With flat shards, call reshard() first."
                )
            units.append(owner_of(fsdp_param))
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


def _running_models(units: list[Unit]) -> list[native.Model]:
    return list(dict.fromkeys(model_of(unit).core for unit in units if unit.core.is_running()))


def _check_strays(optimizer: torch.optim.Optimizer) -> None:
    """A collective, if it is about to step parameters that were added after sharding, whose gradients the program must
    have reduced itself."""
    held = set(map(id, parameters_of(optimizer))) if units_with_strays else set()
    for unit in list(units_with_strays):
        found = unit.census.strays if unit.census else {}
        strays = {name: each for name, each in found.items() if id(each) in held and each.requires_grad}
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in strays.values()]
        plain = [plain_values(whole_of(each)) for each in gradients]
        label = "compare the gradients of parameters that no unit has"
        if (odd := native.first_unequal(plain, unit.groups.core.axes(), unit.groups.device, label)) is not None:
            raise RuntimeError(
                f"shoal: parameter {[*strays][odd]} was added or replaced after fully_shard, and its gradient differs "
                "between ranks. Make it before sharding, shard its module, or reduce the gradient before the step."
            )


@untraced
def _before_step(optimizer: torch.optim.Optimizer, args: Any = (), kwargs: Any = None) -> Any:
    units = units_of(optimizer)
    _check_strays(optimizer)
    before_writes(units)
    for model in _running_models(units):
        model.before_step()
    return ((without_shards(optimizer), *args[1:]), kwargs) if units and is_hugging_faces_adafactor(optimizer) else None


@untraced
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for model in _running_models(units_of(optimizer)):
        model.after_step()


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
