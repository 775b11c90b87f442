"""Finds the next call or reading of a model, or of a part of it, with no hook that a copy of it would keep."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Set
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from shoal._torch import patches
from shoal.checkpoint._model import unwrap
from shoal.fsdp._forward import before_calls


class ForwardWatch:
    def __init__(
        self,
        model: nn.Module,
        action: Callable[[bool, list[torch.Tensor]], None],
        before_reading: Callable[[str], None],
    ) -> None:
        """Both are methods. `action` is told whether the call trains, and of its plain tensors."""
        self._modules = set(map(id, unwrap(model).modules()))
        self._action = weakref.WeakMethod(action)
        self._before_reading = weakref.WeakMethod(before_reading)
        self._thread = threading.get_ident()
        self._evaluating: Set[int] = frozenset()
        self._hook: RemovableHandle | None = None

    def arm(self, evaluating: Set[int]) -> None:
        """A module in evaluation mode trains only if it is among `evaluating`, which were so at the last step."""
        self._evaluating = evaluating
        if self._hook is None:
            self._hook = register_module_forward_pre_hook(self._see)
            # The engine's pass would begin before any hook runs.
            before_calls.append(self._see)
            _armed().append(self)

    def disarm(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
            before_calls.remove(self._see)
            _armed().remove(self)

    def see_reading(self, module: nn.Module, what: str) -> None:
        if id(module) in self._modules and threading.get_ident() == self._thread and (tell := self._before_reading()):
            tell(what)

    def _see(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        if (action := self._action()) is None:
            self.disarm()
        elif id(inner := unwrap(module)) in self._modules:
            trains = torch.is_grad_enabled() and (inner.training or id(inner) in self._evaluating)
            action(trains, [each for each in arguments if type(each) is torch.Tensor])


@functools.cache
def _armed() -> list[ForwardWatch]:
    watches: list[ForwardWatch] = []

    def read(what: str, stock: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        for watch in watches:
            watch.see_reading(module, what)
        return stock(module, *args, **kwargs)

    uses = "takes the model's state dict", "copies the model"
    patches.wrap(patches.MODEL_READS, *(functools.partial(read, what) for what in uses))
    return watches


# torch warns that such a hook also runs for the wrapper, which this one relies on.
warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
