"""What Shoal needs of torch's private parts lies in `shoal._torch`, and its changes to torch are all in one table."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shoal._torch import patches, private

ROOT = Path(__file__).parents[3]
# The second runs as torch is imported, and must not load the package.
HOMES = ("python/shoal/_torch/", "python/_shoal_store.py")
# All private names in these are their frameworks'.
FRAMEWORKS = ("python/shoal/survival/frameworks/trainer.py", "python/shoal/survival/frameworks/lightning.py")
PYTHONS = {"_exit", "_fields", "_make", "_register_atexit", "_replace"}
# Of transformers, PEFT, Accelerate, sentence-transformers and torchao.
OTHER_LIBRARIES = re.compile(
    r"_(adjust_missing\w+|auto_class|from_model_config|get_lr|hf_peft_config_loaded|init_weights|is_hf_initialized"
    r"|keys_to_ignore\w*|load_from_checkpoint|mixed_precision|new_buffer|peft_config|precomputed_scale|shared_state"
    r"|weight_conversions|reset_state)"
)


def trees():
    return {
        path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
        for path in ROOT.glob("python/**/*.py*")
        if path.suffix != ".pyc"
    }


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) and not name.endswith("__") and not name.startswith("_shoal")


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def used_in(tree):
    """On other objects than `self`, in imports, as keywords and as strings."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{each.name}".strip(".") for each in node.names]
            yield from (part for path in paths if path.startswith("torch") for part in path.split("."))
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"\w+", node.value) if node.value.startswith("torch.") else [node.value]


def strays(trees):
    outside = {name: tree for name, tree in trees.items() if not name.startswith(HOMES + FRAMEWORKS)}
    torchs = {name for path in private.NEEDED for name in re.findall(r"\w+", path)}
    own = {each for tree in outside.values() for each in defined_in(tree)} - torchs | PYTHONS | {"_flat_param_"}
    return sorted(
        (name, each)
        for name, tree in outside.items()
        if name.endswith(".py")  # A stub only declares what the extension takes.
        for each in set(used_in(tree))
        if is_private(each) and each not in own and not OTHER_LIBRARIES.fullmatch(each)
    )


def test_no_other_module_uses_a_private_name_of_torch():
    assert strays(trees()) == []


@pytest.mark.parametrize(
    "line",
    [
        "module._parameters",
        "x._brand_new = 1",
        "from torch._C import y",
        "getattr(x, '_spec')",
        "x.update(_is_param=1)",
    ],
)
def test_such_a_use_is_found(line):
    assert len(strays({"python/shoal/new.py": ast.parse(line)})) == 1


def test_nothing_reads_frames_bytecode_or_the_collectors_objects():
    readers = {"_getframe", "currentframe", "walk_stack", "walk_tb", "f_locals", "f_back", "__code__", "get_objects"}
    assert [(name, each) for name, tree in trees().items() for each in readers.intersection(used_in(tree))] == []


def test_this_torch_has_all_that_is_needed():
    for path in private.NEEDED:
        private.find(path)
    private.check()


def test_a_torch_without_a_needed_part_fails_by_its_name(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_engine_run_backward")
    monkeypatch.setattr(torch.amp.GradScaler, "_unscale_grads_", lambda self, optimizer: None)
    with pytest.raises(ImportError, match=r"GradScaler\._unscale_grads_, torch\.autograd\._engine_run_backward"):
        private.check()


def test_the_docs_show_the_table_of_patches():
    assert patches.as_markdown() in (ROOT / "docs/patches.md").read_text(), "run python -m shoal._torch.patches"


TRAIN_AND_LIST_CHANGES = """
import sys, types
import torch, torch._dynamo, torch.distributed.fsdp, torch.distributed.pipelining
import torch.distributed._composable.replicate_with_fsdp

def members():
    modules = [each for name, each in list(sys.modules.items()) if name.split(".")[0] == "torch"]
    found = [(each, vars(each)) for each in modules if type(each) is types.ModuleType]
    classes = [each for _, inside in found for each in list(inside.values()) if isinstance(each, type)]
    found += [(each, vars(each)) for each in classes if not is_shoals(each)]
    return {(id(owner), name): value for owner, inside in found for name, value in list(inside.items())}

def is_shoals(value):
    if isinstance(value, property):
        return is_shoals(value.fget) or is_shoals(value.fset)
    home = getattr(value, "__globals__", {}).get("__name__") if type(value) is types.FunctionType else None
    return (home or (value.__module__ if isinstance(value, type) else "")).startswith(("shoal", "_shoal"))

before = members()
import shoal
shoal.replace("gloo", "fsdp")
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = torch.distributed.fsdp.fully_shard(torch.nn.Linear(2, 2))
model.set_requires_gradient_sync(False), model.set_requires_gradient_sync(True)
model(torch.ones(2, 2)).sum().backward()
torch.optim.AdamW(model.parameters()).step()
print(*{key[1] for key, value in members().items() if value is not before.get(key) and is_shoals(value)})
"""


def test_the_table_has_every_function_and_class_that_shoal_puts_into_torch():
    done = subprocess.run([sys.executable, "-c", TRAIN_AND_LIST_CHANGES], capture_output=True, text=True, timeout=180)
    changed = {name.lstrip("_") for name in done.stdout.split()}
    listed = {re.split("[:.]", target)[-1].lstrip("_") for patch in patches.TABLE for target in patch.targets}
    assert {"zero_grad", "fully_shard", "grad"} <= changed <= listed, done.stderr
