"""The `shoal` command. It lies outside the package because importing that imports torch, which takes seconds."""

import importlib
import importlib.metadata
import importlib.util
import os
import runpy
import signal
import sys
from pathlib import Path


def main() -> None:
    """Replaces this process with the package's native program."""
    spec = importlib.util.find_spec("shoal")
    folders = map(Path, (spec and spec.submodule_search_locations) or ())
    package = next((folder for folder in folders if (folder / "bin/shoal").exists()), None)
    if package is None:
        sys.exit("shoal: the package is damaged, or hidden by another named shoal. Install it again.")
    versions = (runpy.run_path(str(package / "_build.py"))["TORCH_VERSION"], importlib.metadata.version("torch"))
    if len({version.partition("+")[0] for version in versions}) > 1:
        try:
            importlib.import_module("shoal")  # It knows which differences matter, and how to mend them.
        except ImportError as error:
            sys.exit(f"shoal: {error}")
    if sys.argv[1:2] == ["checkpoint"] and any("://" in word for word in sys.argv):
        # The clients of stores are Python's.
        del sys.argv[1]
        runpy.run_module("shoal.checkpoint", run_name="__main__")
        return
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(package / "bin/shoal", ["shoal", *sys.argv[1:]])
