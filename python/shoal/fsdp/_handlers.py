"""Puts a function of Shoal's in front of what DTensor does for an op."""

from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import DTensor

_HANDLERS: dict[Any, Callable[..., Any]] = DTensor._op_dispatcher._custom_op_handlers


def handle(op: Any, handler: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
    _HANDLERS.setdefault(op, handler)


def leave_to_dtensor(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A handler has no other way to pass a call on than to step aside for it."""
    handler = _HANDLERS.pop(op, None)
    try:
        return op(*args, **kwargs)
    finally:
        if handler is not None:
            _HANDLERS[op] = handler
