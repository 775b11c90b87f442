"""The choice of how Shoal's backend protects device tensors in flight."""

from collections.abc import Iterator
from contextlib import contextmanager

from shoal import _C


@contextmanager
def avoid_record_streams(flag: bool = True) -> Iterator[None]:
    """Chooses for the calls that this thread issues inside the scope, whatever their group's default.

    With True, a call holds its device tensors until `wait()`, and their memory is reusable straight after. With False,
    it records its streams with the caching allocator. Scopes nest, and the innermost applies.
    """
    if not isinstance(flag, bool):
        raise TypeError(f"avoid_record_streams takes True or False, not {flag!r}")
    outer = _C._exchange_avoid_record_streams(flag)
    try:
        yield
    finally:
        _C._exchange_avoid_record_streams(outer)
