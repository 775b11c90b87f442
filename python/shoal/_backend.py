"""Makes Shoal a backend of torch.distributed."""

import atexit
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict, cast

import torch
import torch.distributed as dist

from _shoal_store import BEING_MADE, narrow_stores
from shoal import _C
from shoal._callbacks import watch_futures
from shoal._torch import patches, private


class Description(TypedDict):
    """What `describe` returns. `hosts` and `addresses` have an entry for each rank of the group."""

    connected: bool
    made_by: Literal["split", "store"]
    transports: list[str]
    provider: str | None
    links: list[str]
    encryption: str | None
    hosts: list[int]
    addresses: list[str]
    instruction_set: str
    lost: list[int]
    error: str | None


@dataclasses.dataclass(frozen=True)
class _Split:
    """Travels through torch in the place of pg_options, which is the only way to tell `_create` about a parent."""

    parent: _C.Backend
    members: list[int]
    options: _C.Options | None


@functools.cache
def register() -> None:
    """The entry point that torch.distributed calls when it first meets the name "shoal"."""
    devices = ["cpu", "cuda"]
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type == private.custom_device_name():
        devices.append(accelerator.type)
    defaults = dict(dist.Backend.default_device_backend_map)
    dist.Backend.register_backend("shoal", _create, extended_api=True, devices=devices)
    # Some versions of torch make the newest backend the default for its devices. Importing Shoal must not do that.
    dist.Backend.default_device_backend_map.clear()
    dist.Backend.default_device_backend_map.update(defaults)
    private.self_recording_backends().add("shoal")
    patches.wrap(patches.DEBUG_WRAPPER, _wrap_others)
    dist.register_rendezvous_handler("shoal", _rendezvous)
    narrow_stores()
    patches.wrap(patches.INIT, _tell_the_store)
    atexit.register(_prepare_for_exit)


def _wrap_others(stock: Callable[..., Any], wrapped_pg: Any, *args: Any, **kwargs: Any) -> Any:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend in one that compares the ranks' calls, as Shoal always does.

    The wrapper would hide Shoal's fast paths from the engine, and put its own reports in the place of Shoal's.
    """
    return wrapped_pg if isinstance(wrapped_pg, _C.Backend) else stock(wrapped_pg, *args, **kwargs)


def describe(group: dist.ProcessGroup | None = None) -> Description:
    """How a group, by default the world, was made, how its ranks are linked, and what has gone wrong with it."""
    return cast(Description, _require_backend(group or private.default_group())._describe())


@contextlib.contextmanager
def label(text: str) -> Iterator[None]:
    """Names the collectives that this thread issues in the block. Ranks whose labels differ get a mismatch error."""
    scope = _C.Label(text)
    try:
        yield
    finally:
        scope.close()


def split_group(
    parent_pg: dist.ProcessGroup | None = None,
    split_ranks: Sequence[Sequence[int]] | None = None,
    timeout: timedelta | None = None,
    pg_options: _C.Options | None = None,
    group_desc: str | None = None,
) -> dist.ProcessGroup | None:
    """Returns the subgroup in `split_ranks` that holds this rank, or None if there is none.

    `split_ranks` lists disjoint subgroups by their ranks in `parent_pg`, which by default is the world. Ranks that are
    in none need not call. The timeout is by default the parent's.
    """
    parent_pg = parent_pg or private.default_group()
    parent = _require_backend(parent_pg)
    members = _own_part(split_ranks, parent_pg.rank(), parent_pg.size())
    if members is None:
        return None
    # torch's own names count every group, which ranks that do not call would get wrong.
    name = f"{parent_pg.group_name}:{parent._name_subgroup(members)}"
    global_ranks = [dist.get_global_rank(parent_pg, member) for member in members]
    backend, store = private.world.pg_map[parent_pg]
    if ":" in backend:
        served = (device for device in private.device_types(parent_pg) if find_backend(parent_pg, device))
        backend = ",".join(f"{device.type}:shoal" for device in served)
    group, _ = private.make_group(
        len(members),
        members.index(parent_pg.rank()),
        global_ranks,
        backend,
        store,
        cast(Any, hashlib.sha256(name.encode()).hexdigest()[:32]),
        backend_options=_Split(parent, members, pg_options),
        timeout=private.timeout(parent.options) if timeout is None else timeout,
        group_desc=group_desc,
    )
    assert isinstance(group, dist.ProcessGroup)
    private.world.pg_group_ranks[group] = {global_rank: rank for rank, global_rank in enumerate(global_ranks)}
    return group


def _own_part(split_ranks: Sequence[Sequence[int]] | None, rank: int, size: int) -> list[int] | None:
    parts = [[operator.index(member) for member in part] for part in split_ranks or ()]
    if not parts or not all(parts):
        raise ValueError(f"split_ranks must be a list of lists of ranks, none of them empty, but is {split_ranks}.")
    everyone = [member for part in parts for member in part]
    if len(set(everyone)) != len(everyone) or not all(0 <= member < size for member in everyone):
        raise ValueError(f"split_ranks must hold ranks from 0 to {size - 1}, each at most once, but is {split_ranks}.")
    return next((part for part in parts if rank in part), None)


def _create(request: Any, options: object) -> _C.Backend:
    watch_futures()
    members = list(request.global_ranks_in_group)
    parent = None
    if isinstance(options, _Split):
        parent, members, options = options.parent, options.members, options.options
    elif members and dist.is_initialized():
        parent = find_backend(private.default_group())
    if options is None:
        options = _C.Options()
    if not isinstance(options, _C.Options):
        raise TypeError(f"pg_options for Shoal must be a shoal.Options, but is a {type(options).__qualname__}.")
    await_reconfigure = getattr(request, "enable_reconfigure", False)
    rank, size = request.group_rank, request.group_size
    return _C.Backend.create(
        request.store, rank, size, options, request.timeout, parent, members, await_reconfigure, request.group_id
    )


def find_backend(group: dist.ProcessGroup, device: torch.device | None = None) -> _C.Backend | None:
    for candidate in private.device_types(group) if device is None else [device]:
        backend = private.get_backend(group)(candidate)
        backend = getattr(backend, "wrapped_pg", backend)  # A program may put torch's debug wrapper around it.
        if isinstance(backend, _C.Backend):
            return backend
    return None


def _require_backend(group: dist.ProcessGroup) -> _C.Backend:
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"Expected a process group that this rank is a member of, but got {group!r}.")
    backend = find_backend(group)
    if backend is None:
        raise ValueError(f"This needs a group on Shoal's backend, but this group's is {group.name()}.")
    return backend


def _tell_the_store(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(inspect.signature(stock).parameters, args, strict=False)) | kwargs
    token = BEING_MADE.set((given.get("backend"), given.get("pg_options")))
    try:
        return stock(*args, **kwargs)
    finally:
        BEING_MADE.reset(token)


def _rendezvous(url: str, timeout: timedelta = dist.default_pg_timeout) -> Iterator[tuple[dist.Store, int, int]]:
    """init_method="shoal://" reads the environments of srun and mpirun, as well as torchrun's."""
    if url.partition(":")[2].strip("/"):
        raise ValueError('init_method="shoal://" takes the rank, the size and the address from the launcher alone.')
    rank, size = _C.read_launch()
    _, options = BEING_MADE.get()
    yield _C.open_store(timeout, options if isinstance(options, _C.Options) else None), rank, size


def _prepare_for_exit() -> None:
    failing = hasattr(sys, "last_value")
    for group in list(private.world.pg_map):
        if backend := find_backend(group):
            backend._prepare_for_exit(failing)
