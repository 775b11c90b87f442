"""Every source file has a place in one order, and uses only what comes before it."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]

# An entry is a folder, or one file that stands apart from its folder. Only with a slash at its end does it take in its
# subfolders. For a new folder, the test's failure says between which two it belongs.
ORDER = {
    "C++": """
        include/shoal/comm src/comm/os src/comm/kernels src/comm/transport src/comm/transport/sockets
        src/comm/transport/rings src/comm/transport/tls src/comm/transport/libfabric src/comm/transport/helpers src/comm
        src/comm/net src/comm/net/control src/comm/net/messaging src/comm/net/startup
        src/comm/faults src/comm/shm src/comm/hosts src/comm/group

        include/shoal/backend src/backend/runtime src/backend/device src/backend/work src/backend/backend.hpp
        src/backend/recovery.hpp src/backend/calls src/backend/startup src/backend
        include/shoal/nccl src/nccl

        include/shoal/fsdp src/fsdp/geometry src/fsdp/runtime src/fsdp/unit src/fsdp/weights src/fsdp/gradients
        src/fsdp/autograd src/fsdp/schedule src/fsdp/model src/fsdp/optim src/fsdp/parallel src/fsdp/nn

        include/shoal/checkpoint src/checkpoint/format src/checkpoint src/checkpoint/nn

        include/shoal/survive src/survive/keeper src/survive/store src/survive/memory src/survive/job src/survive/run

        include/shoal src/cli src/cli/keeper src/python
    """,
    "Python": """
        python/_shoal_store.py python/shoal/_C python/shoal/_build.pyi python/shoal/_torch python/shoal
        python/shoal/integrations/accelerate.py python/shoal/integrations/sentence_transformers.py python/shoal/_replace

        python/shoal/fsdp/_mesh.py python/shoal/integrations/spmd_types.py python/shoal/fsdp/_placing.py
        python/shoal/integrations/codecs python/shoal/integrations/custom_comms.py python/shoal/fsdp
        python/shoal/_torch/shards/matrix_optimizers.py python/shoal/integrations python/shoal/_torch/shards
        python/shoal/fsdp/_early_steps.py python/shoal/fsdp/_microbatches.py
        python/shoal/fsdp/_module.py python/shoal/fsdp/_api.py
        python/shoal/fsdp/__init__.py

        python/shoal/checkpoint/ python/shoal/survival python/shoal/survival/frameworks python/shoal/__init__.py python
    """,
}

# What a layer may include of another, besides the headers under include/.
INTERFACES = """
    src/comm/os/ src/comm/codec.hpp src/comm/digest.hpp src/comm/hash.hpp src/comm/text.hpp
    src/comm/group/side_channel.hpp src/comm/transport/buffered_connection.hpp
    src/backend/recovery.hpp
    src/fsdp/runtime/relocation.hpp src/fsdp/runtime/fork_guard.hpp src/fsdp/runtime/write_watch.hpp
    src/fsdp/runtime/fused_batch.hpp src/fsdp/runtime/fused_route.hpp
    src/checkpoint/load.hpp src/checkpoint/save.hpp src/checkpoint/recovery.hpp src/checkpoint/nn/job.hpp
    src/survive/keeper/
"""
# These exist to show a layer to someone else, and may see all of it.
FRONTS = {"src/backend/startup/": "comm", "src/cli/checkpoint_command.cpp": "checkpoint", "src/python/": None}


def sources(*patterns):
    return {path.relative_to(ROOT).as_posix(): path.read_text() for each in patterns for path in ROOT.glob(each)}


def includes():
    return {
        name: {
            f"{'include' if header.startswith('shoal/') else 'src'}/{header}"
            for header in re.findall(r'^#include "(.*)"', text, re.MULTILINE)
        }
        for name, text in sources("src/**/*.?pp", "include/**/*.hpp").items()
    }


def imports():
    texts = sources("python/**/*.py", "python/**/*.pyi")
    modules = {re.sub(r"^python/|(/__init__)?\.pyi?$", "", name).replace("/", "."): name for name in texts}

    def named_by(node):
        if isinstance(node, ast.Import):
            return [each.name for each in node.names]
        if not isinstance(node, ast.ImportFrom):
            return []
        assert node.level == 0, "imports are absolute"
        return [whole if (whole := f"{node.module}.{each.name}") in modules else node.module for each in node.names]

    return {
        name: {modules[each] for node in ast.walk(ast.parse(text)) for each in named_by(node) if each in modules}
        for name, text in texts.items()
    }


GRAPHS = {"C++": includes, "Python": imports}


def entry_for(name, order):
    fitting = (each for each in order if name == each or (each.endswith("/") and name.startswith(each)))
    return max(fitting, key=len, default=name.rpartition("/")[0])


def layer_of(name):
    return name.replace("include/shoal/", "src/").split("/")[1]


@pytest.mark.parametrize("language", GRAPHS)
def test_each_file_uses_only_what_comes_before_it(language):
    order, graph = ORDER[language].split(), GRAPHS[language]()
    entry = {name: entry_for(name, order) for name in graph}
    links = {(entry[name], entry[used]) for name in graph for used in graph[name]}
    for new in set(entry.values()) - set(order):
        used = [each for each in order if (new, each) in links] or ["nothing"]
        users = [each for each in order if (each, new) in links] or ["nothing"]
        pytest.fail(f"Add {new} to ORDER, after {used[-1]} and before {users[0]}.")
    assert sorted(order) == sorted(set(entry.values()))
    place = {name: order.index(entry[name]) for name in graph}
    assert [(name, used) for name in graph for used in graph[name] if place[used] > place[name]] == []


@pytest.mark.parametrize("language", GRAPHS)
def test_no_files_use_each_other_in_a_circle(language):
    graph = GRAPHS[language]()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_layers_use_each_other_through_their_interfaces():
    interfaces = tuple(INTERFACES.split())

    def may_include(name, header):
        if name.startswith("include/") or header.startswith("include/"):
            return header.startswith("include/")
        shown = [layer for front, layer in FRONTS.items() if name.startswith(front)]
        return layer_of(header) in (layer_of(name), *shown) or None in shown or header.startswith(interfaces)

    graph = includes()
    assert [(name, header) for name in graph for header in graph[name] if not may_include(name, header)] == []


@pytest.mark.parametrize("mark", ['"/proc', "SCM_RIGHTS", "class Descriptor"])
def test_the_system_is_reached_in_one_place(mark):
    users = {name.rpartition("/")[0] for name, text in sources("src/**/*.?pp").items() if mark in text}
    assert users == {"src/comm/os"}


def test_the_python_engine_issues_no_collective():
    collective = r"\bdist\.(all_|broadcast|reduce|scatter|gather|barrier|i?send|i?recv)|\.(redistribute|full_tensor)\("
    assert [name for name, text in sources("python/shoal/fsdp/*.py").items() if re.search(collective, text)] == []
