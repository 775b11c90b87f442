"""Parameters that are different objects, but have memory in common when they are sharded.

In one process an update of either changes both. Those that are the same view get one shard's memory too, once a module
that contains both is sharded. Shards cannot overlap in any other way, so other such parameters may be used, but not
trained. Separate models part, as a policy and its frozen reference must when they were loaded from one state dict.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

from shoal._C import fsdp as native
from shoal.fsdp._dtensors import give_data, local_of
from shoal.fsdp._mesh import all_reduce_max
from shoal.fsdp._parameters import Managed, is_dense


class _View(NamedTuple):
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self[1:])


@dataclass
class Overlap:
    earlier: Managed
    later: Managed
    is_same_view: bool
    is_in_one_model: bool = False
    is_tied: bool = False
    # Those of the two shards. Giving either other memory ends the overlap, as it would in one process.
    storages: list[weakref.ref[torch.UntypedStorage]] = field(default_factory=list)

    def has_ended(self) -> bool:
        pair = zip((self.earlier, self.later), self.storages, strict=False)
        return any(storage() is not _storage_of(each) for each, storage in pair)

    def must_stay_frozen(self) -> list[torch.Tensor]:
        """Raises if they are not."""
        pair = () if self.is_tied or self.has_ended() else (self.earlier, self.later)
        tensors = [
            tensor for each in pair if (tensor := each.whole if each.sharded is None else each.sharded) is not None
        ]
        frozen = [tensor for tensor in tensors if not tensor.requires_grad]
        if len(tensors) - len(frozen) > (0 if self.is_in_one_model else 1):
            raise RuntimeError(
                f"shoal: parameters {self.earlier.names[0]} and {self.later.names[0]} had memory in common when they "
                "were sharded, and would now train apart. To tie them, use one parameter in both places, and "
                "transpose or slice it in forward. Otherwise give one a clone before sharding."
            )
        return frozen


# For the storage of each parameter that was sharded, while something else keeps it alive.
_views = WeakIdKeyDictionary()


def find_overlaps(parameters: Sequence[Managed]) -> list[Overlap]:
    """With each other, and with those of earlier units. It comes before the engine takes them over."""
    found = []
    for managed in parameters:
        assert managed.whole is not None
        tensor = local_of(managed.whole)
        if tensor.is_meta or not is_dense(tensor):
            continue
        storage = tensor.untyped_storage()
        view = _View(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())
        known: list[tuple[_View, weakref.ref[Managed]]] = _views.setdefault(storage, [])
        for other, reference in known:
            if (earlier := reference()) is not None and native.overlap(tensor, other.over(storage)):
                found.append(Overlap(earlier, managed, view == other and earlier.placing.spec == managed.placing.spec))
        known.append((view, weakref.ref(managed)))
    return found


def keep_tied(overlaps: Sequence[Overlap], owners: Collection[object]) -> None:
    """Those whose parameters both belong to `owners`, the units of one model."""
    for each in overlaps:
        first, second = each.earlier.sharded, each.later.sharded
        if not each.storages and first is not None and second is not None:
            each.storages = [weakref.ref(_storage_of(one)) for one in (each.earlier, each.later)]
        if each.is_in_one_model or each.earlier.owner not in owners or each.has_ended():
            continue
        each.is_in_one_model = True
        each.is_tied = each.is_same_view and first is not None and second is not None and first.device == second.device
        if each.is_tied and second is not None:
            give_data(second, first)


def check_tied_alike(overlaps: Sequence[Overlap], mesh: DeviceMesh) -> None:
    """A collective. A rank that had its parameters on the meta device, or has called to_empty(), has no such ties."""
    pairs = [
        f"{each.earlier.names[0]} and {each.later.names[0]}"
        for each in overlaps
        if each.is_tied and _storage_of(each.earlier) is _storage_of(each.later)
    ]
    digest = zlib.crc32(repr(pairs).encode())
    bounds = torch.tensor([digest, -digest], device="cpu")
    all_reduce_max(bounds, mesh, "compare the parameters that share memory")
    if bounds.sum() != 0:
        raise RuntimeError(
            f"shoal: parameters share their memory on only some ranks. On this one: {', '.join(pairs) or 'none'}. "
            "Tie them on all ranks, with one parameter in both places."
        )


def _storage_of(managed: Managed) -> torch.UntypedStorage:
    assert managed.sharded is not None
    return local_of(managed.sharded).untyped_storage()
