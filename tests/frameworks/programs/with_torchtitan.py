"""torchtitan's debug model, sharded or also tensor-parallel. A second launch resumes from the first's checkpoint."""

import json
import os

import titan_on_cpu  # noqa: F401

# isort: split
import torch
import torch.distributed as dist
from common import FOLDER, VARIANT, report, sentence, tokenizer, weights_of
from torch.distributed.tensor import distribute_tensor
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

# The recipe reads its text and its tokenizer from these places.
home = FOLDER / f"rank{os.environ['RANK']}"
(home / "tests/assets/c4_test").mkdir(parents=True, exist_ok=True)
os.chdir(home)
tokenizer().backend_tokenizer.save(str(home / "tests/assets/tokenizer.json"))
(home / "tests/assets/tokenizer_config.json").write_text(json.dumps({"bos_token": "<start>", "eos_token": "<end>"}))
lines = (json.dumps({"text": sentence(index, 20 + index % 9)}) for index in range(200))
(home / "tests/assets/c4_test/data.json").write_text("\n".join(lines))


@torch.no_grad()
def draw_matrices(model):
    """On a CPU, DTensor fills every shard with the same numbers, so a fresh model depends on who shards it."""
    generator = torch.Generator().manual_seed(0)
    for matrix in (each for each in model.parameters() if each.dim() > 1):
        values = 0.05 * torch.randn(matrix.shape, generator=generator)
        matrix.copy_(distribute_tensor(values, matrix.device_mesh, matrix.placements, src_data_rank=None))


def train(load_step):
    parallelism = ParallelismConfig(tensor_parallel_degree=2 if VARIANT == "tensor" else 1)
    config = llama3_debugmodel(16, parallelism=parallelism)
    config.hf_assets_path, config.dump_folder = "tests/assets", str(FOLDER / "run")
    config.training.steps, config.training.mixed_precision_param = 4, "float32"
    config.training.disable_cuda_graphs, config.debug.seed = True, 0
    config.checkpointer = CheckpointManager.Config(interval=2, load_step=load_step, initial_load_path=None)
    trainer, losses = config.build(), []
    trainer.metrics_processor.logger.log = lambda metrics, _: losses.append(metrics["loss_metrics/global_avg_loss"])
    (model,) = trainer.engine.model_parts
    draw_matrices(model)
    trainer.train()
    weights = weights_of(model)
    trainer.close()
    dist.barrier()
    return losses, weights, model


if (home / "first.pt").exists():
    all_losses, expected = torch.load(home / "first.pt")
    losses, weights, model = train(2)
    assert (len(all_losses), len(losses)) == (4, 2)
    torch.testing.assert_close((losses, weights), (all_losses[2:], expected))
    report(all_losses, model)
else:
    torch.save(train(-1)[:2], home / "first.pt")
