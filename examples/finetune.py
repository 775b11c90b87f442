"""Fine-tunes a pretrained Hugging Face language model on a text file, fully sharded.

    shoal run -n 2 python examples/finetune.py --text FILE

The same command carries on after an interruption, and with `shoal run --spares 1` a rank that dies is replaced. The
result is a folder that from_pretrained reads. With --lora-rank it trains only a LoRA adapter, which needs peft, and
the result is that adapter.
"""

import argparse
import hashlib
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from read_text import InputError, read_text
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shoal

MOST_HELD_OUT = 32
WARM_UP_STEPS = 10


def split_text(text: str, tokenizer: Any, context: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns overlapping sequences to train on, and sequences from the end of the text that none of them touches."""
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 2 * context:
        raise InputError(f"the text is too short: it has {len(tokens)} tokens, and twice --context is {2 * context}")
    held_out = min(max(len(tokens) // context // 10, 1), MOST_HELD_OUT) * context
    return tokens[:-held_out].unfold(0, context, 1), tokens[-held_out:].view(-1, context)


def with_adapter(model: Any, rank: int) -> Any:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise InputError("--lora-rank needs the package peft; pip install peft") from None
    # GPT-2 and its kin store their weights transposed.
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    config = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed
    )
    return get_peft_model(model, config)


def build_sharded(config: Any, lora_rank: int) -> Any:
    """The model has no memory yet, so no rank ever holds all of it."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    blocks = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    if lora_rank:
        model = with_adapter(model, lora_rank)
    for block in blocks:
        shoal.fully_shard(block)
    return shoal.fully_shard(model)


def next_token_loss(model: Any, batch: torch.Tensor) -> torch.Tensor:
    scores = model(batch[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(scores.flatten(0, 1), batch[:, 1:].flatten())


@torch.no_grad()
def held_out_loss(model: Any, sequences: torch.Tensor) -> float:
    model.eval()
    total = torch.zeros(())
    # A forward pass is a collective, so a rank that has run out of sequences repeats one and does not count it.
    for start in range(0, len(sequences), dist.get_world_size()):
        index = start + dist.get_rank()
        total += next_token_loss(model, sequences[index % len(sequences)][None]) * (index < len(sequences))
    dist.all_reduce(total)
    model.train()
    return total.item() / len(sequences)


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def fine_tune(arguments: argparse.Namespace) -> float:
    """Returns the held-out loss at the end."""
    text = read_text(arguments.text)
    config = AutoConfig.from_pretrained(arguments.model)
    if arguments.context > (longest := getattr(config, "max_position_embeddings", arguments.context)):
        raise InputError(f"--context is {arguments.context}, but {arguments.model} takes at most {longest} tokens")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    training, held_out = split_text(text, tokenizer, arguments.context)

    # Each rank draws its own batches. A checkpoint holds the state of that generator too.
    torch.manual_seed(dist.get_rank())
    model = build_sharded(config, arguments.lora_rank)
    if arguments.lora_rank:
        # An adapter's checkpoints leave the frozen weights out, so those always come from the published files.
        shoal.load_pretrained(arguments.model, model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = shoal.AdamW(trained, lr=arguments.lr)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP_STEPS, total_iters=WARM_UP_STEPS)
    checkpoints = arguments.output / "checkpoints"
    job = {"--model": arguments.model, "--text": hashlib.sha256(text.encode()).hexdigest(), "--lr": arguments.lr}
    try:
        # Restores the last whole step: from memory after a fault, or else from the newest checkpoint.
        run = shoal.protect(model, optimizer, scheduler, folder=checkpoints)
    except shoal.CheckpointError as error:
        if "does not fit the model" not in str(error):
            raise
        raise InputError(f"{error}. If it is from another --model or --lora-rank, choose a new --output") from None
    if run.steps_done:
        if changed := [flag for flag in job if job[flag] != run.extra["job"][flag]]:
            raise InputError(f"{checkpoints} is from a run with another {changed[0]}; choose a new --output")
        report(f"resumed after step {run.steps_done}")
    elif not arguments.lora_rank:
        shoal.load_pretrained(arguments.model, model)

    report(f"held-out loss before: {held_out_loss(model, held_out):.4f}")
    for step in (done + 1 for done in run.steps(arguments.steps)):
        started = time.perf_counter()
        batch = training[torch.randint(len(training), (arguments.batch,))]
        loss = next_token_loss(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        run.step(extra={"job": job})

        dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
        rate = batch.numel() * dist.get_world_size() / (time.perf_counter() - started)
        report(f"step {step:4}/{arguments.steps}  loss {mean.item():.4f}  {rate:5.0f} tokens/s")
        if step % arguments.save_every == 0 and step < arguments.steps:
            run.async_save(trainable_only=arguments.lora_rank > 0)
    run.save(trainable_only=arguments.lora_rank > 0)
    final_loss = held_out_loss(model, held_out)
    report(f"held-out loss after: {final_loss:.4f}")

    if dist.get_rank() == 0:
        result = arguments.output / ("adapter" if arguments.lora_rank else "model")
        shoal.export(checkpoints, result, overwrite=True)
        tokenizer.save_pretrained(result)
        report(f"exported to {result}")
    return final_loss


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True, help="the text file to train on")
    for flag, default, meaning in (
        ("--model", "distilbert/distilgpt2", "a causal language model: its name on the Hub, or a folder"),
        ("--output", Path("finetuned"), "the folder for checkpoints and the result"),
        ("--steps", 50, "the step to stop after"),
        ("--save-every", 20, "steps between checkpoints"),
        ("--batch", 2, "sequences per rank and step"),
        ("--context", 128, "tokens per sequence"),
        ("--lr", 1e-4, "the learning rate"),
        ("--lora-rank", 0, "the rank of a LoRA adapter to train, or 0 to train all weights"),
    ):
        parser.add_argument(flag, type=type(default), default=default, help=f"{meaning} (default: {default})")
    arguments = parser.parse_args(words)
    if min(arguments.steps, arguments.save_every, arguments.batch, arguments.context - 1, arguments.lr) <= 0:
        parser.error("--steps, --save-every, --batch and --lr must be positive, and --context at least 2")
    if arguments.lora_rank < 0:
        parser.error("--lora-rank must not be negative")
    return arguments


@shoal.survive
def run_job(arguments: argparse.Namespace) -> None:
    dist.init_process_group("shoal")
    fine_tune(arguments)
    dist.destroy_process_group()


def main() -> None:
    try:
        run_job(parse_arguments(sys.argv[1:]))
    except (InputError, OSError, shoal.CheckpointError) as error:
        sys.exit(f"finetune: {error}")


if __name__ == "__main__":
    main()
