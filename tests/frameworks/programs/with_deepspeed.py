"""DeepSpeed at the stage of ZeRO that the variant names."""

import deepspeed
import torch
from common import VARIANT, examples, report, tiny_llama, weights_of

deepspeed.init_distributed("gloo")
model = tiny_llama()
settings = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 0.5}
settings["zero_optimization"] = {"stage": int(VARIANT), "reduce_bucket_size": 2000, "allgather_bucket_size": 2000}
optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
losses = []
for batch in torch.utils.data.DataLoader(examples(24)[engine.global_rank :: 2], 2):
    engine.backward(loss := engine(**batch).loss)
    engine.step()
    losses.append(loss.detach())
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    weights = weights_of(model)
report([losses, weights])
