"""Puts Shoal's engine behind FSDP2's functions, in the modules that define them and so on every route to them."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from shoal._replace import _groups
from shoal._torch import patches, private
from shoal._torch.composable import is_shoals


def install() -> None:
    patches.when_imported(patches.FULLY_SHARD, _replace_fully_shard)
    patches.when_imported(patches.REPLICATE, lambda: patches.wrap(patches.REPLICATE, _stand_in))


def _replace_fully_shard() -> None:
    patches.wrap(patches.FULLY_SHARD, _stand_in)
    if patches.stock(patches.SHARED_STREAMS) is not None:
        patches.wrap(patches.SHARED_STREAMS, _share_streams)


def _stand_in(stock: Callable[..., Any], module: Any, **options: Any) -> Any:
    if not dist.is_initialized() and options.get("mesh") is None:
        dist.init_process_group()  # As FSDP2 would, but before the check.
    if dist.is_initialized():
        _groups.check_ranks(private.default_group())
    # Not imported earlier, because the engine imports FSDP2.
    api = importlib.import_module("shoal.fsdp._api")
    return api.stand_in(getattr(api, stock.__name__), module, options)


def _share_streams(stock: Callable[..., None], modules: Sequence[nn.Module]) -> None:
    """It only says which streams FSDP2 uses, and each of Shoal's roots has its own."""
    if not all(map(is_shoals, modules)):
        stock(modules)
