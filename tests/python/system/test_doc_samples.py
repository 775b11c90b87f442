"""Every ```python block in the docs is a whole program, run here on two ranks. tests/docs does the same for C++."""

import os
import re
import socket
from pathlib import Path

import pytest

from harness import run

ROOT = Path(__file__).resolve().parents[3]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])


def python_samples():
    for page in PAGES:
        text = page.read_text()
        for block in re.finditer(r"^```python\n(.*?)^```", text, re.M | re.S):
            # Blank lines in front make a traceback's line numbers the page's.
            line = text.count("\n", 0, block.start(1))
            yield pytest.param(page, "\n" * line + block[1], id=f"{page.name}:{line}")


@pytest.mark.parametrize(("page", "source"), list(python_samples()))
def test_python_sample(page, source, tmp_path):
    def body(rank):
        os.chdir(tmp_path)
        exec(compile(source, page, "exec"), {"__name__": "__main__"})

    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved.getsockname()[1])}
        run(body, 2, backend=None, env=lambda rank: {**job, "RANK": str(rank), "LOCAL_RANK": str(rank)})


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
        for target in re.findall(r"\]\((?!\w+:)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_environment_variable_is_in_the_table():
    sources = [*ROOT.glob("src/**/*.[ch]pp"), *ROOT.glob("python/**/*.py")]
    read = {name for source in sources for name in re.findall(r'"(SHOAL_[A-Z_]+)"', source.read_text())}
    assert read == set(re.findall(r"^\| `(SHOAL_\w+)`", (ROOT / "docs/configuration.md").read_text(), re.M))
