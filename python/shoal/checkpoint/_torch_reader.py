"""Reads a folder of torch.distributed.checkpoint through torch's own reader, into this rank's parts of tensors."""

import io
import itertools
import math
import os
import pathlib
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader, metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shoal._C import checkpoint as native
from shoal._torch import private
from shoal._torch.private import tree_leaves
from shoal.checkpoint import _stores
from shoal.checkpoint._errors import CheckpointError

Node = dict[Any, Any]
Path = tuple[Any, ...]

_LARGEST_METADATA = 1 << 30
_NOTHING = torch.Size([0])


class _MetadataUnpickler(pickle.Unpickler):
    """torch's reader would run any code that the file names. This makes only what metadata consists of."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":
            return pathlib.PurePosixPath
        kind = vars(metadata).get(name)
        if module == metadata.__name__ and isinstance(kind, type) and kind.__module__ == module:
            return kind
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        if (module, name) in private.CHECKPOINT_PICKLES:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which Shoal does not run")


def nodes(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    yield path, node
    for step, inner in node.items():
        if isinstance(inner, dict):
            yield from nodes(inner, (*path, step))


class Reader(DefaultLoadPlanner):
    """Takes requests, and serves them at `read`.

    Attributes:
        tree: The state dict that was saved, with the key of each stored value in its place. Lists are dicts by index.
        renumbered: The dicts whose keys were given back as integers. The format has all keys as text.
    """

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder
        path = os.path.join(folder, ".metadata")
        data = native.read_file(path, _LARGEST_METADATA)
        self.tree: Node = {}
        self.renumbered: list[str] = []
        try:
            self._metadata = _MetadataUnpickler(io.BytesIO(data)).load()
            for key in self._metadata.state_dict_metadata:
                *steps, last = (self._metadata.planner_data or {}).get(key, (key,))
                node = self.tree
                for step in steps:
                    node = node.setdefault(step, {})
                node[last] = key
        except Exception as error:
            raise CheckpointError(f"cannot read {path}: {error}", CheckpointError.Kind.DAMAGED) from error
        self._items: list[ReadItem] = []
        self._targets: dict[metadata.MetadataIndex, torch.Tensor] = {}
        self._values: dict[str, Any] = {}
        self._finishers: list[Callable[[], object]] = []

    def tensor_at(self, key: object) -> metadata.TensorStorageMetadata | None:
        stored = self._metadata.state_dict_metadata.get(key) if isinstance(key, str) else None
        return stored if isinstance(stored, metadata.TensorStorageMetadata) else None

    def request_part(self, key: str, part: native.ShardSlice, values: torch.Tensor) -> None:
        """`values` is the local tensor in which the part lies."""
        values = values.detach()
        if part.count == 0:
            return
        if part.region:
            starts = [itertools.accumulate((n for _, n in runs), initial=0) for runs in part.region]
            for runs in itertools.product(*map(zip, part.region, starts)):
                box = values[tuple(slice(start, start + length) for (_, length), start in runs)]
                self._request_box(key, [first for (first, _), _ in runs], box)
        elif values.shape == part.shape and part.count == values.numel():
            self._request_box(key, [0] * values.dim(), values)
        else:
            # A flat shard begins and ends within rows.
            row = math.prod(part.shape[1:])
            first, end = part.first // row, -(-(part.first + part.count) // row)
            rows = torch.empty((end - first, *part.shape[1:]) if part.shape else (), dtype=values.dtype)
            self._request_box(key, [first, *[0] * (rows.dim() - 1)][: rows.dim()], rows)
            wanted = rows.view(-1).narrow(0, part.first - first * row, part.count)
            self._finishers.append(lambda: values.view(-1).narrow(0, part.offset, part.count).copy_(wanted))

    def request_whole(self, node: Any, name: object = "") -> Callable[[], Any]:
        """Any part of the tree. After `read`, the result gives it with its values."""
        if isinstance(node, dict):
            inner = {step: self.request_whole(each, step) for step, each in node.items()}
            if node and all(isinstance(step, int) for step in node):
                return lambda: [inner[step]() for step in sorted(inner)]
            if node and all(re.fullmatch("0|-?[1-9][0-9]*", str(step)) for step in node):
                self.renumbered.append(str(name))
                inner = {int(step): get for step, get in inner.items()}
            return lambda: {step: get() for step, get in inner.items()}
        if (stored := self.tensor_at(node)) is None:
            index = metadata.MetadataIndex(node)
            self._items.append(ReadItem(LoadItemType.BYTE_IO, index, _NOTHING, index, _NOTHING, _NOTHING))
        else:
            self._values[node] = torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")
            self._request_box(node, [0] * len(stored.size), self._values[node])
        return lambda: self._values[node]

    def read(self) -> None:
        try:
            reader = private.reader_of_urls()(self.folder) if "://" in self.folder else FileSystemReader(self.folder)
            reader.set_up_storage_reader(self._metadata, False)
            with warnings.catch_warnings():
                # Nothing writes to it.
                warnings.filterwarnings("ignore", "The given buffer is not writable")
                reader.read_data(LoadPlan(self._items), self).wait()
        except Exception as error:
            is_refused = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
            kind = CheckpointError.Kind.SYSTEM if is_refused else CheckpointError.Kind.DAMAGED
            raise CheckpointError(f"cannot read {self.folder}: {_stores.describe_error(error)}", kind) from None
        for finish in self._finishers:
            finish()
        self._items, self._targets, self._finishers = [], {}, []

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        try:
            self._values[read_item.dest_index.fqn] = torch.load(value, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            self._values[read_item.dest_index.fqn] = Unsafe(read_item.dest_index.fqn)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        box = zip(read_item.dest_offsets, read_item.lengths, strict=True)
        return self._targets[read_item.dest_index][tuple(slice(first, first + length) for first, length in box)]

    def _request_box(self, key: str, corner: Sequence[int], target: torch.Tensor) -> None:
        stored = self._metadata.state_dict_metadata[key]
        if sum(math.prod(chunk.sizes) for chunk in stored.chunks) != math.prod(stored.size):
            raise CheckpointError(
                f"the chunks of {key} in {self.folder} do not make up the tensor", CheckpointError.Kind.DAMAGED
            )
        chunk = metadata.ChunkStorageMetadata(torch.Size(corner), target.shape)
        # One box may go to two tensors, so each request has a name of its own.
        index = metadata.MetadataIndex(str(len(self._targets)))
        self._targets[index] = target
        for item in create_read_items_for_chunk_list(key, stored, [chunk]):
            self._items.append(
                ReadItem(item.type, index, item.dest_offsets, item.storage_index, item.storage_offsets, item.lengths)
            )


class Unsafe(str):
    """Stands for the value with this key, which only running pickled code could make."""


def safe(value: Any) -> Any:
    if unsafe := [leaf for leaf in tree_leaves(value) if isinstance(leaf, Unsafe)]:
        raise CheckpointError(f"{unsafe[0]} is a pickled object, which Shoal does not load")
    return value
