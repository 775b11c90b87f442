"""The parts of torch that Shoal relies on although they are not public. Importing this checks them.

Torch may change any of them in a release. One that Shoal needs then fails here, by name, instead of in the middle of a
run. One that only makes Shoal faster is switched off.
"""

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

# Each with the names that its signature must start with, if it is called with arguments of Shoal's own.
NEEDED = {
    "torch._C:DisableTorchFunctionSubclass": (),
    "torch._C:_TorchDispatchModeKey.FAKE": (),
    "torch._C:_current_graph_task_id": (),
    "torch._C:_get_dispatch_mode": (),
    "torch._C:_functorch.get_unwrapped": (),
    "torch._C:_functorch.is_functorch_wrapped_tensor": (),
    "torch.amp:GradScaler._unscale_grads_": ("self", "optimizer", "inv_scale", "found_inf", "allow_fp16"),
    "torch.autograd:_engine_run_backward": ("t_outputs", "args"),
    "torch.autograd:_unsafe_preserve_version_counter": (),
    "torch.distributed._composable.contract:REGISTRY_KEY": (),
    "torch.distributed._composable.contract:STATE_KEY": (),
    "torch.distributed._composable.replicate_with_fsdp:ReplicateModule": (),
    "torch.distributed._composable.replicate_with_fsdp:_ReplicateState": (),
    "torch.distributed._composable_state:_module_state_mapping": (),
    "torch.distributed.device_mesh:DeviceMesh._concatenate": (),
    "torch.distributed.device_mesh:DeviceMesh._flatten": ("self",),
    "torch.distributed.fsdp._fully_shard._fsdp_common:HSDPMeshInfo": ("mesh", "shard_mesh_dim", "replicate_mesh_dim"),
    "torch.distributed.fsdp._fully_shard._fsdp_common:TrainingState": (),
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup": (),
    "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState": (),
    "torch.distributed.tensor._dtensor_spec:DTensorSpec": ("mesh", "placements", "tensor_meta"),
    "torch.distributed.tensor._dtensor_spec:TensorMeta": ("shape", "stride", "dtype"),
    "torch.distributed.tensor.placement_types:_StridedShard": (),
    "torch.distributed.tensor:DTensor._local_tensor": (),
    "torch.distributed.tensor:DTensor._op_dispatcher._custom_op_handlers": (),
    "torch.distributed.tensor:DTensor._spec": (),
    "torch.nn.utils.clip_grad:_clip_grads_with_norm_": ("parameters", "max_norm", "total_norm"),
    "torch.nn.utils.clip_grad:_get_total_norm": ("tensors", "norm_type"),
    "torch.nn:Module._apply": ("self", "fn", "recurse"),
    "torch.nn:Module._register_state_dict_hook": ("self", "hook"),
    "torch.utils._pytree:tree_leaves": ("tree",),
    "torch:Tensor._backward_hooks": (),
    "torch:UntypedStorage._cdata": (),
    "torch:Tensor._post_accumulate_grad_hooks": (),
}
_MODULE_DICTIONARIES = ("_parameters", "_buffers", "_modules")
_ADAM_LISTS = ("params_with_grad", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "state_steps")
_SETTINGS = {
    "Muon": {"lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"},
    "Adafactor": {"lr", "beta2_decay", "eps", "d", "weight_decay", "foreach", "maximize"},
}


def _find(path: str) -> Any:
    module, names = path.split(":")
    try:
        found = importlib.import_module(module)
        for name in names.split("."):
            found = getattr(found, name)
    except (ImportError, AttributeError):
        return None
    return found


def _arguments(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _changed() -> Iterator[str]:
    for path, arguments in NEEDED.items():
        found = _find(path)
        if found is None or (arguments and _arguments(found)[: len(arguments)] != arguments):
            yield path.replace(":", ".")
    members = vars(torch.nn.Module())
    yield from (f"torch.nn.Module.{name}" for name in _MODULE_DICTIONARIES if not isinstance(members.get(name), dict))


def lists_its_tensors(kind: type[torch.optim.Optimizer]) -> bool:
    """Whether the step of Adam or AdamW gets all its tensors from `_init_group`, in the lists that Shoal knows."""
    method = getattr(kind, "_init_group", None)
    return method is not None and _arguments(method) == ("self", "group", *_ADAM_LISTS)


def steps_as_known(kind: type[torch.optim.Optimizer], stock: Any) -> bool:
    """Whether `kind`, which derives from Muon or Adafactor, has their `_init_group` and no setting that is new."""
    has_stock_lists = getattr(kind, "_init_group", None) is getattr(stock, "_init_group", stock)
    return has_stock_lists and set(_arguments(stock)) == {"params", *_SETTINGS[stock.__name__]}


if _missing := list(_changed()):
    raise ImportError(
        f"shoal.fsdp does not support torch {torch.__version__}, in which these are missing or have changed: "
        f"{', '.join(_missing)}. Install a newer Shoal, or an older torch."
    )
