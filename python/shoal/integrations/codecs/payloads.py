"""Gives a whole parameter that is a tensor subclass its values.

The engine moves only plain tensors, the payloads, which it shares or gathers like any others. The whole subclass is
built around those.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.dtensors import local_of
from shoal._torch.private import tree_leaves
from shoal._torch.untraced import untraced
from shoal._torch.wrappers import inner_tensors, is_wrapper, set_inner
from shoal.fsdp._placing import Placing
from shoal.integrations.codecs.encodings import Encoding, Payload, has_hooks


class _Parameter(Protocol):
    names: list[str]
    placing: Placing
    keeps_dtype: bool

    @property
    def dtensor(self) -> DTensor: ...
    def set_whole(self, whole: torch.Tensor) -> None: ...


def _address(tensor: torch.Tensor) -> int:
    return int(private.storage_id(tensor.untyped_storage()))


def _changed(name: str) -> RuntimeError:
    return RuntimeError(
        f"shoal: parameter {name} is now gathered by other hooks, or as larger tensors or other dtypes, than in its "
        "first pass. Cast it, quantize it and set its hooks before that."
    )


class Codec:
    """The engine's `Codec`, for one parameter, which `module` holds."""

    def __init__(
        self, parameter: _Parameter, encoding: Encoding, module: nn.Module, policy: MixedPrecisionPolicy, offloads: bool
    ) -> None:
        self.encoding, self.module = encoding, module
        self._parameter, self._policy, self._groups = parameter, policy, parameter.placing.groups
        self._home = torch.device("cpu") if offloads else self._groups.device
        self._passes = 0
        self._payloads: list[Payload] = []
        # Whether each of those is the subclass's own memory, and not a copy.
        self._borrowed: list[bool] = []
        self._metadata: Any = None
        self._had_hooks = False
        # By their paths, the inner tensors that serve all rows, and that the whole parameter takes from this rank.
        self._shared: dict[str, torch.Tensor] = {}
        self._checked: object = None
        self._joined: tuple[torch.Tensor, ...] = ()
        self._whole: torch.Tensor | None = None
        # The whole parameter's memory beside `_joined`, with its size.
        self._derived: list[tuple[torch.UntypedStorage, int]] = []

    @property
    def _shard(self) -> Any:
        return local_of(self._parameter.dtensor)

    @property
    def _name(self) -> str:
        return self._parameter.names[0]

    @property
    def _dtype(self) -> torch.dtype:
        dtype: torch.dtype = self._shard.dtype
        return (dtype.is_floating_point and not self._parameter.keeps_dtype and self._policy.param_dtype) or dtype

    @torch.no_grad()
    @untraced
    def encode(self) -> list[torch.Tensor]:
        self._passes += 1
        shard = self._shard
        if shard.is_meta:
            raise ValueError(f"shoal: parameter {self._name} is still on the meta device. Give it memory and values.")
        moved = shard if shard.device == self._groups.device else shard.to(self._groups.device)
        fresh, self._metadata = self.encoding.encode(
            moved, self._parameter.placing, self.module, self._policy, self._dtype
        )
        if not self._payloads:
            self._payloads, self._borrowed, self._had_hooks = list(fresh), [True] * len(fresh), has_hooks(shard)
        if has_hooks(shard) != self._had_hooks or len(fresh) != len(self._payloads):
            raise _changed(self._name)
        fresh = [self._fit(new, old.rows) for new, old in zip(fresh, self._payloads, strict=True)]
        self._note_shared_parts(moved)
        self._check_shared_parts()
        own = {_address(inner) for inner in inner_tensors(shard).values()}
        for index, payload in enumerate(fresh):
            self._keep(index, payload, _address(payload.rows) in own)
        return [rows for rows, _ in self._payloads]

    def _fit(self, payload: Payload, first: torch.Tensor) -> Payload:
        """As FSDP2 does, this takes the bytes of what the first pass gathered, and a single row that has shrunk."""
        rows = payload.rows
        if rows.dtype == torch.uint8 != first.dtype and rows.nbytes == first.nbytes:
            rows = rows.view(first.dtype)
        if rows.dtype == first.dtype and len(rows) == len(first) == 1 and rows.numel() < first.numel():
            # The ranks' rows must lie end to end, so each sends its equal part of that.
            group, joined = self._groups.shard, rows.new_zeros(self._groups.shard_size, first.numel())
            start = joined.view(-1)[: rows.numel() * len(joined)].view(torch.uint8)
            own = rows.reshape(-1).view(torch.uint8)
            dist.all_gather(list(start.view(len(joined), len(own))), own, group) if group else start.copy_(own)
            rows = joined[group.rank() if group else 0].unsqueeze(0)
        if (rows.shape, rows.dtype) != (first.shape, first.dtype):
            raise _changed(self._name)
        return payload._replace(rows=rows)

    def _keep(self, index: int, payload: Payload, borrowed: bool) -> None:
        rows = self._payloads[index].rows
        if borrowed and not payload.rows.is_set_to(rows):
            rows = payload.rows
        elif not borrowed and self._borrowed[index]:
            rows = payload.rows.to(self._home, copy=True)
        elif not borrowed:
            rows.data.copy_(payload.rows)  # The same tensor serves every forward that one backward may go through.
        self._payloads[index], self._borrowed[index] = payload._replace(rows=rows), borrowed

    def _note_shared_parts(self, shard: torch.Tensor) -> None:
        """A hook may instead gather each rank's, or use it up."""
        if parts := self.encoding.shared_parts(shard):
            held = None if self._whole is None else inner_tensors(local_of(self._whole))
            taken = set(map(id, tree_leaves((self._metadata, held))))
            self._shared = {path: part for path, part in parts.items() if path in self._shared or id(part) in taken}

    def _check_shared_parts(self) -> None:
        """A quantized tensor may have a part that serves all its rows, and each rank decodes with its own."""
        shared = [part for path, part in inner_tensors(self._shard).items() if path in self._shared]
        now = [(id(part), private.version(part)) for part in shared], private.version(self._parameter.dtensor)
        if not shared or now == self._checked:
            return
        label = f"compare the scales of {self._name}"
        if native.first_unequal(shared, self._groups.core.axes(), self._groups.device, label) is not None:
            raise RuntimeError(
                f"shoal: the shards of parameter {self._name} were quantized separately, so they do not "
                "make one tensor. Quantize the whole tensor, and load that."
            )
        self._checked = now

    def _views(self, joined: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(whole.view(payload.gathered) for whole, payload in zip(joined, self._payloads, strict=True))

    @torch.no_grad()
    @untraced
    def decode(self, joined: Sequence[torch.Tensor], for_passes: bool) -> torch.Tensor:
        views, placing = self._views(joined), self._parameter.placing
        whole, inner = self.encoding.decode(self._shard, views, self._metadata, self._dtype)
        if list(whole.shape) != (shape := placing.whole_shape):
            if placing.dim != 0 and whole.numel() != torch.Size(shape).numel():
                raise RuntimeError(f"shoal: fsdp_post_all_gather must drop the padding of {self._name}")
            whole = whole.as_strided(shape, torch.empty(shape, device="meta").stride(), 0)
        whole = nn.Parameter(placing.wrap(whole), requires_grad=False)
        if for_passes:
            aliased = {_address(each) for each in (*views, *inner_tensors(self._shard).values())}
            storages = [each.untyped_storage() for each in inner if not (is_wrapper(each) or _address(each) in aliased)]
            self._derived = [(storage, storage.nbytes()) for storage in storages]
            self._whole, self._joined, self._passes = whole, views, 0
            self._parameter.set_whole(whole)
        return whole

    @torch.no_grad()
    @untraced
    def refill(self, present: bool) -> None:
        for storage, size in self._derived:
            storage.resize_(size if present else 0)
        if not present or (whole := self._whole) is None:
            return
        own = local_of(whole)
        with private.preserve_versions((whole, *self._joined, *inner_tensors(whole).values())):
            if self._passes <= 1 and self._derived and not is_wrapper(own):
                # FSDP2 passes no `out` in the first pass, and a hook may be fit for no other.
                own.copy_(local_of(self.decode(self._joined, False)))
            else:
                self.encoding.refill(self._shard, self._views(self._joined), self._metadata, self._dtype, whole)
        # The shard may be another tensor by now, which a hook does not expect.
        for path, part in self._shared.items() if type(own) is type(self._shard) else ():
            set_inner(own, path, part)

    def agree_on_values(self) -> None:
        """A collective, for a shard that each rank has filled on its own. Its replicas get the first one's values."""
        shard, device = self._parameter.dtensor, self._groups.device
        parts = [each.detach() for each in inner_tensors(self._shard).values()]
        for group, placement in zip(shard.device_mesh.get_all_groups(), shard.placements, strict=True):
            if placement.is_replicate():
                ranks = native.UnitGroups(native.Group(group, device), None, None)
                first = native.agree_on_copies(parts, [self._name] * len(parts), ranks, device, True, None)
                for part, values in zip(parts, first, strict=True):
                    part.copy_(values)
