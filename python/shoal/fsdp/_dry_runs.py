"""A run on fake tensors or a fake process group, as memory estimators make, has no values for the engine to move.

Torch's own functions shard such a model. They work through the dispatcher, where fake tensors and trackers see them.
"""

from collections.abc import Sequence

import torch.distributed as dist
from torch import nn

from shoal._torch import private
from shoal._torch.composable import stock_function
from shoal._torch.dtensors import local_of
from shoal._torch.private import FakeTensor
from shoal.fsdp._parameters import outside_units, tensors_of
from shoal.fsdp._settings import Settings


def is_dry_run(modules: Sequence[nn.Module], settings: Settings) -> bool:
    tensors = (each for top in modules for _, module in outside_units(top) for each in tensors_of(module).values())
    return (
        private.dispatch_mode(private.FAKE_MODE) is not None
        or dist.get_backend(settings.mesh.get_group(0)) == "fake"
        or any(isinstance(local_of(each), FakeTensor) for each in tensors)
    )


def shard_for_dry_run(modules: list[nn.Module], settings: Settings) -> None:
    """The settings that are not passed on change only when, and through which memory, values travel."""
    if not settings.use_orig_params or settings.buffer_dtype is not None:
        raise ValueError("shoal: a dry run is made by FSDP2, which has no buffer_dtype and no use_orig_params=False")
    names = ["mesh", "mp_policy", "offload_policy", "dp_mesh_dims"]
    names += [] if settings.replicated else ["reshard_after_forward", "shard_placement_fn"]
    options = {name: value for name in names if (value := getattr(settings, name)) is not None}
    stock_function(replicated=settings.replicated)(
        modules if len(modules) > 1 else modules[0], ignored_params=set(settings.ignored_params) or None, **options
    )
