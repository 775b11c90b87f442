"""Every part of torch that Shoal uses although it is not public. Those that it changes are in `patches`.

Torch may change any of them in a release. `check` then fails by name, instead of a run failing in the middle. A part
that only makes Shoal faster is not checked, and is done without.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec as DTensorSpec
    from torch.distributed.tensor.placement_types import _StridedShard
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

    StridedShard = _StridedShard

_Value = TypeVar("_Value")
_C10D, _FSDP2, _TENSOR = (f"torch.distributed.{each}" for each in ("distributed_c10d", "fsdp._fully_shard", "tensor"))
_DTENSOR, _GROUP, _COMPOSABLE = f"{_TENSOR}:DTensor", "torch.distributed:ProcessGroup", "torch.distributed._composable"
_SHARDED_MODULE = "torch.distributed.fsdp:FSDPModule"
_MODULE, _OPTIMIZER = "torch.nn:Module()", "torch.optim:Optimizer"

# By "module:name.name", the names that a function's arguments must start with. "Class()" stands for an instance.
NEEDED: dict[str, tuple[str, ...]] = {}


def need(path: str, *arguments: str) -> str:
    NEEDED[path] = arguments
    return path


def find(path: str) -> Any:
    module, _, names = path.partition(":")
    try:
        found: Any = importlib.import_module(module)
        for name in filter(None, names.split(".")):
            bare = name.removesuffix("()")
            # What a constructor sets is only declared in its class.
            found = (
                bare
                if bare in getattr(found, "__annotations__", ()) and not hasattr(found, bare)
                else getattr(found, bare)
            )
            found = found() if name != bare else found
    except (ImportError, AttributeError):
        raise _unsupported([path]) from None
    return found


def check() -> None:
    """Covers the modules of torch that are loaded, so each of Shoal's layers calls it after its imports."""
    if changed := [path for path in NEEDED if path.partition(":")[0] in sys.modules and not _is_as_known(path)]:
        raise _unsupported(changed)


def _is_as_known(path: str) -> bool:
    try:
        found, arguments = find(path), NEEDED[path]
    except ImportError:
        return False
    return not arguments or _arguments(found)[: len(arguments)] == arguments


