"""Gives the whole parameters of a unit of tensor subclasses their values.

The engine moves only plain tensors. So it is given the subclasses for their gradients alone, and a companion of frozen
plain parameters, the payloads, which it shares or gathers like any others. The whole subclasses are built around those.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from shoal._C import fsdp as native
from shoal.fsdp._dtensors import local_of
from shoal.fsdp._encodings import Encoding, Payload
from shoal.fsdp._mesh import Groups
from shoal.fsdp._parameters import Managed
from shoal.fsdp._untraced import untraced
from shoal.fsdp._wrappers import inner_tensors


@dataclass
class _Carried:
    """One parameter."""

    managed: Managed
    encoding: Encoding
    module: nn.Module
    shards: list[Payload] = field(default_factory=list)
    # Whether each of those is the subclass's own memory, and not a copy.
    borrowed: list[bool] = field(default_factory=list)
    metadata: Any = None
    gathered: tuple[torch.Tensor, ...] = ()
    whole: torch.Tensor | None = None
    # The whole parameter's memory beside `gathered`, with its size.
    derived: list[tuple[torch.UntypedStorage, int]] = field(default_factory=list)
    checked: object = None

    @property
    def shard(self) -> Any:
        assert self.managed.sharded is not None
        return local_of(self.managed.sharded)


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Payloads:
    """PayloadAdapter calls `derive` and `moved`, and reads `shards`."""

    def __init__(
        self, parameters: Sequence[tuple[Managed, Encoding, nn.Module]], groups: Groups, policy: MixedPrecisionPolicy
    ) -> None:
        self._carried = [_Carried(*each) for each in parameters]
        self._groups, self._policy = groups, policy
        self._home = groups.device
        self.shards: list[torch.Tensor] = []
        self.core: native.Unit | None = None

    def start(self, sibling: native.Unit, name: str, options: native.UnitOptions) -> list[torch.Tensor]:
        """A collective. A payload's shape is known only once its shard has values. Returns the whole parameters."""
        self._home = torch.device("cpu") if options.offload else self._groups.device
        self.derive()
        described, ranks = [], self._groups.shard_size
        for each in self._carried:
            wholes = [rows.new_empty(len(rows), rows.shape[1] * ranks, device="meta") for rows, _ in each.shards]
            described += [native.Parameter(each.managed.names[0], whole, keep_dtype=True, dim=1) for whole in wholes]
            each.gathered = tuple(wholes)
        core = native.Unit.of_payloads(self, name, described, self._groups.core(), options, sibling)
        root = native.Root([core])
        core.unshard(False)
        core.reshard()
        del root
        self.core = core
        return [each.whole for each in self._carried if each.whole is not None]

    @torch.no_grad()
    @untraced
    def derive(self) -> None:
        for each in self._carried:
            shard, name = each.shard, each.managed.names[0]
            if shard.is_meta:
                raise ValueError(f"shoal: parameter {name} is still on the meta device. Give it memory and values.")
            self._check_shared_parts(each)
            moved = shard if shard.device == self._groups.device else shard.to(self._groups.device)
            fresh, each.metadata = each.encoding.encode(moved, each.managed.placing, each.module, self._policy)
            if not each.shards:
                each.shards, each.borrowed = list(fresh), [True] * len(fresh)
            if [(rows.shape, rows.dtype) for rows, _ in fresh] != [(rows.shape, rows.dtype) for rows, _ in each.shards]:
                raise RuntimeError(
                    f"shoal: parameter {name} is now gathered as tensors of other shapes or dtypes than in its first "
                    "pass. Cast and quantize it before that."
                )
            own = {_address(inner) for inner in inner_tensors(shard).values()}
            for index, payload in enumerate(fresh):
                self._keep(each, index, payload, _address(payload.rows) in own)
        self.shards = [rows for each in self._carried for rows, _ in each.shards]

    def _keep(self, each: _Carried, index: int, payload: Payload, borrowed: bool) -> None:
        kept = each.shards[index].rows
        if borrowed and not payload.rows.is_set_to(kept):
            each.shards[index] = payload
        elif not borrowed and each.borrowed[index]:
            each.shards[index] = payload._replace(rows=payload.rows.to(self._home, copy=True))
        elif not borrowed:
            kept.data.copy_(payload.rows)  # The same tensor serves every forward that one backward may go through.
        each.borrowed[index] = borrowed

    def _check_shared_parts(self, each: _Carried) -> None:
        """A quantized tensor may have a part that serves all its rows, and each rank decodes with its own."""
        shared = list(each.encoding.shared_parts(each.shard).values())
        now = [(id(part), part._version) for part in shared], each.managed.sharded._version  # type: ignore[union-attr]
        if not shared or now == each.checked:
            return
        values = torch.cat([part.detach().double().flatten() for part in shared])
        bounds = torch.stack([values, -values]).nan_to_num()
        self._groups.core().maximum(self._groups.device, f"compare the scales of {each.managed.names[0]}", bounds)
        if not torch.equal(bounds[0], -bounds[1]):
            raise RuntimeError(
                f"shoal: the shards of parameter {each.managed.names[0]} were quantized separately, so they do not "
                "make one tensor. Quantize the whole tensor, and load that."
            )
        each.checked = now

    @torch.no_grad()
    @untraced
    def moved(self, present: bool) -> None:
        for each in self._carried:
            if present and each.whole is None:
                self._build(each)
                continue
            for storage, size in each.derived:
                storage.resize_(size if present else 0)
            if present and each.whole is not None:
                counted = (each.whole, *each.gathered, *inner_tensors(each.whole).values())
                with torch.autograd._unsafe_preserve_version_counter(counted):
                    each.encoding.refill(each.shard, each.gathered, each.metadata, self._dtype(each), each.whole)

    def _dtype(self, each: _Carried) -> torch.dtype:
        dtype: torch.dtype = each.shard.dtype
        return (dtype.is_floating_point and not each.managed.keeps_dtype and self._policy.param_dtype) or dtype

    def _decode(self, each: _Carried, gathered: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        views = tuple(whole.view(payload.gathered) for whole, payload in zip(gathered, each.shards, strict=True))
        whole, inner = each.encoding.decode(each.shard, views, each.metadata, self._dtype(each))
        shape = each.managed.placing.whole_shape
        if list(whole.shape) != shape:
            if each.managed.placing.dim != 0 and whole.numel() != torch.Size(shape).numel():
                raise RuntimeError(f"shoal: fsdp_post_all_gather must drop the padding of {each.managed.names[0]}")
            whole = whole.as_strided(shape, torch.empty(shape, device="meta").stride(), 0)
        return nn.Parameter(each.managed.placing.wrap(whole), requires_grad=False), views, inner

    def _build(self, each: _Carried) -> None:
        each.whole, each.gathered, inner = self._decode(each, each.gathered)
        aliased = {_address(tensor) for tensor in (*each.gathered, *inner_tensors(each.shard).values())}
        storages = [tensor.untyped_storage() for tensor in inner if _address(tensor) not in aliased]
        each.derived = [(storage, storage.nbytes()) for storage in storages]

    @torch.no_grad()
    def copies(self) -> list[torch.Tensor]:
        """A collective, outside a pass. Private copies of the whole parameters."""
        assert self.core is not None
        self.derive()
        gathered = iter(self.core.gather_whole())
        return [self._decode(each, [next(gathered) for _ in each.shards])[0] for each in self._carried]
