"""Gives the whole parameters of a unit of tensor subclasses their values.

The engine moves only plain tensors. So it is given the subclasses for their gradients alone, and a companion of frozen
plain parameters, the payloads, which it shares or gathers like any others. The whole subclasses are built around those.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.private import tree_leaves
from shoal._torch.untraced import untraced
from shoal.fsdp._dtensors import local_of
from shoal.fsdp._encodings import Encoding, Payload, has_hooks
from shoal.fsdp._mesh import Groups
from shoal.fsdp._parameters import Managed
from shoal.fsdp._wrappers import inner_tensors, is_wrapper, set_inner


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
    # By their paths, the inner tensors that serve all rows, and that the whole parameter takes from this rank's shard.
    shared: dict[str, torch.Tensor] = field(default_factory=dict)
    had_hooks: bool = False
    gathered: tuple[torch.Tensor, ...] = ()
    whole: torch.Tensor | None = None
    # The whole parameter's memory beside `gathered`, with its size.
    derived: list[tuple[torch.UntypedStorage, int]] = field(default_factory=list)
    checked: object = None

    @property
    def shard(self) -> Any:
        assert self.managed.sharded is not None
        return local_of(self.managed.sharded)

    def note_shared_parts(self, shard: torch.Tensor) -> None:
        """A hook may instead gather each rank's, or use it up."""
        if parts := self.encoding.shared_parts(shard):
            held = None if self.whole is None else inner_tensors(local_of(self.whole))
            taken = set(map(id, tree_leaves((self.metadata, held))))
            self.shared = {path: part for path, part in parts.items() if path in self.shared or id(part) in taken}


def _address(tensor: torch.Tensor) -> int:
    return int(private.storage_id(tensor.untyped_storage()))


def _views(each: _Carried, gathered: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return tuple(whole.view(payload.gathered) for whole, payload in zip(gathered, each.shards, strict=True))


def _changed(name: str) -> RuntimeError:
    return RuntimeError(
        f"shoal: parameter {name} is now gathered by other hooks, or as larger tensors or other dtypes, than in its "
        "first pass. Cast it, quantize it and set its hooks before that."
    )


class Payloads:
    """PayloadAdapter calls `derive` and `moved`, and reads `shards`."""

    def __init__(
        self, parameters: Sequence[tuple[Managed, Encoding, nn.Module]], groups: Groups, policy: MixedPrecisionPolicy
    ) -> None:
        self._carried = [_Carried(*each) for each in parameters]
        self._groups, self._policy = groups, policy
        self._home = groups.device
        self._passes = 0
        self.shards: list[torch.Tensor] = []
        self.core: native.Unit | None = None

    def start(self, sibling: native.Unit, name: str, options: native.UnitOptions) -> list[torch.Tensor]:
        """A collective. A payload's shape is known only once its shard has values. Returns the whole parameters."""
        self._home = torch.device("cpu") if options.offload else self._groups.device
        self.derive()
        self._compare_sizes()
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
        self.core, self._passes = core, 0
        return [each.whole for each in self._carried if each.whole is not None]

    @torch.no_grad()
    @untraced
    def derive(self) -> None:
        self._passes += 1
        for each in self._carried:
            shard, name = each.shard, each.managed.names[0]
            if shard.is_meta:
                raise ValueError(f"shoal: parameter {name} is still on the meta device. Give it memory and values.")
            moved = shard if shard.device == self._groups.device else shard.to(self._groups.device)
            placing, dtype = each.managed.placing, self._dtype(each)
            fresh, each.metadata = each.encoding.encode(moved, placing, each.module, self._policy, dtype)
            if not each.shards:
                each.shards, each.borrowed, each.had_hooks = list(fresh), [True] * len(fresh), has_hooks(shard)
            if has_hooks(shard) != each.had_hooks or len(fresh) != len(each.shards):
                raise _changed(name)
            fresh = [self._fit(name, new, old.rows) for new, old in zip(fresh, each.shards, strict=True)]
            each.note_shared_parts(moved)
            self._check_shared_parts(each)
            own = {_address(inner) for inner in inner_tensors(shard).values()}
            for index, payload in enumerate(fresh):
                self._keep(each, index, payload, _address(payload.rows) in own)
        self.shards = [rows for each in self._carried for rows, _ in each.shards]

    def _compare_sizes(self) -> None:
        sizes = [hash(tuple((len(rows), rows.nbytes) for rows, _ in each.shards)) >> 1 for each in self._carried]
        bounds = torch.tensor([sizes, [-size for size in sizes]], device="cpu")
        self._groups.core().maximum(self._groups.device, "compare the sizes of payloads", bounds)
        for each, spread in zip(self._carried, bounds.sum(0).tolist(), strict=True):
            if spread:
                raise ValueError(
                    f"shoal: fsdp_pre_all_gather of parameter {each.managed.names[0]} returned tensors of different "
                    "sizes on different ranks. It must pad a shard that has fewer rows than the first."
                )

    def _fit(self, name: str, payload: Payload, first: torch.Tensor) -> Payload:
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
            raise _changed(name)
        return payload._replace(rows=rows)

    def _keep(self, each: _Carried, index: int, payload: Payload, borrowed: bool) -> None:
        kept = each.shards[index].rows
        if borrowed and not payload.rows.is_set_to(kept):
            each.shards[index] = payload
        elif not borrowed and each.borrowed[index]:
            each.shards[index] = payload._replace(rows=payload.rows.to(self._home, copy=True))
        elif not borrowed:
            kept.data.copy_(payload.rows)  # The same tensor serves every forward that one backward may go through.
        each.shards[index] = each.shards[index]._replace(gathered=payload.gathered)
        each.borrowed[index] = borrowed

    def _check_shared_parts(self, each: _Carried) -> None:
        """A quantized tensor may have a part that serves all its rows, and each rank decodes with its own."""
        shared = [part for path, part in inner_tensors(each.shard).items() if path in each.shared]
        now = [(id(part), private.version(part)) for part in shared], private.version(each.managed.sharded)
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
                self._refill(each, each.whole)

    def _refill(self, each: _Carried, whole: torch.Tensor) -> None:
        own = local_of(whole)
        with private.preserve_versions((whole, *each.gathered, *inner_tensors(whole).values())):
            if self._passes <= 1 and each.derived and not is_wrapper(own):
                # FSDP2 passes no `out` in the first pass, and a hook may be fit for no other.
                own.copy_(local_of(self._decode(each, each.gathered)[0]))
            else:
                each.encoding.refill(each.shard, _views(each, each.gathered), each.metadata, self._dtype(each), whole)
        # The shard may be another tensor by now, which a hook does not expect.
        for path, part in each.shared.items() if type(own) is type(each.shard) else ():
            set_inner(own, path, part)

    def _dtype(self, each: _Carried) -> torch.dtype:
        dtype: torch.dtype = each.shard.dtype
        return (dtype.is_floating_point and not each.managed.keeps_dtype and self._policy.param_dtype) or dtype

    def _decode(self, each: _Carried, gathered: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        views = _views(each, gathered)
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
        storages = [
            tensor.untyped_storage() for tensor in inner if not (is_wrapper(tensor) or _address(tensor) in aliased)
        ]
        each.derived = [(storage, storage.nbytes()) for storage in storages]

    @torch.no_grad()
    def copies(self) -> list[torch.Tensor]:
        """A collective, outside a pass. Private copies of the whole parameters."""
        assert self.core is not None
        self.derive()
        gathered = iter(self.core.gather_whole())
        return [self._decode(each, [next(gathered) for _ in each.shards])[0] for each in self._carried]
