"""Models that PyTorch's fully_shard has sharded. It keeps whole copies and gradients where no public call reaches."""

from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from shoal._torch import private
from shoal._torch.composable import is_shoals


def put_shards_back(model: nn.Module) -> None:
    """A forward pass may leave whole copies in the modules. Only the shards are the parameters."""
    for group in _groups_behind(model):
        # reshard() would keep the copies of a forward that raised, which it takes to be still running.
        group._to_sharded()


def forget_passes(model: nn.Module) -> None:
    """Drops the gradients that were not reduced yet, and whatever a pass that raised has left."""
    modules: list[Any] = [module for module in model.modules() if _is_sharded(module)]
    for module in modules:
        if hasattr(module, "reset_iter_state") and module._get_fsdp_state()._is_root:
            module.reset_iter_state()
    # Older releases of torch have no such call, and the root may lie outside the model.
    for group in _groups_behind(model):
        group._partial_reduce_output = None
        for parameter in group.fsdp_params:
            if "unsharded_accumulated_grad" in vars(parameter):
                parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None


def _is_sharded(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule) and not is_shoals(module)


def _groups_behind(model: nn.Module) -> list[Any]:
    """The groups that hold its parameters. For a part of a sharded model, some belong to modules around it."""
    groups: list[Any] = []
    modules: list[Any] = [module for module in list(private.module_states) if _is_sharded(module)]
    for module in modules:
        state = module._get_fsdp_state()
        groups += state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    inside = set(model.modules()) if groups else set()
    return [
        group
        for group in groups
        if group is not None and any(each._module_info.module in inside for each in group.fsdp_params)
    ]
