"""The class that takes the place of ProcessGroupGloo, which torch itself also constructs for the name "gloo"."""

import socket
from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

from shoal import _C
from shoal._backend import find_backend
from shoal._replace import _ddp_logger, _groups
from shoal._torch import patches, private

_STOCK = patches.stock(patches.GLOO_CLASS)
_BindingType = type if TYPE_CHECKING else type(_C.Backend)


class _GlooOptions(private.c10d_bindings.Backend.Options):  # type: ignore[misc]
    """A group has one thread however many are set, and listens on the first of the devices."""

    def __init__(self) -> None:
        super().__init__("gloo", dist.default_pg_timeout)
        private.gloo_devices.set(self, [])
        private.gloo_threads.set(self, 2)


class _AnyBackendOfShoal(_BindingType):  # type: ignore[misc,valid-type]
    """A group hands its backend out as a plain `_C.Backend` once the Python object that made it is gone."""

    def __instancecheck__(cls, instance: object) -> bool:
        if cls is not ProcessGroupGloo:
            return type.__instancecheck__(cls, instance)
        return isinstance(instance, _C.Backend) or (_STOCK is not None and isinstance(instance, _STOCK))


class ProcessGroupGloo(_C.Backend, metaclass=_AnyBackendOfShoal):
    """A backend of Shoal's, with the constructor of Gloo's."""

    Device = _C.GlooDevice

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta | float | _GlooOptions = dist.default_pg_timeout,
        enable_reconfigure: bool = False,
        *,
        options: _GlooOptions | None = None,
    ) -> None:
        if isinstance(timeout, _GlooOptions):
            options = timeout
        device, members, name, own, parent = self.create_default_device(), [], "", _C.Options(), None
        if options is not None:
            if not private.gloo_devices(options):
                raise RuntimeError("No device(s) specified. Set the options' _devices, as for Gloo.")
            device, timeout, name = private.gloo_devices(options)[0], private.timeout(options), options.group_name
            enable_reconfigure = getattr(options, "enable_reconfigure", False)
        if (request := _groups.request.get()) is not None:
            # TORCH_DISTRIBUTED_DEBUG=DETAIL adds one to a group on another backend, for its checks.
            members, name = request.members, request.name + "+" * request.backends_made
            request.backends_made += 1
            own = request.options if isinstance(request.options, _C.Options) else own
            parent = find_backend(private.default_group()) if members else None
        super().__init__(store, rank, size, own, timeout, parent, members, enable_reconfigure, name, device)  # type: ignore[arg-type]
        if request is None and rank == 0 and not dist.is_initialized():
            _groups.announce()

    @staticmethod
    def create_device(hostname: str = "", interface: str = "", lazy_init: bool | None = None) -> _C.GlooDevice:
        if not hostname and not interface:
            raise ValueError("create_device needs a hostname or an interface.")
        # Programs try devices in turn, until Gloo takes one.
        try:
            socket.getaddrinfo(hostname, None) if hostname else socket.if_nametoindex(interface)
        except OSError as error:
            raise _C.ArgumentError(f'create_device found no address for "{hostname or interface}": {error}') from None
        return _C.GlooDevice("" if hostname else interface, hostname, lazy_init)

    @staticmethod
    def create_default_device(lazy_init: bool | None = None) -> _C.GlooDevice:
        return _C.GlooDevice("", "", lazy_init)


def install() -> None:
    if _STOCK is None:
        raise ImportError('This torch was built without Gloo. Use the backend "shoal" by its name.')
    setattr(ProcessGroupGloo, private.GLOO_OPTIONS, _GlooOptions)
    patches.replace(patches.GLOO_CLASS, ProcessGroupGloo)
    _ddp_logger.install()
    private.self_recording_backends().add("gloo")
