"""Trainer, TRL or Lightning with shuffling, dropout, evaluation and saves. Ranks die as many times as KILLS says.

It logs each step that it makes, and resumes from its newest checkpoint, as scripts for spot machines do.
"""

import os
import random
import signal
import time
from pathlib import Path

import torch
from common import (
    FOLDER,
    VARIANT,
    WORDS,
    examples,
    report,
    sentence,
    tiny_llama,
    tokenizer,
    training_arguments,
    weights_of,
)
from torch import nn

KILLS, STEPS = int(os.environ["KILLS"]), int(os.environ["STEPS"])
RANK = int(os.environ["RANK"])


def maybe_die(moment, step):
    """Kill number N comes soon after step N * STEPS / KILLS has begun, and every third during a save."""
    number = len(list(FOLDER.glob("kill-*")))
    is_due = number < KILLS and step >= 1 + number * (STEPS - 6) // KILLS and number % 2 == RANK
    if is_due and moment == ("save" if number % 3 == 2 else "step") and not signal.getitimer(signal.ITIMER_REAL)[0]:
        (FOLDER / f"kill-{number}").touch()
        if moment == "save":
            time.sleep(0.02)
        signal.setitimer(signal.ITIMER_REAL, 1e-6 + random.Random(number).random() * 0.02 * (moment == "step"))
        time.sleep(0.01 * (moment == "save"))


def begin_step(step):
    if RANK == 0:
        with (FOLDER / "steps").open("a") as log:
            log.write(f"{step}\n")
    maybe_die("step", step)


def with_trainer():
    import transformers

    class Counting(transformers.TrainerCallback):
        def __init__(self):
            self.epochs, self.losses = 0, []

        def on_epoch_begin(self, *_, **__):
            self.epochs += 1

        def on_step_begin(self, _, state, *__, **___):
            begin_step(state.global_step)

        def on_log(self, *_, logs, **__):
            self.losses += [logs[key] for key in ("loss", "eval_loss", "epoch") if key in logs]

    def noisy(rows):
        tokens = torch.stack([row["input_ids"] for row in rows])
        tokens = torch.where(torch.rand(tokens.shape) < 0.2, random.randrange(3, len(WORDS)), tokens)
        return {"input_ids": tokens, "labels": tokens}

    options = training_arguments(sharded="fsdp" in VARIANT) | {"max_steps": STEPS, "logging_steps": 3, "save_steps": 2}
    options |= {"save_total_limit": 2, "eval_strategy": "epoch"}
    model, counting = tiny_llama(), Counting()
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.1
    if "trl" in VARIANT:
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        data = Dataset.from_list([{"text": sentence(index, 4 + index % 5)} for index in range(36)])
        trainer = SFTTrainer(
            model, SFTConfig(**options), None, data, data.select(range(4)), tokenizer(), callbacks=[counting]
        )
    else:
        arguments = transformers.TrainingArguments(**options)
        trainer = transformers.Trainer(model, arguments, noisy, examples(36), examples(4), callbacks=[counting])
    stock = trainer._save_optimizer_and_scheduler
    trainer._save_optimizer_and_scheduler = lambda path: (maybe_die("save", trainer.state.global_step), stock(path))
    trainer.train(any(Path(FOLDER, "run").glob("checkpoint-*")))
    signal.setitimer(signal.ITIMER_REAL, 0)
    history = [
        entry.get(key) for entry in trainer.state.log_history for key in ("loss", "grad_norm", "mean_token_accuracy")
    ]
    return [weights_of(trainer.model), history, counting.epochs, counting.losses]


def with_lightning():
    import lightning

    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.means = (
                nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.BatchNorm1d(8), nn.Linear(8, 6)),
                [],
            )

        def configure_model(self):
            if "fsdp" in VARIANT:
                torch.distributed.fsdp.fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.05)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "held out"}}

        def training_step(self, batch, index):
            if index % 2 == 0:
                begin_step(self.global_step)
            loss = (self.model(batch + torch.randn(6)) - batch.flip(1)).square().mean()
            self.log("loss", loss, on_epoch=True, sync_dist=True)
            return loss

        def validation_step(self, batch):
            self.log("held out", (self.model(batch) - batch.flip(1)).square().mean(), sync_dist=True)

        def on_train_epoch_end(self):
            self.means.append(self.trainer.callback_metrics["loss_epoch"].item())

        def on_save_checkpoint(self, _):
            maybe_die("save", self.global_step)

    torch.manual_seed(0)
    data, learner = torch.randn(36, 6), Learner()
    saves = lightning.pytorch.callbacks.ModelCheckpoint(
        FOLDER / "run", every_n_train_steps=2, save_last=True, enable_version_counter=False
    )
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 1) if "fsdp" in VARIANT else "ddp"
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_steps=STEPS,
        accumulate_grad_batches=2,
        callbacks=[saves],
        **quiet,
    )
    loaders = torch.utils.data.DataLoader(data, 2, shuffle=True), torch.utils.data.DataLoader(data[:8], 4)
    last = FOLDER / "run/last.ckpt"
    trainer.fit(learner, *loaders, ckpt_path=last if last.exists() else None)
    signal.setitimer(signal.ITIMER_REAL, 0)
    if "fsdp" in VARIANT:
        learner.model.reshard()
    return [weights_of(learner), learner.means, trainer.current_epoch]


report(with_lightning() if "lightning" in VARIANT else with_trainer())
