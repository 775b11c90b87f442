"""The folders of the C++ sources, and the files of the Python package, do not depend on each other in a circle."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
ENGINE = ["geometry", "runtime", "unit", "weights", "gradients", "autograd", "schedule", "interface", "nn"]


def folder_graph():
    graph = defaultdict(set)
    for source in (ROOT / "src").glob("*/*/*.?pp"):
        folder = source.parent.relative_to(ROOT / "src").as_posix()
        graph[folder] |= set(re.findall(r'^#include "(?!shoal/)(\w+/\w+)/', source.read_text(), re.MULTILINE)) - {
            folder
        }
    return graph


def module_graph():
    graph = defaultdict(set)
    for source in (ROOT / "python").glob("shoal/*/_[a-z]*.py"):
        name, text = ".".join(source.relative_to(ROOT / "python").with_suffix("").parts), source.read_text()
        graph[name] |= set(re.findall(r"from (shoal\.\w+\._\w+) import", text))
        for package, names in re.findall(r"from (shoal\.\w+) import (.*)", text):
            graph[name] |= {f"{package}.{each}" for each in re.findall(r"\b_\w+", names)}
    return graph


@pytest.mark.parametrize("make_graph", [folder_graph, module_graph])
def test_there_is_no_circle(make_graph):
    assert len(list(graphlib.TopologicalSorter(make_graph()).static_order())) > 10


def test_each_folder_of_the_engine_uses_only_those_before_it():
    graph = folder_graph()
    assert {folder for folder in graph if folder.startswith("fsdp/")} == {f"fsdp/{name}" for name in ENGINE}
    for index, name in enumerate(ENGINE):
        assert graph[f"fsdp/{name}"] <= {f"fsdp/{earlier}" for earlier in ENGINE[:index]}, name
