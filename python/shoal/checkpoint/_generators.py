"""The global generators of `random` and NumPy. Those of torch are saved and loaded in C++."""

import random
import sys
from collections.abc import Mapping
from typing import Any

import torch

from shoal._C import checkpoint as native
from shoal.checkpoint._values import document

# Apart, because a program may seed one of them alike on all ranks and leave the other alone.
PYTHON, NUMPY = "random/python", "random/numpy"


def documents() -> dict[str, native.Document]:
    version, words, spare = random.getstate()
    # As a tensor, because numbers are encoded one by one.
    states = {PYTHON: {"random": (version, torch.tensor(words, device="cpu"), spare)}}
    if numpy := sys.modules.get("numpy"):
        states[NUMPY] = {"numpy": numpy.random.get_state(legacy=False)}
    return {name: document(state, "the random state") for name, state in states.items()}


def install(values: Mapping[str, Any], salts: Mapping[str, int]) -> None:
    """`values` has the decoded documents. See `RandomSource` for the salts."""
    for name in (PYTHON, NUMPY):
        states, salt = values.get(name, {}), salts.get(name, 0)
        if "random" in states:
            version, words, spare = states["random"]
            random.setstate((version, tuple(torch.as_tensor(words, device="cpu").tolist()), spare))
            if salt:
                random.seed(random.getrandbits(128) ^ salt)
        if "numpy" in states:
            import numpy

            numpy.random.set_state(states["numpy"])
            if salt:
                numpy.random.seed(numpy.frombuffer(numpy.random.bytes(16) + salt.to_bytes(8, "little"), numpy.uint32))