def _arguments(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _unsupported(paths: list[str]) -> ImportError:
    return ImportError(
        f"shoal does not support torch {torch.__version__}, in which these are missing or have changed: "
        f"{', '.join(sorted(path.replace(':', '.') for path in paths))}. Install a newer Shoal, or an older torch."
    )


class Member(functools.partial[_Value]):
    """Reads an attribute of the object that it is called with. Without a `home` it is not checked."""

    name: str

    def __new__(cls, home: str | None, name: str, *arguments: str) -> Member[_Value]:
        member = super().__new__(cls, operator.attrgetter(name))
        member.name = name
        if home is not None:
            need(f"{home}.{name}", *arguments)
        return member

    def set(self, owner: object, value: _Value) -> None:
        setattr(owner, self.name, value)

    def overridden(self, method: Callable[..., Any]) -> Any:
        """A decorator that gives a method this name in its class."""
        name = self.name

        class Renamed:
            def __set_name__(self, kind: type, _: str) -> None:
                setattr(kind, name, method)

        return Renamed()


_Method = Member[Callable[..., Any]]

parameters: Member[dict[str, Any]] = Member(_MODULE, "_parameters")
buffers: Member[dict[str, Any]] = Member(_MODULE, "_buffers")
children: Member[dict[str, Any]] = Member(_MODULE, "_modules")
transient_buffers: Member[set[str]] = Member(_MODULE, "_non_persistent_buffers_set")
apply: _Method = Member(_MODULE, "_apply", "fn", "recurse")
register_state_dict_hook: _Method = Member(_MODULE, "_register_state_dict_hook", "hook")
reset_parameters: _Method = Member("torch.nn:MultiheadAttention", "_reset_parameters")
# Where a module may change how its state dict is made, or loaded.
SAVING, LOADING = (
    (public, *(Member(_MODULE, name).name for name in names))
    for public, *names in (
        ("state_dict", "_save_to_state_dict", "_state_dict_pre_hooks", "_state_dict_hooks"),
        ("load_state_dict", "_load_from_state_dict", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    )
)
# What torch.compile, activation checkpointing and `get_extra_state` put into names.
COMPILED, CHECKPOINTED, EXTRA_STATE = "_orig_mod", "_checkpoint_wrapped_module", "_extra_state"
# The packages of those two wrappers, and of FSDP2.
WRAPPER_HOMES = ("torch._dynamo.", "torch.distributed.algorithms._checkpoint.", f"{_FSDP2}.")
# Dynamo reads these, and so does Hugging Face, to keep all ranks generating until the last has finished.
SHARDED_MODULE_MARKS = {"_is_fsdp_managed_module": True, "_fsdp_use_orig_params": True}
# It makes a tensor subclass pass for a Parameter.
PARAMETER_MARK = {"_is_param": True}

version: Member[int] = Member("torch:Tensor", "_version")
is_view: _Method = Member("torch:Tensor", "_is_view")
base: Member[torch.Tensor | None] = Member("torch:Tensor", "_base")
storage_id: Member[int] = Member("torch:UntypedStorage", "_cdata")
schema: Member[Any] = Member("torch:ops.aten.zero_.default", "_schema")
local_tensor: Member[torch.Tensor] = Member(_DTENSOR, "_local_tensor")
spec: Member[DTensorSpec] = Member(_DTENSOR, "_spec")
flatten_mesh: _Method = Member("torch.distributed.device_mesh:DeviceMesh", "_flatten", "self")
run_policy: _Method = Member("torch.distributed.fsdp.wrap:ModuleWrapPolicy", "_run_policy")
get_fsdp_state: _Method = Member(_SHARDED_MODULE, "_get_fsdp_state")
set_unshard_async_op: _Method = Member(None, "_set_unshard_async_op")
# The bindings read and set these.
need("torch:Tensor._backward_hooks")
need("torch:Tensor._post_accumulate_grad_hooks")

device_types: Member[list[torch.device]] = Member(_GROUP, "_device_types")
get_backend: _Method = Member(_GROUP, "_get_backend")
get_backend_name: _Method = Member(_GROUP, "_get_backend_name")
set_default_backend: _Method = Member(_GROUP, "_set_default_backend")
sequence_number: _Method = Member(_GROUP, "_get_sequence_number_for_group")
timeout: Member[Any] = Member("torch._C._distributed_c10d:Backend.Options", "_timeout")
# Programs set these in the options of Gloo.
gloo_devices: Member[list[Any]] = Member(None, "_devices")
gloo_threads: Member[int] = Member(None, "_threads")
GLOO_OPTIONS = "_Options"

init_group: _Method = Member(None, "_init_group")
unscale_gradients: _Method = Member(
    "torch.amp:GradScaler", "_unscale_grads_", "self", "optimizer", "inv_scale", "found_inf", "allow_fp16"
)
step_pre_hooks: Member[dict[int, Any]] = Member(_OPTIMIZER, "_optimizer_step_pre_hooks")
STATE_DICT_HOOKS = [
    Member(_OPTIMIZER, f"_optimizer_{call}_{time}_hooks").name
    for call in ("state_dict", "load_state_dict")
    for time in ("pre", "post")
]
DYNAMO = "torch._dynamo"
SCHEDULER_MARK, STEPPED_MARK = "_wrapped_by_lr_sched", "_opt_called"
# By module and name, what the metadata of torch's checkpoints holds beside its public classes.
CHECKPOINT_PICKLES = (
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
)

# Attributes of this module. Each is looked up at its first use, since most programs import few of their homes.
_GLOBALS = {
    "current_graph_task_id": need("torch._C:_current_graph_task_id"),
    "custom_device_name": need("torch._C:_get_privateuse1_backend_name"),
    "DisableTorchFunctionSubclass": need("torch._C:DisableTorchFunctionSubclass"),
    "dispatch_mode": need("torch._C:_get_dispatch_mode"),
    "FAKE_MODE": need("torch._C:_TorchDispatchModeKey.FAKE"),
    "FakeTensor": need("torch._subclasses.fake_tensor:FakeTensor"),
    "foreach_zero": need("torch:ops.aten._foreach_zero_"),
    "is_transformed": need("torch._C:_functorch.is_functorch_wrapped_tensor"),
    "make_per_channel_quantized": need("torch:_make_per_channel_quantized_tensor"),
    "make_per_tensor_quantized": need("torch:_make_per_tensor_quantized_tensor"),
    "preserve_versions": need("torch.autograd:_unsafe_preserve_version_counter"),
    "to_copy": need("torch:ops.aten._to_copy"),
    "TorchDispatchMode": need("torch.utils._python_dispatch:TorchDispatchMode"),
    "tree_leaves": need("torch.utils._pytree:tree_leaves", "tree"),
    "tree_map_only": need("torch.utils._pytree:tree_map_only"),
    "unsafe_view": need("torch:ops.aten._unsafe_view"),
    "untransformed": need("torch._C:_functorch.get_unwrapped"),
    "global_pre_hooks": need("torch.optim.optimizer:_global_optimizer_pre_hooks"),
    # Process groups
    "c10d_bindings": need("torch._C._distributed_c10d"),
    "default_group": need(f"{_C10D}:_get_default_group"),
    "make_group": need(f"{_C10D}:_new_process_group_helper", "group_size", "group_rank", "global_ranks_in_group"),
    "world": need(f"{_C10D}:_world"),
    # DTensor
    "concatenate_meshes": need("torch.distributed.device_mesh:DeviceMesh._concatenate"),
    "DTensorSpec": need(f"{_TENSOR}._dtensor_spec:DTensorSpec", "mesh", "placements", "tensor_meta"),
    "StridedShard": need(f"{_TENSOR}.placement_types:_StridedShard"),
    "TensorMeta": need(f"{_TENSOR}._dtensor_spec:TensorMeta", "shape", "stride", "dtype"),
    # FSDP2, and the registry of composable modules
    "module_states": need("torch.distributed._composable_state:_module_state_mapping"),
    "REGISTRY_KEY": need(f"{_COMPOSABLE}.contract:REGISTRY_KEY"),
    "RegistryItem": need(f"{_COMPOSABLE}.contract:RegistryItem"),
    "STATE_KEY": need(f"{_COMPOSABLE}.contract:STATE_KEY"),
    "ReplicateModule": need(f"{_COMPOSABLE}.replicate_with_fsdp:ReplicateModule"),
    "ReplicateState": need(f"{_COMPOSABLE}.replicate_with_fsdp:_ReplicateState"),
    "FSDPState": need(f"{_FSDP2}._fsdp_state:FSDPState"),
    "FSDPParamGroup": need(f"{_FSDP2}._fsdp_param_group:FSDPParamGroup"),
    "TrainingState": need(f"{_FSDP2}._fsdp_common:TrainingState"),
    "DDPMeshInfo": need(f"{_FSDP2}._fsdp_common:DDPMeshInfo", "mesh"),
    "FSDPMeshInfo": need(f"{_FSDP2}._fsdp_common:FSDPMeshInfo", "mesh", "shard_mesh_dim"),
    "HSDPMeshInfo": need(f"{_FSDP2}._fsdp_common:HSDPMeshInfo", "mesh", "shard_mesh_dim", "replicate_mesh_dim"),
    "fsdp2_collectives": need(f"{_FSDP2}._fsdp_collectives"),
    "fsdp2_home": need(f"{_FSDP2}._fully_shard"),
}

# A patch, or a test of torch's, may put another object in the place of these.
_REBOUND = {"make_group", "world"}


def __getattr__(name: str) -> Any:
    if name not in _GLOBALS:
        raise AttributeError(name)
    return find(_GLOBALS[name]) if name in _REBOUND else globals().setdefault(name, find(_GLOBALS[name]))


def backends_of(group: Any) -> dict[torch.device, Any]:
    return {device: group._get_backend(device) for device in group._device_types}


def self_recording_backends() -> set[str]:
    """The names of those whose calls torch does not enter in the flight recorder. Only recent releases enter any."""
    return getattr(find(_C10D), "_FR_SELF_RECORDING_BACKENDS", set())


def reader_of_urls() -> Any:
    """For torch's checkpoints. Its module is private in older releases."""
    public = "torch.distributed.checkpoint.fsspec_filesystem"
    name = public if importlib.util.find_spec(public) else "torch.distributed.checkpoint._fsspec_filesystem"
    return find(f"{name}:FsspecReader")


_ADAM_LISTS = ("params_with_grad", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "state_steps")
_SETTINGS = {
    "Muon": {"lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"},
    "Adafactor": {"lr", "beta2_decay", "eps", "d", "weight_decay", "foreach", "maximize"},
}


def lists_its_tensors(kind: type[torch.optim.Optimizer]) -> bool:
    """Whether the step of Adam or AdamW gets all its tensors from `init_group`, in the lists that Shoal knows."""
    return hasattr(kind, init_group.name) and _arguments(init_group(kind))[1:] == ("group", *_ADAM_LISTS)


def steps_as_known(kind: type[torch.optim.Optimizer], stock: Any) -> bool:
    """Whether `kind`, which derives from Muon or Adafactor, has their `init_group` and no setting that is new."""
    has_stock_lists = getattr(kind, init_group.name, None) is getattr(stock, init_group.name, stock)
    return has_stock_lists and set(_arguments(stock)) == {"params", *_SETTINGS[stock.__name__]}
