"""Finds the files of a model, on disk or on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from shoal._C import checkpoint as native
from shoal.checkpoint._stores import location

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = ["config.json", "generation_config.json", _INDEX, ADAPTER_CONFIG]
_LARGEST_SMALL_FILE = 100_000_000


def folder_of(path: str) -> str:
    """Itself, or the one that holds it."""
    return path if native.is_folder(path) else os.path.dirname(path)


def has(folder: str | Path, name: str) -> bool:
    return native.is_present(os.path.join(folder, name))


def read(folder: str, name: str) -> bytes:
    return native.read_file(os.path.join(folder, name), _LARGEST_SMALL_FILE)


def locate(ranks: native.Ranks, name: str | os.PathLike[str], other_files: list[str]) -> str:
    """A path or URL stands for itself. Rank 0 decides, and picks the revision, so all ranks load the same files."""
    if (
        not isinstance(name, str)
        or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)
        or name.endswith((".safetensors", ".json"))
    ):
        if not os.fspath(name):
            raise FileNotFoundError("the path to load from is empty")
        return location(name)

    outcome: dict[str, str] = {}

    def decide() -> None:
        if ranks.leads and not native.is_present(name):
            try:
                outcome["revision"] = _download(name, None, _SMALL_FILES).name
            except Exception as error:
                outcome["problem"] = f"{type(error).__name__}: {' '.join(str(error).split())}"

    def download() -> None:
        folder = _download(name, outcome["revision"], _SMALL_FILES)
        parts = json.loads((folder / _INDEX).read_bytes())["weight_map"].values() if has(folder, _INDEX) else ()
        wanted = [*sorted(set(parts) or {_WEIGHTS}), ADAPTER_WEIGHTS, *other_files]
        outcome["folder"] = str(_download(name, outcome["revision"], wanted, shown=ranks.leads))

    ranks.together(decide)
    outcome = json.loads(ranks.broadcast(json.dumps(outcome).encode()))
    if "problem" in outcome:
        raise FileNotFoundError(f"{name} does not exist, and the Hub gave no model of that name ({outcome['problem']})")
    if "revision" in outcome:
        ranks.together(download)
    return str(outcome.get("folder", name))


def holds_model(folder: str) -> bool:
    return has(folder, _WEIGHTS) or has(folder, _INDEX)


def weight_paths(path: str, config: Any) -> list[str]:
    if folder_of(path) != path:
        return [path]
    explicit = getattr(config, "transformers_weights", None)
    extra = [os.path.join(path, name) for name in getattr(type(config), "extra_files", ()) if has(path, name)]
    return [os.path.join(path, explicit) if explicit and has(path, explicit) else path, *extra]


def _download(name: str, revision: str | None, files: list[str], *, shown: bool = False) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    bar = None if shown else Hidden
    return Path(snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=bar))
