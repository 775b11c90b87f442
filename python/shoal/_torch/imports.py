"""Changes modules without importing them, whether they are loaded before or after."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def rebind(names: set[str], old: object, new: object) -> None:
    """Points each name at `new` in every loaded module that has imported `old` under it."""
    for module in list(sys.modules.values()):
        # Lazy modules answer getattr by importing.
        if issubclass(type(module), ModuleType):
            members = object.__getattribute__(module, "__dict__")
            members.update({name: new for name in names if members.get(name) is old})


def after_import(name: str, change: Callable[[], None]) -> None:
    """Calls `change` once the module has run, and before its importer sees it."""
    if name in sys.modules:
        change()
    else:
        sys.meta_path.insert(0, _Finder(name, change))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, change: Callable[[], None]) -> None:
        self._name, self._change, self._searching = name, change, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._change)
        return spec


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader, change: Callable[[], None]) -> None:
        self._loader, self._change = loader, change

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._change()
