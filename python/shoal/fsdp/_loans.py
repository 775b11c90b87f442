"""Lets code use a unit's modules and weights between the model's forward and its backward, as chunked losses do.

FSDP2 leaves the root's whole parameters in the modules for that time. Shoal puts the shards back, so that a state dict
or an optimizer finds them, and unshards the unit only if something computes with it: when one of its modules is
called, or when an op combines one of its shards with a plain tensor or one on another mesh, which DTensor refuses.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map

from shoal._C import fsdp as native
from shoal.fsdp._parameters import Managed, managed_of
from shoal.fsdp._subclasses import ALIASES, METADATA, as_plain_dtensors, is_plain_array, name_of
from shoal.fsdp._untraced import untraced

_HOOK_KEY: Any = "shoal"
_VIEWS = frozenset({"T", "__getitem__", "mT", "permute", "reshape", "t", "transpose", "unsqueeze", "view"})
_CASTS = frozenset({"bfloat16", "contiguous", "double", "float", "half", "to", "type"})
_REPLAYABLE = _VIEWS | _CASTS | ALIASES

# By the ids of their modules and parameters, which they hold.
_loans: weakref.WeakValueDictionary[int, Loan] = weakref.WeakValueDictionary()


class Loan:
    """One unit's. `cores` are that unit's and those of the units that it shares a parameter with."""

    def __init__(self, cores: Sequence[native.Unit], parameters: Sequence[Managed], modules: Sequence[nn.Module]):
        self._cores, self._parameters, self._modules = cores, parameters, modules
        # Another object each time that the loan begins, and None in between.
        self.term: object | None = None
        self._lent: list[DTensor] = []
        self._unsharded: list[native.Unit] = []
        for each in (*parameters, *modules):
            _loans[id(each)] = self

    def begin(self) -> None:
        self.term = object()
        self._lent = [each.sharded for each in self._parameters if type(each.sharded) is DTensor]
        for shard in self._lent:
            shard.__class__ = _Lent
        for module in self._modules:
            module._forward_pre_hooks[_HOOK_KEY] = _before_call

    def end(self) -> None:
        """Weights that were unsharded stay so, for the backward that ends the loan."""
        if self.term is None:
            return
        for shard in self._lent:
            shard.__class__ = DTensor
        for module in self._modules:
            module._forward_pre_hooks.pop(_HOOK_KEY, None)
        self.term, self._lent, self._unsharded = None, [], []

    def recall(self) -> None:
        unsharded = self._unsharded
        self.end()
        for core in unsharded:
            core.reshard()

    def unshard(self) -> None:
        for core in self._cores:
            if not (core.is_unsharded() or core.is_running()):
                core.unshard(False)
                self._unsharded.append(core)


def _before_call(module: nn.Module, _arguments: Any) -> None:
    """A copy of the module keeps this hook, and has no loan."""
    _unshard_for(module)


@untraced
def _unshard_for(module: nn.Module) -> None:
    if (loan := _loans.get(id(module))) and loan.term is not None:
        loan.unshard()


class _Recipe(NamedTuple):
    """How a view or a cast was made from a shard, in the loan's `term`."""

    parameter: Managed
    term: object
    steps: tuple[Callable[[torch.Tensor], torch.Tensor], ...]

    def apply(self, tensor: Any) -> Any:
        for step in self.steps:
            tensor = step(tensor)
        return tensor


def _recipe_of(tensor: torch.Tensor) -> _Recipe | None:
    """None once the loan is over."""
    if (parameter := managed_of(tensor)) and (loan := _loans.get(id(parameter))) and loan.term is not None:
        return _Recipe(parameter, loan.term, ())
    recipe: _Recipe | None = tensor.__dict__.get("_shoal_recipe")
    loan = _loans.get(id(recipe.parameter)) if recipe else None
    return recipe if recipe and loan and loan.term is recipe.term else None


def _is_current(tensor: Any, recipe: _Recipe) -> bool:
    """A cast is a copy, and either side may have changed since."""
    shard = recipe.parameter.sharded
    assert shard is not None
    with torch.no_grad():
        again = recipe.apply(shard)
    mine, fresh = tensor._local_tensor, again._local_tensor
    return bool(mine.is_set_to(fresh) or (mine.dtype == fresh.dtype and mine.equal(fresh)))


class _Lent(DTensor):
    """The class of a shard on loan, and of its views and casts."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        return _call_with_lent(function, args, kwargs or {})


@untraced
def _call_with_lent(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, operands = name_of(function), tree_leaves((args, kwargs))
    recipes = {}
    for value in operands:
        if type(value) is _Lent:
            recipe = _recipe_of(value)
            if recipe is not None:
                recipes[id(value)] = recipe
            # A recipe must not be saved or copied with its tensor.
            if recipe is None or (recipe.steps and name in ("__reduce_ex__", "__deepcopy__")):
                value.__class__ = DTensor  # type: ignore[assignment]
                value.__dict__.pop("_shoal_recipe", None)

    with as_plain_dtensors(_Lent, operands) as lent:
        try:
            result = function(*args, **kwargs)
        except Exception:
            writes = "out" in kwargs or name in ("__set__", "__setitem__") or name.endswith("_") != name.endswith("__")
            meshes = {value.device_mesh for value in operands if isinstance(value, DTensor)}
            mixed = len(meshes) > 1 or any(map(is_plain_array, operands))
            if (writes and args and id(args[0]) in recipes) or not lent or not mixed:
                raise
            if not all(_is_current(value, recipes[id(value)]) for value in lent):
                raise
            whole_args, whole_kwargs = tree_map(lambda value: _whole(value, recipes.get(id(value))), (args, kwargs))
        else:
            is_new = type(result) is DTensor and all(result is not value for value in lent)
            alone = sum(isinstance(value, torch.Tensor) for value in operands) == 1
            if name in _REPLAYABLE and is_new and alone and args and id(args[0]) in recipes:
                recipe, rest = recipes[id(args[0])], args[1:]
                steps = (*recipe.steps, lambda tensor: function(tensor, *rest, **kwargs))
                result.__dict__["_shoal_recipe"] = recipe._replace(steps=steps)
                result.__class__ = _Lent
            return result
    return function(*whole_args, **whole_kwargs)


def _whole(value: Any, recipe: _Recipe | None) -> Any:
    if recipe is None:
        return value
    _loans[id(recipe.parameter)].unshard()
    whole = recipe.apply(recipe.parameter.whole)
    return whole if value.requires_grad else whole.detach()
