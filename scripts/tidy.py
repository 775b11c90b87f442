"""Runs clang-tidy on all code but that which needs CUDA.

Most of its time goes to LibTorch's headers, so the sources of a target are checked as one translation unit. Names in
anonymous namespaces must therefore be unique within a target.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# Tests favour plain code over fast code, and look at objects after a move on purpose.
NOT_FOR_TESTS = "-performance-*,-bugprone-use-after-move"


class Unit(NamedTuple):
    target: str
    flags: tuple[str, ...]


def parsing_flags(command: str) -> tuple[str, ...]:
    """The flags that decide what the code means. Warnings and the precompiled header are GCC's own."""
    words = shlex.split(command)
    flags: list[str] = []
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word == "-isystem":
            flags += [word, following]
        elif re.match(r"-[DIm]|-std=", word):
            flags.append(word)
    return tuple(flags)


def find_units(build: Path) -> dict[Unit, list[Path]]:
    units = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        sources = [Path(entry["file"])]
        if sources[0].parent.name == "Unity":  # One of CMake's own batches.
            sources = [Path(name) for name in re.findall(r'#include "(.*)"', sources[0].read_text())]
        target = re.search(r"-o \S*CMakeFiles/([^/]+)\.dir/", entry["command"])
        for source in sources:
            if target and not source.is_relative_to(build) and not source.is_relative_to(ROOT / ".deps"):
                units[Unit(target[1], parsing_flags(entry["command"]))].append(source)
    # Fuzzers and users' projects have builds of their own. The top layer's flags reach every header that they need.
    flags = next(unit.flags for unit in units if unit.target == "shoal_checkpoint")
    for source in (*ROOT.glob("tests/*/fuzz/*.cpp"), *ROOT.glob("tests/install/*/*.cpp")):
        units[Unit(source.stem, flags)].append(source)
    return units


def check(unit: Unit, sources: list[Path], unity: Path) -> bool:
    unity.write_text("".join(f'#include "{source}"\n' for source in sources))
    command = ["clang-tidy-22", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
    command.append(f"--header-filter=^{re.escape(str(ROOT))}/(include|src|tests|examples|bench)/")
    if sources[0].is_relative_to(ROOT / "tests"):
        command.append(f"--checks={NOT_FOR_TESTS}")
    start = time.monotonic()
    result = subprocess.run([*command, str(unity), "--", *unit.flags, "-w"], capture_output=True, text=True)
    verdict = "failed\n" + result.stdout + result.stderr if result.returncode else "clean"
    print(f"clang-tidy {unit.target} ({len(sources)} files, {time.monotonic() - start:.0f} s): {verdict}", flush=True)
    return result.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="by default, all")
    parser.add_argument("--build", type=Path, default=ROOT / "build/dev")
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    units = find_units(build)
    if unknown := set(arguments.targets) - {unit.target for unit in units}:
        parser.error(f"no such target: {', '.join(sorted(unknown))}")
    (build / "tidy").mkdir(exist_ok=True)
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
        checks = [
            pool.submit(check, unit, sources, build / "tidy" / f"{unit.target}_{number}.cpp")
            for number, (unit, sources) in enumerate(units.items())
            if not arguments.targets or unit.target in arguments.targets
        ]
    sys.exit(not all(done.result() for done in checks))


if __name__ == "__main__":
    main()
