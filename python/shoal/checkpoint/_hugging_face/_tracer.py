"""Watches transformers convert tensors that have no values, and notes where each element would have come from.

The result is a recipe, in the JSON of docs/checkpoint-format.md, which the C++ side follows for any range of elements.
So the rules are those of the installed transformers, whatever they are, as long as they only move elements about.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shoal._torch import private
from shoal._torch.private import TorchDispatchMode, tree_leaves

Recipe = dict[str, Any]

_aten = torch.ops.aten


class Untraceable(Exception):
    """A conversion computes new values."""


def source(name: str, shape: Sequence[int]) -> Recipe:
    return {"shape": list(shape), "source": name}


def source_names(recipe: Recipe) -> set[str]:
    if "source" in recipe:
        return {recipe["source"]}
    inputs = [recipe["view"]] if "view" in recipe else recipe.get("join", [])
    return {name for each in inputs for name in source_names(each)}


class _ListsAsTensors(TorchFunctionMode):
    """torch would put a list of indices on the meta device too, and so lose it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            args = (
                args[0],
                tuple(torch.tensor(each, device="cpu") if isinstance(each, list) else each for each in args[1]),
            )
        return func(*args, **(kwargs or {}))


class Tracer(TorchDispatchMode):
    """Every storage that it knows holds the result of one recipe. A view of a storage needs no watching."""

    def __init__(self) -> None:
        super().__init__()
        # Holding the tensor keeps its storage's address from being used again.
        self._storages: dict[int, tuple[torch.Tensor, Recipe]] = {}

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with torch.no_grad(), _ListsAsTensors(), self:
            yield

    def watch(self, tensor: torch.Tensor, recipe: Recipe) -> torch.Tensor:
        self._storages.setdefault(private.storage_id(tensor.untyped_storage()), (tensor, recipe))
        return tensor

    def blank(self, recipe: Recipe, dtype: torch.dtype) -> torch.Tensor:
        return self.watch(torch.empty(recipe["shape"], dtype=dtype, device="meta"), recipe)

    def recipe_of(self, tensor: torch.Tensor) -> Recipe:
        if not self._knows(tensor):
            raise Untraceable("it makes a tensor of its own")
        whole, recipe = self._storages[private.storage_id(tensor.untyped_storage())]
        if tensor.dtype != whole.dtype:
            raise Untraceable("it reads the bytes as another dtype")
        if tensor.shape == whole.shape and tensor.stride() == whole.stride():
            return recipe
        shape, strides = list(tensor.shape), list(tensor.stride())
        return {"shape": shape, "view": recipe, "offset": tensor.storage_offset(), "strides": strides}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, func.overloadpacket
        if operator in (_aten.new_zeros, _aten.zeros_like) and self._knows(args[0]):
            shape = args[1] if operator is _aten.new_zeros else args[0].shape
            return self.blank({"shape": list(shape), "zeros": True}, kwargs.get("dtype") or args[0].dtype)
        if func.is_view or operator is private.unsafe_view or not any(map(self._knows, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        if operator in (_aten.clone, private.to_copy):
            return self.blank(self.recipe_of(args[0]), kwargs.get("dtype") or args[0].dtype)
        if func in (_aten.cat.default, _aten.stack.default):
            dimension = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            stacks = operator is _aten.stack
            return self._join([each.unsqueeze(dimension) if stacks else each for each in args[0]], dimension)
        if func is _aten.index.Tensor:
            *skipped, picks = args[1]
            if (
                all(each is None for each in skipped)
                and not picks.is_meta
                and picks.dim() == 1
                and picks.dtype == torch.int64
            ):
                rows = [args[0].narrow(len(skipped), pick, 1) for pick in picks.tolist()]
                return self._join(rows, len(skipped))
        raise Untraceable(f"it computes with {operator.__name__}")

    def _join(self, tensors: list[torch.Tensor], dimension: int) -> torch.Tensor:
        dimension %= tensors[0].dim()
        shapes = {(*each.shape[:dimension], *each.shape[dimension + 1 :]) for each in tensors}
        if len(shapes) > 1 or len({each.dtype for each in tensors}) > 1:
            raise Untraceable("it joins tensors whose shapes or dtypes differ")
        shape = list(tensors[0].shape)
        shape[dimension] = sum(each.shape[dimension] for each in tensors)
        inputs = [self.recipe_of(each) for each in tensors]
        return self.blank({"shape": shape, "join": inputs, "dimension": dimension}, tensors[0].dtype)

    def _knows(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and private.storage_id(value.untyped_storage()) in self._storages
