"""Every change that Shoal makes to torch or another library, in one table. A change goes through this module.

`python -m shoal._torch.patches` prints the table for docs/patches.md.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from shoal._torch.imports import after_import, rebind
from shoal._torch.private import find, need

IMPORT, SWITCH = "`import shoal`", "`SHOAL_REPLACE`"
GLOO, FSDP = "`SHOAL_REPLACE=gloo`", "`SHOAL_REPLACE=fsdp`"
PROTECT = "`SHOAL_PROTECT`"
GROUP, SURVIVE, RUN = "The first group", "Inside `shoal.survive`", "The first `shoal.protect`"
SHARD, NO_SYNC, STEP = (
    "The first sharded model",
    "The first time that sync is off",
    "An optimizer's first step on shards",
)

_C10D, _CLIPPING = "torch.distributed.distributed_c10d", "torch.nn.utils.clip_grad"
_DTENSOR, _FSDP2 = "torch.distributed.tensor:DTensor", "torch.distributed.fsdp._fully_shard._fully_shard"
_HANDLERS = need(f"{_DTENSOR}._op_dispatcher._custom_op_handlers")
_STAGE, _TRAINER = "torch.distributed.pipelining.stage", "sentence_transformers.base.trainer:BaseTrainer"


class Patch(NamedTuple):
    begins: str
    why: str
    #: By "module:name.name". The functions below take a replacement for each.
    targets: tuple[str, ...]
    #: It is made on single objects, and not on their class.
    on_instances: bool = False
    #: It is also made in the modules that have imported a target, with or without its underscore.
    everywhere: bool = False


TABLE: list[Patch] = []


def _list(begins: str, why: str, *targets: str, **how: bool) -> Patch:
    TABLE.append(Patch(begins, why, targets, **how))
    return TABLE[-1]


# _shoal_store.py makes this one, since it must not load the package.
_list(
    "`import shoal`, or `import torch` under `shoal run`",
    "The store of a job on one machine listens on loopback only",
    need("torch.distributed.rendezvous:_create_c10d_store", "hostname", "port", "rank", "world_size"),
)
INIT = _list(
    IMPORT,
    "The store's address and key depend on the backend and its options",
    f"{_C10D}:init_process_group",
    everywhere=True,
)
DEBUG_WRAPPER = _list(
    IMPORT,
    "`TORCH_DISTRIBUTED_DEBUG=DETAIL` leaves Shoal's groups unwrapped",
    need(f"{_C10D}:_create_process_group_wrapper", "wrapped_pg"),
)
NEW_OPTIMIZERS = _list(IMPORT, "A load that unties a parameter finds its optimizers", "torch.optim:Optimizer.__init__")
FOLLOWERS = _list(
    IMPORT,
    "A protected run refuses one that it was not given",
    *(
        f"torch.optim.lr_scheduler:{kind}.__init__"
        for kind in ("LRScheduler", "ReduceLROnPlateau", "SequentialLR", "ChainedScheduler")
    ),
    "torch.optim.swa_utils:AveragedModel.__init__",
)
CALLBACKS = _list(
    GROUP, "A collective is known by its callback", "torch._C:Future.then", "torch._C:Future.add_done_callback"
)
RENDEZVOUS = _list(
    SURVIVE, "Each run meets in a store of its own", need("torch.distributed.rendezvous:_rendezvous_handlers")
)
LOADERS = _list(RUN, "A recovery brings its iterators back to where they were", "torch.utils.data:DataLoader.__iter__")
MODEL_READS = _list(
    RUN,
    "Code that runs again between two loops must not get a later state",
    "torch.nn:Module.state_dict",
    "torch.nn:Module.__getstate__",
)
GROUP_MAKING = _list(
    SWITCH,
    "The backend learns a group's members, and ranks check that they replace alike",
    f"{_C10D}:_new_process_group_helper",
    need(f"{_C10D}:_update_default_pg"),
    everywhere=True,
)
GLOO_CLASS = _list(GLOO, "Shoal stands in for it", "torch._C._distributed_c10d:ProcessGroupGloo", everywhere=True)
DDP_LOGGER = _list(
    GLOO,
    "DDP's logger would cast the backend to Gloo's class",
    "torch.distributed:Reducer.__init__",
    "torch.distributed:Logger.__init__",
    "torch.distributed:Logger.set_construction_data_and_log",
)
FULLY_SHARD = _list(FSDP, "Shoal stands in for it", f"{_FSDP2}:fully_shard", everywhere=True)
REPLICATE = _list(
    FSDP, "Shoal stands in for it", "torch.distributed._composable.replicate_with_fsdp:replicate", everywhere=True
)
SHARED_STREAMS = _list(
    FSDP, "It takes Shoal's modules, and has nothing to do for them", f"{_FSDP2}:share_comm_ctx", everywhere=True
)
ACCELERATE = _list(
    FSDP,
    "Accelerate keeps a request for FSDP2 on CPUs",
    "accelerate.state:AcceleratorState.__init__",
    "accelerate.state:PartialState._prepare_backend",
)
SENTENCE_TRAINERS = _list(
    FSDP, "They save and resume a sharded model", f"{_TRAINER}._save", f"{_TRAINER}._load_from_checkpoint"
)
TRAINER = _list(
    PROTECT, "Until it returns, its steps and saves pass through Shoal", "transformers.trainer:Trainer.train"
)
LIGHTNINGS = [
    _list(
        PROTECT, f"The same in `{package}`, and for its reading of batches", f"{package}.trainer.trainer:Trainer._run"
    )
    for package in ("lightning.pytorch", "pytorch_lightning")
]
DATA = _list(
    SHARD, "DTensor ignores an assignment, and a write must be seen", f"{_DTENSOR}.data", "torch.nn:Parameter.data"
)
INDEXING = _list(
    SHARD, "A write through an index reaches the shard", f"{_DTENSOR}.__getitem__", f"{_DTENSOR}.__setitem__"
)
OPS = _list(
    SHARD, "Random fills, slices and, once sync has been off, `zero_` act on a shard as on the whole tensor", _HANDLERS
)
BACKWARD = _list(
    SHARD, "A backward's `inputs` may be shards", need("torch.autograd:_engine_run_backward", "t_outputs", "args")
)
CLIPPING = _list(
    SHARD,
    "Gradients may lie on several meshes",
    need(f"{_CLIPPING}:_get_total_norm", "tensors", "norm_type"),
    need(f"{_CLIPPING}:_clip_grads_with_norm_", "parameters", "max_norm", "total_norm"),
    everywhere=True,
)
ZERO_GRAD = _list(
    SHARD, "They reach gradients that wait for a sync", "torch.nn:Module.zero_grad", "torch.optim:Optimizer.zero_grad"
)
PARAMETER_GROUPS = _list(
    SHARD, "It takes shards for the parameters that a unit keeps whole", "torch.optim:Optimizer.add_param_group"
)
MATRIX_STEPS = _list(
    SHARD, "Shoal tells their steps from a subclass's own", "torch.optim:Muon.step", "torch.optim:Adafactor.step"
)
CONVERSIONS = _list(
    SHARD, "A cast of a module inside a unit reaches its shards", "torch.nn:Module._apply", on_instances=True
)
GENERATE = _list(
    SHARD,
    "It calls encoders and embeddings past the model's forward",
    "transformers:GenerationMixin.generate",
    on_instances=True,
)
GRAD = _list(NO_SYNC, "`grad = None` reaches gradients that wait for a sync", f"{_DTENSOR}.grad")
SPLIT_BACKWARD = _list(
    NO_SYNC,
    "A pipeline's split backward would not find shards in its graph",
    f"{_STAGE}:stage_backward_input",
    f"{_STAGE}:stage_backward_weight",
)
TENSOR_LISTS = _list(
    STEP,
    "Adam and AdamW step local tensors, and the engine steps shards for Muon and Adafactor",
    "torch.optim:Adam._init_group",
    on_instances=True,
)


def _home(target: str) -> tuple[Any, str]:
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, importlib.import_module(module)), name


def stock(patch: Patch, index: int = 0) -> Any:
    """What a target is now, or None if this release of its library has no such thing."""
    return getattr(*_home(patch.targets[index]), None)


def replace(patch: Patch, *replacements: Any) -> None:
    for target, new in zip(patch.targets, replacements, strict=True):
        owner, name = _home(target)
        if patch.everywhere:
            rebind({name, name.lstrip("_")}, getattr(owner, name), new)
        else:
            setattr(owner, name, new)


def wrap(patch: Patch, *wrappers: Callable[..., Any]) -> None:
    """Each wrapper is called with the function that it replaces, and then with that function's arguments."""
    replace(patch, *(_wrapped(stock(patch, index), wrapper) for index, wrapper in enumerate(wrappers)))


