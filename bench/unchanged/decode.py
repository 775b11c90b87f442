"""Decodes with `tp_plan="auto"`, from the model in a folder. Prints the milliseconds for each token, and the tokens."""

import json
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

TOKENS = 48
folder, backend = sys.argv[1:]
if backend == "fake":  # Its collectives do nothing.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group(backend, store=FakeStore(), rank=int(os.environ["RANK"]), world_size=2)
else:
    dist.init_process_group(backend)
model: Any = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
for count in (4, TOKENS):
    begin = time.perf_counter()
    text = model.generate(torch.arange(3, 19)[None], min_new_tokens=count, max_new_tokens=count, do_sample=False)
if dist.get_rank() == 0:
    print(json.dumps({"ms": 1e3 * (time.perf_counter() - begin) / TOKENS, "text": text[0].tolist()}))
dist.barrier()
