"""Sharded tensors among a document's values, such as a weight average in `extra`, or a number for each row of a weight.

They are stored like parameters, under their path in the document. A load has no tensor of the job's to fill, so it
works out where each belongs.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shoal._C import checkpoint as native
from shoal._torch.dtensors import cut_dim, local_of, make_dtensor, make_spec, region_of, take_region
from shoal._torch.private import StridedShard, tree_map_only
from shoal.checkpoint._chunks import Chunks, chunks_from, chunks_of, has_chunks
from shoal.checkpoint._errors import CheckpointError
from shoal.checkpoint._model import ModelTensor, by_name, local, slice_of

_OWN_CHUNKS = "/chunks"


def is_sharded(value: object) -> bool:
    return isinstance(value, DTensor) or has_chunks(value)


def describe(
    value: torch.Tensor, name: str, item: ModelTensor | None
) -> tuple[dict[str, Any], list[native.LocalTensor]]:
    """Its entry in the document, the same on all ranks, and what is stored. It may be the state of `item`."""
    part = slice_of(value, [name])
    entry = {"name": name, "dtype": str(value.dtype).removeprefix("torch."), "shape": part.shape}
    if isinstance(value, DTensor):
        entry |= {"mesh": _mesh_key(value.device_mesh), "placements": _placement_keys(value)}
        if item is not None:
            entry["parameter"] = _placement_keys(item.tensor)
        return entry, [_shard(local(value, name), part)]
    chunks = chunks_of(value, name)
    text = json.dumps([value.shape, chunks, item and item.place()]).encode()
    own = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    note = native.LocalTensor(own, [slice_of(own, [name + _OWN_CHUNKS])], False, False)
    return entry, [_shard(chunks.packed(local(value, name)), part), note]


def spread_like(state: Any, parameter: DTensor) -> Any:
    """State that was saved beside a plain parameter, for a sharded one. Its arrays may lie in lists and dicts."""

    def spread(whole: torch.Tensor) -> torch.Tensor:
        if whole.dim() == 0 or is_sharded(whole):
            return whole
        spec = make_spec(parameter.device_mesh, _following(parameter, whole.shape, {}), whole.shape, whole.dtype)
        return make_dtensor(take_region(whole, region_of(spec)).to(local_of(parameter).device), spec)

    return tree_map_only(torch.Tensor, spread, state)


class Placer:
    """Makes the tensors for a load. They have their values once the load has read them, and after `finish`."""

    def __init__(self, loaded: native.Loaded, items: list[ModelTensor]) -> None:
        self._loaded, self._items = loaded, items
        self._named: dict[str, ModelTensor] = {}
        self._meshes: list[DeviceMesh] = []
        self._unpacking: list[Callable[[], None]] = []

    def value(self, owner: str, entry: Mapping[str, Any]) -> torch.Tensor:
        """Comes back as it was if the job still has its mesh, and otherwise as near to the model's layout as it can."""
        if "mesh" not in entry:
            return self._as_saved(owner, entry) if self._loaded.has_same_ranks else self._whole(owner, entry)
        self._survey()
        (sizes, names), placements = entry["mesh"], _placements(entry["placements"])
        if mesh := next((each for each in self._meshes if _mesh_key(each) == entry["mesh"]), None):
            return self._dtensor(owner, entry, mesh, placements)
        spans_world = len(sizes) == 1 and dist.is_initialized()
        if spans_world and sizes[0] == dist.get_world_size():
            return self._dtensor(owner, entry, self._world_mesh(names), placements)
        if (item := self._namesake(entry)) is not None:
            if not isinstance(item.tensor, DTensor):
                return self._whole(owner, entry)
            return self._dtensor(owner, entry, item.tensor.device_mesh, item.tensor.placements)
        alike = (each for each in self._meshes if each.ndim == len(sizes) and _mesh_key(each)[1] == names)
        if mesh := next(alike, None) or (self._world_mesh(names) if spans_world else None):
            unstriped = [each if (dim := cut_dim(each)) is None else Shard(dim) for each in placements]
            return self._dtensor(owner, entry, mesh, unstriped)
        return self._whole(owner, entry)

    def state(
        self, owner: str, entry: Mapping[str, Any], item: ModelTensor, present: Mapping[str, Any]
    ) -> torch.Tensor:
        """The state of `item`. `present` has what the optimizer holds for it now, by the names in a checkpoint."""
        parameter, device = item.tensor, local_of(item.tensor).device
        if item.is_flat:
            raise ValueError(f"{entry['name']} does not fit a flat parameter; use use_orig_params")
        if "mesh" not in entry:
            return self._chunked_state(owner, entry, item, present.get(entry["name"]))
        if not isinstance(parameter, DTensor):
            return self._whole(owner, entry, device)
        placements = _placements(entry["placements"])
        if entry["parameter"] != _placement_keys(parameter) or len(placements) != parameter.device_mesh.ndim:
            pairs = zip(_placements(entry["parameter"]), placements, strict=False)
            seen = {dim: cut_dim(own) for its, own in pairs if (dim := cut_dim(its)) is not None}
            placements = _following(parameter, entry["shape"], seen)
        return self._dtensor(owner, entry, parameter.device_mesh, placements, device)

    def finish(self) -> None:
        for unpack in self._unpacking:
            unpack()

    def _survey(self) -> None:
        if not self._named:
            self._named = by_name(self._items)
            meshes = (item.tensor.device_mesh for item in self._items if isinstance(item.tensor, DTensor))
            self._meshes = list({id(mesh): mesh for mesh in meshes}.values())

    def _namesake(self, entry: Mapping[str, Any]) -> ModelTensor | None:
        """The model's tensor of that shape whose name ends the value's key, as in a copy of the model's state dict."""
        steps = entry["name"].rpartition("['")[2].removesuffix("']").split(".")
        found = (self._named.get(".".join(steps[start:])) for start in range(len(steps)))
        return next((item for item in found if item and list(item.tensor.shape) == entry["shape"]), None)

    def _world_mesh(self, names: list[str] | None) -> DeviceMesh:
        kind = self._meshes[0].device_type if self._meshes else "cpu"
        world: Any = dist.group.WORLD
        self._meshes.append(DeviceMesh.from_group(world, kind, mesh_dim_names=tuple(names) if names else None))
        return self._meshes[-1]

    def _whole(self, owner: str, entry: Mapping[str, Any], device: torch.device | str = "cpu") -> torch.Tensor:
        tensor = torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]), device=device)
        self._loaded.fill(owner, _shard(tensor, slice_of(tensor, [entry["name"]])))
        return tensor

    def _dtensor(
        self,
        owner: str,
        entry: Mapping[str, Any],
        mesh: DeviceMesh,
        placements: Sequence[Placement],
        device: torch.device | None = None,
    ) -> torch.Tensor:
        spec = make_spec(mesh, placements, entry["shape"], dtype := getattr(torch, entry["dtype"]))
        shape = [sum(length for _, length in runs) for runs in region_of(spec)]
        tensor = make_dtensor(own := torch.empty(shape, dtype=dtype, device=device or mesh.device_type), spec)
        self._loaded.fill(owner, _shard(own, slice_of(tensor, [entry["name"]])))
        return tensor

    def _chunked(
        self, owner: str, entry: Mapping[str, Any], shape: Sequence[int], chunks: Chunks, device: torch.device | str
    ) -> torch.Tensor:
        tensor = chunks.mark(torch.zeros(shape, dtype=getattr(torch, entry["dtype"]), device=device))
        self._loaded.fill(owner, _shard(packed := chunks.packed(tensor), slice_of(tensor, [entry["name"]])))
        self._unpacking.append(lambda: chunks.unpack(packed, tensor))
        return tensor

    def _own_chunks(self, owner: str, entry: Mapping[str, Any]) -> tuple[list[int], Chunks, Any]:
        shape, fields, place = json.loads(bytes(self._loaded.read_whole(owner, entry["name"] + _OWN_CHUNKS).tolist()))
        return shape, chunks_from(*fields), place

    def _as_saved(self, owner: str, entry: Mapping[str, Any]) -> torch.Tensor:
        return self._chunked(owner, entry, *self._own_chunks(owner, entry)[:2], "cpu")

    def _chunked_state(self, owner: str, entry: Mapping[str, Any], item: ModelTensor, present: Any) -> torch.Tensor:
        device, name = local_of(item.tensor).device, entry["name"]
        if has_chunks(present):
            return self._chunked(owner, entry, present.shape, chunks_of(present, name), device)
        shape, chunks, place = self._own_chunks(owner, entry)
        if self._loaded.has_same_ranks and place == item.place():
            return self._chunked(owner, entry, shape, chunks, device)
        # Where it was cut as the parameter was, it is so again.
        before, now, whole = place[0][2], item.place()[0][2], item.slices[0].shape
        if len(entry["shape"]) == len(whole) and all(len(runs) <= 1 for runs in now):
            follows = [ours == its for ours, its in zip(entry["shape"], whole, strict=True)]

            def like(region: Any) -> list[Any]:
                return [runs if yes else [[0, n]] for runs, yes, n in zip(region, follows, entry["shape"], strict=True)]

            if like(before) == [list(map(list, runs)) for runs in chunks.region()]:
                starts, sizes = zip(*(runs[0] if runs else (0, 0) for runs in like(now)), strict=True)
                chunks = chunks_from(entry["shape"], [starts], [[0] * len(sizes)], [sizes])
                return self._chunked(owner, entry, sizes, chunks, device)
        raise CheckpointError(
            f"{name} is not cut like its parameter, so only the optimizer can tell which chunks a rank holds in "
            "another layout. Have it make its state before the load"
        )


