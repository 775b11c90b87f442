"""Lets the trainers of sentence-transformers save a sharded model, and resume it.

Both work on DDP, which is what Accelerate would have run on CPUs. But for saving they ignore the gathered weights that
they are handed, and their loading lacks an argument that Trainer passes only with FSDP.
"""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal._torch import patches


def install() -> None:
    patches.when_imported(patches.SENTENCE_TRAINERS, lambda: patches.wrap(patches.SENTENCE_TRAINERS, _save, _load))


def _save(stock: Callable[..., None], trainer: Any, output_dir: str | None = None, state_dict: Any = None) -> None:
    if state_dict is None:
        stock(trainer, output_dir)
    elif state_dict or not trainer.is_fsdp_enabled:  # The other ranks get an empty one, and have nothing to write.
        with importlib.import_module("shoal.fsdp._summon").show_state(trainer.model, state_dict):
            stock(trainer, output_dir, state_dict)


def _load(stock: Callable[..., None], trainer: Any, checkpoint: str, model: Any = None) -> None:
    # Only a checkpoint with the full state dict has their own files.
    if model is None or Path(checkpoint, "modules.json").exists():
        stock(trainer, checkpoint)
    else:
        super(sys.modules[stock.__module__].BaseTrainer, trainer)._load_from_checkpoint(checkpoint, model)
