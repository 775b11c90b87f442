"""Shows that the stream tests need every wait and hold: drops each in turn, and expects a failure.

An ordering is a statement on one line that ends in "// order: <what it ensures>". The files that have any are compiled
once more, in a temporary folder, with each of them behind its own switch. The sources and the build are left alone.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "src"
ORDERING = re.compile(r"^\s*(?P<statement>[^/\s].*;)\s*// order: (?P<reason>.*)$")
TEST_SECONDS = 600


def add_switches(folder):
    """Returns the orderings' descriptions, and the rewritten copy of each source that has some."""
    orderings, copies = [], {}
    for source in sorted(SOURCES.rglob("*.cpp")):
        lines = source.read_text().splitlines()
        for index in (index for index, line in enumerate(lines) if "// order:" in line):
            place = f"{source.relative_to(SOURCES)}:{index + 1}"
            if not (ordering := ORDERING.match(lines[index])):
                sys.exit(f"{place}: an ordering must follow its statement on the same line.")
            lines[index] = f'if (!std::getenv("DROP_ORDERING_{len(orderings)}")) {{ {ordering["statement"]} }}'
            orderings.append(f"{place} ({ordering['reason']})")
            copies[source] = folder / f"{source.parent.name}_{source.name}"
        if source in copies:
            copies[source].write_text("\n".join(["#include <cstdlib>", *lines]))
    return orderings, copies


def with_copies(file, copies, folder):
    """What to compile in place of `file`, which may be a unity file that includes several sources; or None."""
    if file in copies:
        return copies[file]
    text = original = file.read_text() if file.name.startswith("unity_") else ""
    for source, copy in copies.items():
        text = text.replace(f'"{source}"', f'"{copy}"')
    if text == original:
        return None
    unity = folder / f"{file.parents[1].name}_{file.name}"
    unity.write_text(text)
    return unity


def run_step(build, command, substitutes):
    subprocess.run([str(substitutes.get(word, word)) for word in command], cwd=build, check=True)


def output_of(command):
    return command[command.index("-o") + 1]


def build_libraries(build, copies, folder):
    objects = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if substitute := with_copies(Path(entry["file"]), copies, folder):
            command = shlex.split(entry["command"])
            objects[output_of(command)] = substitute.with_suffix(".o")
            run_step(build, command, {**objects, entry["file"]: substitute})

    steps = subprocess.check_output(["ninja", "-t", "commands", "streams_tests"], cwd=build, text=True)
    for command in map(shlex.split, re.split(r"\n|&&", steps)):
        if "-shared" in command and objects.keys() & command:
            run_step(build, command, {**objects, output_of(command): folder / Path(output_of(command)).name})
    return sorted(folder.glob("*.so"))


def first_failure(build, libraries, dropped=None):
    environment = {**os.environ, "LD_PRELOAD": " ".join(map(str, libraries)), f"DROP_ORDERING_{dropped}": "1"}
    command = [build / "bin" / "streams_tests", "--gtest_fail_fast"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TEST_SECONDS)
    if result.returncode == 0:
        return None
    if not (failed := re.search(r"\[  FAILED  \] ([^\s,]+)", result.stdout)):
        sys.exit(f"The tests ended with status {result.returncode} but named no failure:\n{result.stderr}")
    return failed[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build of the dev preset in which streams_tests is up to date")
    parser.add_argument("--only", default="", metavar="REGEX", help="drop only the orderings that match")
    arguments = parser.parse_args()
    build = arguments.build.resolve()

    with tempfile.TemporaryDirectory() as folder:
        orderings, copies = add_switches(Path(folder))
        libraries = build_libraries(build, copies, Path(folder))
        if failure := first_failure(build, libraries):
            sys.exit(f"{failure} fails with nothing dropped.")
        chosen = {number: text for number, text in enumerate(orderings) if re.search(arguments.only, text)}
        caught = 0
        for number, ordering in chosen.items():
            failure = first_failure(build, libraries, number)
            caught += failure is not None
            print(f"{ordering}: {f'caught by {failure}' if failure else 'NOT CAUGHT'}", flush=True)
    print(f"{caught} of {len(chosen)} dropped orderings were caught.")
    return 0 if chosen and caught == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
