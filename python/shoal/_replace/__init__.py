"""Makes Shoal stand in for Gloo and for FSDP2, in programs that do not mention it."""

import os

from shoal._torch import version  # noqa: F401

_VARIABLE = "SHOAL_REPLACE"
_PARTS = ("gloo", "fsdp")


def replace(*parts: str) -> None:
    """Does what SHOAL_REPLACE does, for this process and its children. `parts` are "gloo", "fsdp" or both.

    Call it on all ranks, before any group is made. It cannot be undone.
    """
    if not parts or not set(parts) <= set(_PARTS):
        raise ValueError(f'shoal.replace takes "gloo", "fsdp" or both, not {parts}.')
    import torch.distributed as dist

    from shoal._replace import _groups

    if dist.is_initialized() and not set(parts) <= _groups.replaced:
        raise RuntimeError("shoal.replace must be called before init_process_group.")
    _install(set(parts))
    os.environ[_VARIABLE] = _groups.setting()


def follow_environment() -> None:
    value = os.environ.get(_VARIABLE, "")
    parts = {part.strip().lower() for part in value.split(",")} - {""}
    if not parts <= set(_PARTS):
        raise ValueError(f'{_VARIABLE} is "{value}", but must be gloo, fsdp or gloo,fsdp.')
    if parts:
        _install(parts)


def _install(parts: set[str]) -> None:
    from shoal._replace import _fsdp, _gloo, _groups
    from shoal.integrations import accelerate, sentence_transformers

    new = parts - _groups.replaced
    _groups.replaced.update(new)
    _groups.install()
    if "gloo" in new:
        _gloo.install()
    if "fsdp" in new:
        _fsdp.install()
        accelerate.install()
        sentence_transformers.install()
