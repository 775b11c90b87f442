"""vLLM's stateless group, which is made with no default group."""

import importlib.util
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from common import report

# Only the module that makes groups is loaded. The rest of its package needs vLLM's kernels and its own torch.
import vllm  # isort: skip

spec = importlib.util.spec_from_file_location("groups", Path(vllm.__file__).parent / "distributed/utils.py")
groups = sys.modules["groups"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(groups)

rank = int(os.environ["RANK"])
group = groups.stateless_init_torch_distributed_process_group(
    "127.0.0.1", int(os.environ["MASTER_PORT"]), rank, 2, "gloo", group_name="engines"
)
dist.all_reduce(numbers := torch.arange(5) * (rank + 1), dist.ReduceOp.MAX, group)
report(numbers, group=group)
groups.stateless_destroy_torch_distributed_process_group(group)