def _wrapped(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    return call


def when_imported(patch: Patch, change: Callable[[], None]) -> None:
    """Calls `change` as soon as the program has imported the patch's module."""
    after_import(patch.targets[0].partition(":")[0], change)


def set_on(instance: object, patch: Patch, replacement: Callable[..., Any]) -> None:
    vars(instance)[patch.targets[0].rpartition(".")[2]] = replacement


@contextmanager
def entry_replaced(patch: Patch, key: str, value: Any) -> Iterator[None]:
    table = stock(patch)
    old, table[key] = table[key], value
    try:
        yield
    finally:
        table[key] = old


def handle(op: Any, handler: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
    """Puts a function in front of what DTensor does for an op."""
    _handlers().setdefault(op, handler)


def leave_to_dtensor(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A handler has no other way to pass a call on than to step aside for it."""
    handler = _handlers().pop(op, None)
    try:
        return op(*args, **kwargs)
    finally:
        if handler is not None:
            _handlers()[op] = handler


@functools.cache
def _handlers() -> Any:
    return find(_HANDLERS)


def as_markdown() -> str:
    rows = ["| From | What | Why |", "|---|---|---|"]
    for patch in TABLE:
        names = ", ".join(f"`{target.partition(':')[2]}`" for target in patch.targets)
        rows.append(f"| {patch.begins} | {names}{', on single objects' * patch.on_instances} | {patch.why} |")
    return "\n".join(rows)


if __name__ == "__main__":
    print(as_markdown())
