"""Fine-tunes distilgpt2 with Hugging Face's Trainer and FSDP2. Prints the seconds that `train()` took, and the loss."""

import json
import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

sequences, steps = map(int, sys.argv[1:])
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
text = torch.randint(model.config.vocab_size, (2 * sequences * steps, 128), generator=torch.Generator().manual_seed(0))
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        fsdp=True,
        fsdp_config={"version": 2},
        per_device_train_batch_size=sequences,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in text])
    metrics = trainer.train().metrics
assert isinstance(trainer.model, torch.distributed.fsdp.FSDPModule)
if trainer.is_world_process_zero():
    print(json.dumps({"seconds": metrics["train_runtime"], "loss": metrics["train_loss"]}))
