"""Plain tensors that say which boxes of a larger one they hold, by the fields of torch's CheckpointableTensor."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from shoal._torch.dtensors import Region

_Box = tuple[slice, ...]


class Chunks(NamedTuple):
    """A checkpoint holds them *packed*: in the order that they have in the whole tensor, with no padding between."""

    global_shape: tuple[int, ...]
    global_offsets: tuple[tuple[int, ...], ...]
    local_offsets: tuple[tuple[int, ...], ...]
    local_sizes: tuple[tuple[int, ...], ...]

    def region(self) -> Region:
        region: Region = []
        for runs in self._runs():
            region.append([])
            for start, length in runs:
                if region[-1] and sum(region[-1][-1]) == start:
                    start, length = region[-1][-1][0], region[-1].pop()[1] + length
                region[-1].append((start, length))
        return region

    def packed(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view, if there is one chunk."""
        boxes = list(self._boxes())
        if len(boxes) == 1:
            return tensor.detach()[boxes[0][0]]
        packed = tensor.detach().new_empty([sum(length for _, length in runs) for runs in self._runs()])
        for local, box in boxes:
            packed[box] = tensor.detach()[local]
        return packed

    def unpack(self, packed: torch.Tensor, tensor: torch.Tensor) -> None:
        for local, box in self._boxes():
            tensor.detach()[local] = packed.detach()[box]

    def mark(self, tensor: torch.Tensor) -> torch.Tensor:
        vars(tensor).update(self._asdict())
        return tensor

    def _filled(self) -> list[tuple[tuple[int, ...], ...]]:
        return [each for each in zip(*self[1:], strict=True) if math.prod(each[2])]

    def _runs(self) -> Region:
        filled = self._filled()
        return [sorted({(start[dim], size[dim]) for start, _, size in filled}) for dim in range(len(self.global_shape))]

    def _boxes(self) -> Iterator[tuple[_Box, _Box]]:
        """Where each chunk lies in the local tensor, and in the packed one."""
        all_runs = self._runs()
        for start, local_start, size in self._filled():
            before = [sum(n for first, n in runs if first < at) for at, runs in zip(start, all_runs, strict=True)]
            yield _box(local_start, size), _box(before, size)


def has_chunks(value: object) -> bool:
    if not hasattr(value, "global_offsets"):
        return False
    return isinstance(value, torch.Tensor) and all(hasattr(value, field) for field in Chunks._fields)


def chunks_from(shape: Sequence[int], *lists: Sequence[Sequence[int]]) -> Chunks:
    return Chunks(tuple(shape), *(tuple(map(tuple, each)) for each in lists))


def chunks_of(tensor: torch.Tensor, name: str) -> Chunks:
    chunks = chunks_from(*(getattr(tensor, field) for field in Chunks._fields))
    if len({len(each) for each in chunks[1:]}) > 1 or not all(
        _fits(start, size, chunks.global_shape) and _fits(local_start, size, tensor.shape)
        for start, local_start, size in zip(*chunks[1:], strict=True)
    ):
        raise ValueError(f"the chunks of {name} do not fit it, {tuple(tensor.shape)}, or its global_shape: {chunks}")
    all_runs, starts = chunks._runs(), [start for start, _, _ in chunks._filled()]
    overlap = any(sum(one) > other[0] for runs in all_runs for one, other in itertools.pairwise(runs))
    if overlap or not len(starts) == len(set(starts)) == math.prod(map(len, all_runs)):
        raise ValueError(f"the chunks of {name} must be all the combinations of some runs along each dimension")
    return chunks


def _fits(start: Sequence[int], size: Sequence[int], shape: Sequence[int]) -> bool:
    bounds = zip(start, size, shape, strict=False)
    return len(start) == len(size) == len(shape) and all(0 <= first <= first + n <= end for first, n, end in bounds)


def _box(start: Sequence[int], size: Sequence[int]) -> _Box:
    return tuple(slice(first, first + length) for first, length in zip(start, size, strict=True))
