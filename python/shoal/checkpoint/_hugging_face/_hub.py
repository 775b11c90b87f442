"""Finds the files of a model, on disk or on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from shoal._C import checkpoint as native

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = ["config.json", "generation_config.json", _INDEX, ADAPTER_CONFIG]


def is_present(path: Path) -> bool:
    return native.is_present(os.fsencode(path))


def locate(ranks: native.Ranks, name: str | os.PathLike[str], other_files: list[str]) -> Path:
    """A local path stands for itself. Rank 0 decides, and picks the revision, so that all ranks load the same files."""
    if (
        not isinstance(name, str)
        or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)
        or name.endswith((".safetensors", ".json"))
    ):
        if not os.fspath(name):
            raise FileNotFoundError("the path to load from is empty")
        return Path(os.fsdecode(name))

    outcome: dict[str, str] = {}

    def decide() -> None:
        if ranks.leads and not is_present(Path(name)):
            try:
                outcome["revision"] = _download(name, None, _SMALL_FILES).name
            except Exception as error:
                outcome["problem"] = f"{type(error).__name__}: {' '.join(str(error).split())}"

    def download() -> None:
        folder = _download(name, outcome["revision"], _SMALL_FILES)
        parts = json.loads((folder / _INDEX).read_bytes())["weight_map"].values() if is_present(folder / _INDEX) else ()
        wanted = [*sorted(set(parts) or {_WEIGHTS}), ADAPTER_WEIGHTS, *other_files]
        outcome["folder"] = str(_download(name, outcome["revision"], wanted, shown=ranks.leads))

    ranks.together(decide)
    outcome = json.loads(ranks.broadcast(json.dumps(outcome).encode()))
    if "problem" in outcome:
        raise FileNotFoundError(f"{name} does not exist, and the Hub gave no model of that name ({outcome['problem']})")
    if "revision" in outcome:
        ranks.together(download)
    return Path(outcome.get("folder", name))


def holds_model(folder: Path) -> bool:
    return is_present(folder / _WEIGHTS) or is_present(folder / _INDEX)


def weight_paths(path: Path, config: Any) -> list[Path]:
    if not path.is_dir():
        return [path]
    explicit = getattr(config, "transformers_weights", None)
    extra = [path / name for name in getattr(type(config), "extra_files", ()) if is_present(path / name)]
    return [path / explicit if explicit and is_present(path / explicit) else path, *extra]


def _download(name: str, revision: str | None, files: list[str], *, shown: bool = False) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    bar = None if shown else Hidden
    return Path(snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=bar))
