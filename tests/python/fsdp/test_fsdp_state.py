"""State dicts, the summon scope and initialisation from the meta device."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.tensor import DTensor
from twins import (
    WIDTH,
    Block,
    Net,
    Twins,
    batch,
    both_residencies,
    every_mode,
    make_optimizer,
    run,
    shard_blocks,
    stock_optimizer,
    whole,
)

import shoal

either_layout = pytest.mark.parametrize("use_orig_params", [True, False])


def full_state(model):
    return {name: whole(value) for name, value in model.state_dict().items()}


@every_mode
@either_layout
@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(mode, use_orig_params, assign):
    def body():
        source = Twins(Net(), use_orig_params=use_orig_params).train(steps=1)
        twins = Twins(Net(), use_orig_params=use_orig_params).train(steps=1)
        twins.model.load_state_dict(copy.deepcopy(source.model.state_dict()), assign=assign)
        twins.reference.load_state_dict(source.reference.state_dict())
        twins.optimizers = [make_optimizer(model) for model in twins.models()]
        twins.train()
        source.check_weights()

    run(body, mode, 3)


@both_residencies
@either_layout
def test_whole_tensors_load_too(mode, use_orig_params):
    def body():
        expected, model = Net().state_dict(), shard_blocks(Net(), use_orig_params=use_orig_params)
        model.load_state_dict(expected)
        torch.testing.assert_close(full_state(model), dict(expected))
        del expected["blocks.1.up.bias"]
        with pytest.raises(RuntimeError, match=r"blocks\.1\.up\.bias"):
            model.load_state_dict(expected)

    run(body, mode)


@both_residencies
def test_state_dict_of_an_unsharded_unit_holds_shards_and_saves_no_more(mode):
    def body():
        model = shoal.fully_shard(nn.Linear(256, 256))
        model(torch.zeros(256))
        model.unshard()
        state, file = model.state_dict(), io.BytesIO()
        assert isinstance(state["bias"], DTensor)
        torch.save(state["bias"].to_local(), file)
        assert file.tell() < 4096

    run(body, mode)


@every_mode
def test_pytorch_distributed_checkpoint(mode, tmp_path):
    def body():
        saved, loaded = Twins(Net(), optimizer=stock_optimizer).train(), Twins(Net(), optimizer=stock_optimizer)
        weights, moments = dcp_state.get_state_dict(saved.model, saved.optimizers[0])
        dcp.save({"weights": weights, "moments": moments}, checkpoint_id=tmp_path)

        weights, moments = dcp_state.get_state_dict(loaded.model, loaded.optimizers[0])
        dcp.load({"weights": weights, "moments": moments}, checkpoint_id=tmp_path)
        dcp_state.set_state_dict(loaded.model, loaded.optimizers[0], model_state_dict=weights, optim_state_dict=moments)
        loaded.reference, loaded.optimizers[1] = saved.reference, saved.optimizers[1]
        loaded.train()

    run(body, mode)


@every_mode
@either_layout
def test_summon_with_and_without_write_back(mode, use_orig_params):
    def body():
        policy = shoal.MixedPrecisionPolicy(torch.float64)
        twins = Twins(Net(), use_orig_params=use_orig_params, mp_policy=policy)
        for writeback in (True, False, True):
            with shoal.summon_full_params(twins.model, writeback=writeback), torch.no_grad():
                twins.check(dict(twins.model.named_parameters()), dict(twins.reference.named_parameters()))
                twins.check(twins.model.state_dict(), twins.reference.state_dict())
                for model in twins.models() if writeback else (twins.model,):
                    for parameter in model.parameters():
                        parameter.mul_(0.5)
            twins.train(steps=1)

    run(body, mode, 3)


@both_residencies
def test_a_summon_that_raises_writes_nothing_back(mode):
    def edit(model):
        with shoal.summon_full_params(model.blocks[0]):
            model.blocks[0].up.weight.data.zero_()
            raise KeyError

    def body():
        twins = Twins(Net())
        with pytest.raises(KeyError):
            edit(twins.model)
        twins.train()

    run(body, mode)


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.batch_norm, self.table = nn.BatchNorm1d(WIDTH), nn.Embedding(5, WIDTH, padding_idx=3)

    def forward(self, x):
        return self.batch_norm(super().forward(x)) + self.table.weight[1:4]


@every_mode
@either_layout
def test_materialize_gives_the_weights_of_one_process(mode, use_orig_params):
    def body():
        expected, after = Net(Normed), torch.rand(3)
        with torch.device("meta"):
            model = shard_blocks(Net(Normed), use_orig_params=use_orig_params)
        torch.manual_seed(0)
        shoal.materialize(model)
        assert torch.equal(torch.rand(3), after)
        torch.testing.assert_close(full_state(model), dict(expected.state_dict()), rtol=0, atol=0)
        torch.testing.assert_close(model(batch(0)), expected(batch(0)))

    run(body, mode, 3)


def test_materialize_holds_one_unit_at_a_time_and_keeps_what_is_loaded():
    def body():
        stem = nn.Linear(WIDTH, WIDTH)
        expected = stem.weight.detach().clone()
        with torch.device("meta"):
            model = Net()
        model.stem = stem
        shard_blocks(model)

        def initialise(module):
            assert sum(not isinstance(block.up.weight, DTensor) for block in model.blocks) <= 1
            for parameter in module.parameters(recurse=False):
                nn.init.orthogonal_(parameter.view(len(parameter), -1))

        shoal.materialize(model, initialise)
        assert torch.equal(whole(model.stem.weight), expected)
        weight = whole(model.blocks[2].up.weight)
        torch.testing.assert_close(weight @ weight.t(), torch.eye(5))

    run(body)


def reset_all(module):
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()


def initialise_by_hand(module):
    reset_all(module)
    if isinstance(module, Block):
        module.up.weight.data.normal_(std=0.3)
        module.up.weight.data[4].zero_()
        nn.init.trunc_normal_(module.up.bias, std=0.1)
        nn.init.xavier_uniform_(module.down.weight)


@every_mode
def test_to_empty_and_one_seed_give_the_weights_of_one_process(mode):
    def body():
        for initialise in (reset_all, initialise_by_hand):
            with torch.device("meta"):
                twins = Twins(Net(Normed), tolerance=2e-4)
            for model in twins.models():
                model.to_empty(device="cpu")
                torch.manual_seed(5)
                model.apply(initialise)
            twins.optimizers = [make_optimizer(model) for model in twins.models()]
            twins.check_weights()
            twins.train()
            assert all(type(p) is DTensor for p in twins.model.parameters())

    run(body, mode, 3)


def test_what_was_never_initialised_is_named():
    def build():
        with torch.device("meta"):
            model = Net()
            model.blocks[1].register_buffer("mask", torch.ones(3, dtype=torch.bool))
        return shard_blocks(model)

    def body():
        with pytest.raises(RuntimeError, match="meta"):
            build()(batch(0))
        with pytest.raises(RuntimeError, match=r"blocks\.1\.mask"):
            shoal.materialize(build())

        model = build().to_empty(device="cpu")
        with pytest.raises(RuntimeError, match=r"stem\.weight"):
            model(batch(0))
        with pytest.raises(RuntimeError, match=r"blocks\.1\.mask"):
            model.apply(reset_all)(batch(0))
        model.blocks[1].mask.fill_(True)
        assert model(batch(dist.get_rank())).isfinite().all()

    run(body)


@both_residencies
def test_a_dropped_model_is_freed(mode):
    def body():
        model = Twins(Net()).train().model
        model.set_all_reduce_hook(lambda _: None)
        references = [weakref.ref(model), weakref.ref(model.blocks[0].up), weakref.ref(model.stem.weight)]
        del model
        gc.collect()
        assert [reference() for reference in references] == [None] * 3

    run(body, mode)
