import os
from pathlib import Path

import pytest

import shoal


@pytest.fixture(autouse=True)
def shoal_on_path(monkeypatch):
    """The command that was built with the package under test: inside it if installed, or else in its build tree."""
    package = Path(shoal.__file__).parent
    folder = next(folder for folder in (package / "bin", package.parents[1] / "bin") if (folder / "shoal").exists())
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
