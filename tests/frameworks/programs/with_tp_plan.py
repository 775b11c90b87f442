"""Tensor-parallel decoding in transformers."""

import torch
import torch.distributed as dist
from common import FOLDER, report, tiny_llama
from transformers import AutoModelForCausalLM

dist.init_process_group("gloo")
alone = tiny_llama()
alone.save_pretrained(FOLDER / "model")
dist.barrier()
model = AutoModelForCausalLM.from_pretrained(FOLDER / "model", tp_plan="auto")
options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
split, whole = (each.generate(torch.tensor([[3, 4, 5]]), **options) for each in (model, alone))
assert model.tp_size == 2
torch.testing.assert_close(split.logits, whole.logits)
report([split.sequences, split.logits])
