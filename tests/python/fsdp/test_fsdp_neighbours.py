"""Other parts of PyTorch that handle a sharded model."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.device_mesh import init_device_mesh
from twins import WIDTH, Block, Net, Twins, batch, both_residencies, loss_of, make_optimizer, run, shard_blocks, whole

import shoal


def test_a_full_state_dict_from_rank_0_loads_into_a_meta_model_and_comes_back():
    def body():
        reference = Net(depth=1)
        options = dcp_state.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        with torch.device("meta"):
            model = shard_blocks(Net(depth=1))
        model.to_empty(device="cpu")
        state = copy.deepcopy(reference.state_dict()) if dist.get_rank() == 0 else {}
        dcp_state.set_model_state_dict(model, state, options=options)
        torch.testing.assert_close(model(batch(0)), reference(batch(0)))
        torch.testing.assert_close(dcp_state.get_model_state_dict(model, options=options), dict(reference.state_dict()))

    run(body)


@pytest.mark.parametrize("norm_type", [1.0, 2.0])
def test_clipping_with_scalar_parameters_and_empty_shards(norm_type):
    def body():
        model = Net(depth=0)
        model.head.bias = nn.Parameter(torch.tensor(3.0))
        twins = Twins(model)
        twins.backward()
        twins.check(*(whole(nn.utils.clip_grad_norm_(m.parameters(), 0.1, norm_type)) for m in twins.models()))
        twins.check_gradients()

    run(body)


@both_residencies
def test_a_step_while_a_unit_is_unsharded(mode):
    def body():
        twins = Twins(Net())
        for _ in range(2):
            twins.backward()
            twins.model.blocks[1].unshard()
            twins.step()
        twins.check_weights()

    run(body, mode)


@pytest.mark.skipif(not hasattr(torch.distributed.fsdp.FSDPModule, "finalize_backward"), reason="needs FSDP2's state")
def test_pipeline_stages():
    def body():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipe", "data"))
        index, reference = mesh.get_local_rank("pipe"), nn.Sequential(Block(), Block())
        model = shoal.fully_shard(copy.deepcopy(reference[index]), mesh=mesh["data"])
        stage = pipelining.PipelineStage(model, index, 2, torch.device("cpu"), group=mesh.get_group("pipe"))
        schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=lambda output, _: loss_of(output))
        x = batch(mesh.get_local_rank("data"), shape=(4, WIDTH))
        schedule.step(x) if index == 0 else schedule.step(target=x)
        loss_of(reference(torch.cat([batch(rank, shape=(4, WIDTH)) for rank in range(2)]))).backward()
        torch.testing.assert_close(whole(model.up.weight.grad), reference[index].up.weight.grad)

    run(body, size=4)


def test_frozen_sparse_and_narrow_parameters():
    class Holder(Block):
        def __init__(self):
            super().__init__()
            self.sparse = nn.Parameter(torch.eye(WIDTH).to_sparse(), requires_grad=False)
            self.narrow = nn.Parameter(torch.randn(WIDTH).to(torch.float8_e4m3fn), requires_grad=False)
            self.register_buffer("repeated", torch.ones(1).expand(WIDTH))

        def forward(self, x):
            return super().forward(x) @ self.sparse.to_dense() * self.narrow.float() * self.repeated

    def body():
        model = Net(Holder, depth=1)
        state, expected = torch.get_rng_state(), model(batch(0))
        shard_blocks(model)
        torch.testing.assert_close(model(batch(0)), expected)
        loss_of(model(batch(0))).backward()
        make_optimizer(model).step()
        assert torch.equal(torch.get_rng_state(), state)

    run(body)


def test_ranks_that_built_different_models_are_told():
    def body():
        with pytest.raises(RuntimeError, match="rank 1"):
            shoal.fully_shard(Block(hidden=5 + dist.get_rank()))

    run(body)


def test_parameters_added_or_tied_after_sharding_are_refused():
    def body():
        model = shard_blocks(Net())
        model.extra = nn.Linear(2, 2)
        with pytest.raises(RuntimeError, match=r"extra\.weight"):
            model(batch(0))
        model = shard_blocks(Net())
        model.blocks[1].up.weight = model.blocks[0].up.weight
        with pytest.raises(RuntimeError, match=r"blocks\.1\.up\.weight"):
            model(batch(0))

    run(body)