def _shard(values: torch.Tensor, part: native.ShardSlice) -> native.LocalTensor:
    shard = native.LocalTensor(values, [part], False, True)
    shard.may_have_copies = True
    return shard


def _mesh_key(mesh: DeviceMesh) -> list[Any]:
    return [list(mesh.shape), list(mesh.mesh_dim_names) if mesh.mesh_dim_names else None]


def _placement_keys(tensor: torch.Tensor) -> list[list[int]]:
    """For each dimension of the mesh: nothing, the dimension that it cuts, or that and the number of stripes."""
    keys = []
    for each in getattr(tensor, "placements", ()):
        stripes = [int(each.split_factor)] if isinstance(each, StridedShard) else []
        keys.append([] if (dim := cut_dim(each)) is None else [dim % tensor.dim(), *stripes])
    return keys


def _placements(keys: Sequence[Sequence[int]]) -> list[Placement]:
    return [
        Replicate() if not key else Shard(key[0]) if len(key) == 1 else StridedShard(key[0], split_factor=key[1])
        for key in keys
    ]


def _following(parameter: DTensor, shape: Sequence[int], seen: Mapping[int, int | None]) -> list[Placement]:
    """Cuts a tensor of that shape as the parameter is cut, in the dimensions that they share.

    `seen` has its dimension for some of the parameter's. Any other is taken to have the same number.
    """
    keys = []
    for key in _placement_keys(parameter):
        dim = seen.get(key[0], key[0]) if key else None
        is_shared = dim is not None and dim < len(shape) and shape[dim] == parameter.shape[key[0]]
        keys.append([dim, *key[1:]] if is_shared and dim is not None else [])
    return _placements(keys)
