"""A loop of its own on Accelerate, with accumulation and clipping, that goes back to a saved state."""

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from common import FOLDER, VARIANT, examples, report, tiny_llama, weights_of

plugin = None
if VARIANT == "fsdp":
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, fsdp_plugin=plugin)
model = tiny_llama()
optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
model, optimizer, batches = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(examples(16), 2))


def epoch():
    losses = []
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(accelerator.gather(loss.detach()))
    return losses, weights_of(model)


numbers = [epoch()]
accelerator.save_state(FOLDER / "state")
accelerator.wait_for_everyone()
numbers.append(epoch())
accelerator.load_state(FOLDER / "state")
torch.testing.assert_close(epoch(), numbers[1])
report(numbers, model)
