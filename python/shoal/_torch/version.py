"""Refuses a torch that the extension was not built for: loading it would end in a missing symbol, or worse."""

import sys

import torch

from shoal._build import TORCH_VERSION


def _release(version: str) -> str:
    """The version without its local part, since the CPU and CUDA builds of one release share their interfaces."""
    return version.partition("+")[0]


if _release(torch.__version__) != _release(TORCH_VERSION):
    raise ImportError(
        f"Shoal was built for torch {TORCH_VERSION}, but this is torch {torch.__version__}. "
        "Build it again, from its source folder:\n"
        f"  {sys.executable} -m pip install scikit-build-core && "
        f"{sys.executable} -m pip install --no-build-isolation --no-deps --force-reinstall ."
    )
