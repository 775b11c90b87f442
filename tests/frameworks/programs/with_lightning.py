"""Lightning's Trainer, or Fabric: with DDP, or sharded and tensor-parallel from the meta device. Each resumes."""

import lightning
import torch
from common import FOLDER, VARIANT, report, weights_of
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

IS_PARALLEL = "parallel" in VARIANT
DATA = torch.randn(32, 6, generator=torch.Generator().manual_seed(0))


class Fixed(nn.Linear):
    """FSDP2 draws other random numbers than one process does, so these weights follow a formula."""

    def reset_parameters(self):
        for parameter in self.parameters():
            if not parameter.is_meta:
                values = torch.arange(parameter.numel()).view(parameter.shape).sin() / 2
                if hasattr(parameter, "placements"):
                    values = torch.distributed.tensor.distribute_tensor(
                        values, parameter.device_mesh, parameter.placements
                    )
                parameter.detach().copy_(values)


def make_model():
    return nn.Sequential(*(nn.Sequential(Fixed(6, 8), nn.Tanh(), Fixed(8, 6)) for _ in range(2)))


def parallelize(model, mesh):
    for block in model:
        parallelize_module(block, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(block, mesh=mesh["data_parallel"])
    return fully_shard(model, mesh=mesh["data_parallel"])


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = make_model(), []

    def configure_model(self):
        if IS_PARALLEL:
            parallelize(self.model, self.device_mesh)

    def configure_optimizers(self):
        return make_optimizer(self)

    def training_step(self, batch):
        loss = (self.model(batch) - batch.flip(1)).square().mean()
        self.losses.append(loss.detach())
        return loss


def with_trainer(epochs, checkpoint=None):
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 2) if IS_PARALLEL else "ddp"
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=4 if IS_PARALLEL else 2, strategy=strategy, max_epochs=epochs, **quiet
    )
    with trainer.init_module(empty_init=IS_PARALLEL):
        learner = Learner()
    trainer.fit(learner, torch.utils.data.DataLoader(DATA, 4), ckpt_path=checkpoint)
    trainer.save_checkpoint(FOLDER / f"epoch{epochs}")
    return learner


def with_fabric():
    strategy = lightning.fabric.strategies.ModelParallelStrategy(parallelize, 2, 2) if IS_PARALLEL else "ddp"
    fabric = lightning.Fabric(accelerator="cpu", devices=4 if IS_PARALLEL else 2, strategy=strategy)
    fabric.launch()
    with fabric.init_module(empty_init=IS_PARALLEL):
        model = make_model()
    model = fabric.setup_module(model)
    state = {"model": model, "optimizer": fabric.setup_optimizers(make_optimizer(model))}
    batches = fabric.setup_dataloaders(torch.utils.data.DataLoader(DATA, 4))

    def epoch():
        for batch in batches:
            fabric.backward((model(batch) - batch.flip(1)).square().mean())
            fabric.clip_gradients(model, state["optimizer"], max_norm=0.5)
            state["optimizer"].step()
            state["optimizer"].zero_grad()
        return weights_of(model)

    epoch()
    fabric.save(FOLDER / "state", state)
    expected = epoch()
    fabric.load(FOLDER / "state", state)
    torch.testing.assert_close(epoch(), expected)
    report(expected, model)


if "fabric" in VARIANT:
    with_fabric()
else:
    losses = with_trainer(1).losses
    resumed = with_trainer(2, FOLDER / "epoch1")
    report([losses, resumed.losses, weights_of(resumed)], resumed)
