"""Supervised fine-tuning, or direct preference optimization beside a reference model."""

from common import VARIANT, history, report, sentence, tiny_llama, tokenizer, training_arguments, weights_of
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

arguments = training_arguments(sharded="fsdp" in VARIANT) | {"save_strategy": "no"}
if "sft" in VARIANT:
    data = Dataset.from_list([{"text": sentence(index, 4 + index % 5)} for index in range(48)])
    trainer = SFTTrainer(tiny_llama(), SFTConfig(**arguments), train_dataset=data, processing_class=tokenizer())
else:
    keys = ("prompt", "chosen", "rejected")
    data = Dataset.from_list([{key: sentence(f"{key}{index}", 3 + index % 3) for key in keys} for index in range(48)])
    trainer = DPOTrainer(
        tiny_llama(), tiny_llama(), DPOConfig(**arguments), train_dataset=data, processing_class=tokenizer()
    )
trainer.train()
report([history(trainer), weights_of(trainer.model)], trainer.model)
