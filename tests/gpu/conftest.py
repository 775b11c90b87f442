"""run.sh sets the environment that these tests need. Ranks are forked, so this process must never start CUDA."""

import os

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import pytest
import torch


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA device")
