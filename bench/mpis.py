"""Installs MPI libraries, and times them and `shoal bench` on the same calls."""

import contextlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from collectives import Times

_HERE = Path(__file__).resolve().parent
_DEPS = _HERE.parent / ".deps"
_SETTINGS = {
    **dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"), "1"),
    **dict.fromkeys(("OMPI_CC", "MPICH_CC", "I_MPI_CC"), "cc"),
    "I_MPI_FABRICS": "shm",
    "OMPI_MCA_btl": "^tcp",
}


def find() -> list[Path]:
    """Intel MPI from PyPI, and Open MPI and MPICH from conda-forge or, with no client for that, the MPI on the path."""
    prefixes = []
    if client := shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda"):
        prefixes = [_DEPS / name for name in ("openmpi", "mpich")]
        for prefix in prefixes:
            if not (prefix / "bin/mpicc").exists():
                create = [client, "create", "-q", "-y", "-p", str(prefix), "-c", "conda-forge", prefix.name]
                subprocess.run(create, check=True)
    elif wrapper := shutil.which("mpicc"):
        prefixes = [Path(wrapper).parents[1]]
    if platform.machine() == "x86_64":
        prefixes.append(intel := _DEPS / "intel-mpi")
        if not (intel / "bin/mpicc").exists():
            install = [sys.executable, "-m", "pip", "install", "-q", "--ignore-installed", "--prefix", str(intel)]
            subprocess.run([*install, "impi-rt", "impi-devel"], check=True)
    return prefixes


def _output_of(command: Iterable[object]) -> str:
    return subprocess.check_output([*map(str, command)], env=os.environ | _SETTINGS, text=True, timeout=600)


@contextlib.contextmanager
def commands(prefixes: list[Path], ranks: int) -> Iterator[dict[str, list[object]]]:
    """Each contender's command. The calls to time follow it."""
    shoal: list[object] = ["shoal", "run", "-n", ranks, "shoal", "bench", "--json"]
    found = {"Shoal": [*shoal, "--ops"], "Shoal, group memory": [*shoal, "--memory", "group", "--ops"]}
    with tempfile.TemporaryDirectory() as folder:
        for number, prefix in enumerate(prefixes):
            inside = ["env", f"I_MPI_ROOT={prefix}", f"PATH={prefix / 'bin'}:{os.environ['PATH']}"]
            program, source = f"{folder}/mpi{number}", _HERE / "mpi_times.c"
            _output_of([*inside, "mpicc", "-O2", source, "-o", program, f"-Wl,-rpath,{prefix / 'lib'}"])
            version = _output_of([*inside, "mpirun", "--version"])
            name = "Open MPI" if "Open MPI" in version else "Intel MPI" if "Intel" in version else "MPICH"
            found[name] = [*inside, "mpirun", "-n", ranks, program]
        yield found


def time_all(contenders: dict[str, list[object]], ops: Iterable[str]) -> Times:
    documents = {name: json.loads(_output_of([*command, ",".join(ops)])) for name, command in contenders.items()}
    return {name: {f"{row['op']} {row['bytes']}": row["us"] for row in rows} for name, rows in documents.items()}
