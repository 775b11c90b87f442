"""Knows the schedulers and weight averages that the program has made."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from shoal._torch import patches

made: weakref.WeakSet[Any] = weakref.WeakSet()


def _note(stock: Callable[..., None], follower: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(follower, *args, **kwargs)
    if isinstance(follower, Hashable):
        made.add(follower)


patches.wrap(patches.FOLLOWERS, *[_note] * len(patches.FOLLOWERS.targets))
