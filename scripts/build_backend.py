"""scikit-build-core, except that torch is a build requirement only where there is none.

The extension works only with the torch that it was compiled against. Listed as a plain requirement, the newest torch
would be downloaded into pip's isolated build environment, whichever one the user has. cmake/ShoalTorch.cmake looks
past that isolation in the same way as this does.
"""

import os
import subprocess
import sys
from typing import Any

from scikit_build_core import build


def _torch_if_absent() -> list[str]:
    outside = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    probe = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
    return ["torch>=2.11"] if subprocess.run([sys.executable, "-c", probe], env=outside).returncode else []


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *_torch_if_absent()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *_torch_if_absent()]


def __getattr__(hook: str) -> Any:
    return getattr(build, hook)
