"""Where the shards' and the buffers' first values come from, and what becomes of the memory that they leave."""

import copy
import re

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.tensor import Shard
from twins import (
    WIDTH,
    Net,
    Twins,
    batch,
    both_residencies,
    cpu_mesh,
    every_mode,
    hybrid_mesh,
    loss_of,
    run,
    shard_blocks,
    stock_optimizer,
    whole,
)

import harness
import shoal
from shoal.fsdp._api import stand_in


class Scaled(Net):
    def __init__(self):
        super().__init__(depth=1)
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("table", torch.arange(3.0))


def weights(model):
    return {name: whole(value) for name, value in model.state_dict().items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@every_mode
def test_the_first_rank_that_has_values_gives_them_and_no_rank_loses_its_own(mode):
    def body():
        layouts = [
            {"mesh": cpu_mesh()},
            {"mesh": hybrid_mesh(2)},
            {"mesh": hybrid_mesh(4), "use_orig_params": False},
            {"mesh": hybrid_mesh(2), "use_orig_params": False},
            {"mesh": cpu_mesh(), "shard_placement_fn": lambda each: Shard(1) if each.dim() == 2 else None},
        ]
        for options in layouts:
            for first in (0, 1, 3):
                torch.manual_seed(first)
                expected = Scaled().state_dict()
                torch.manual_seed(dist.get_rank())
                with torch.device("cpu" if dist.get_rank() >= first else "meta"):
                    model = Scaled()
                aliases = model.state_dict()
                before = copy.deepcopy(aliases)
                assert_equal(weights(shard_blocks(model, sync_buffers=True, **options)), expected)
                if dist.get_rank() >= first:
                    assert_equal(aliases, before)

    run(body, mode, 4)


@both_residencies
def test_only_the_ranks_without_values_call_to_empty(mode):
    def load(model):
        state = {} if dist.get_rank() else model.state_dict()
        if dist.get_rank():
            model.to("meta")
        shard_blocks(model)
        model.to_empty(device="cpu") if dist.get_rank() else model.to("cpu")
        set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))

    def body():
        Twins(Scaled(), load).train()
        model = shard_blocks(Net(depth=1))
        if dist.get_rank() == 1:
            model.to_empty(device="cpu")
        with pytest.raises(RuntimeError, match=r"never given values: .*stem\.weight"):
            model(batch(0))

    run(body, mode)


def test_under_the_switch_an_unused_parameter_may_stay_empty():
    def body():
        with torch.device("meta"):
            model = nn.Linear(WIDTH, WIDTH)
            model.spare = nn.Parameter(torch.empty(4))
        stand_in(shoal.fully_shard, model, {}).to_empty(device="cpu").reset_parameters()
        with pytest.warns(RuntimeWarning, match="never given values: spare"):
            assert model(batch(0)).isfinite().all()
        assert model.spare.isnan().all()

    run(body)


@both_residencies
def test_weights_may_lie_in_a_read_only_mapping(mode):
    def body():
        path = f"{harness.store_path()}.{dist.get_rank()}.npy"
        numpy.save(path, (values := torch.randn(300, 300)).numpy())
        layer = nn.Linear(300, 300, bias=False)
        with pytest.warns(UserWarning, match="not writable"):
            layer.weight = nn.Parameter(mapped := torch.from_numpy(numpy.load(path, mmap_mode="r")))
        layer.register_buffer("table", mapped[dist.get_rank()])
        shoal.fully_shard(layer, sync_buffers=True)
        assert_equal(weights(layer), {"weight": values, "table": values[0]})

    run(body, mode)


def with_table(table):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH))
    model[0].register_buffer("table", table)
    return model


@every_mode
def test_buffers_that_differ_are_kept_replaced_or_refused(mode):
    def own():
        table = torch.zeros(5000)
        table[4321] = dist.get_rank()
        return table

    def body():
        for function in (shoal.fully_shard, shoal.replicate):
            model = with_table(table := own())
            with pytest.raises(ValueError, match=r"'0\.table' differs.*sync_buffers"):
                function(model)
            assert function(model, sync_buffers=False)[0].table is table
            assert not function(with_table(table), sync_buffers=True)[0].table.any()
            assert stand_in(function, with_table(table), {})[0].table is table
            assert_equal(table, own())

        longer = with_table(torch.zeros(1 + dist.get_rank()))
        with pytest.raises(ValueError, match=r"'0\.table' differs.*shape"):
            shoal.fully_shard(longer, sync_buffers=True)
        with pytest.raises(ValueError, match=r"from 0 to 1 buffers.*sync_buffers"):
            shoal.fully_shard(with_table(own() if dist.get_rank() else None))

    run(body, mode)


def held_megabytes():
    dist.barrier()
    with open("/proc/self/smaps_rollup") as sizes:
        own = sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", sizes.read())))
    dist.barrier()
    return own >> 10


@both_residencies
@pytest.mark.parametrize("target", [torch.bfloat16, "meta"])
def test_shards_that_are_cast_or_moved_give_their_memory_back(mode, target):
    def body():
        model = shoal.fully_shard(nn.Linear(4096, 8192, bias=False))
        with torch.no_grad():
            model(torch.ones(4096))
        before = held_megabytes()
        model.to(target)
        assert held_megabytes() < before - (56 if target == "meta" else 24)
        if target == "meta":
            model.to_empty(device="cpu")
        nn.init.constant_(model.weight, 2**-12)
        assert model(torch.ones(4096, dtype=model.weight.dtype)).eq(1).all()

    run(body, mode)


class Padded(Net):
    def __init__(self):
        super().__init__(depth=1)
        self.table = nn.Embedding(11, WIDTH, padding_idx=9)


@torch.no_grad()
def initialise(model):
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    up = model.blocks[0].up
    nn.init.trunc_normal_(up.weight, std=0.5, a=-9, b=9)
    up.bias.data.copy_(torch.randn_like(up.bias))
    up.weight[1:3] = 0.5
    up.weight.data[4][2:].mul_(3)
    model.stem.weight[:, 0].zero_()
    for part in model.stem.weight.chunk(3):
        nn.init.xavier_uniform_(part)
    torch.narrow(model.stem.bias.data, 0, 2, 4).fill_(0.25)
    torch.chunk(model.stem.weight.detach().T, 4, 1)[2].mul_(2)
    model.stem.weight.split([2, 5])[1].chunk(2)[0].neg_()
    model.stem.weight.select(0, 6).copy_(model.stem.weight[0])
    nn.init.kaiming_uniform_(model.head.weight.data.T)
    model.blocks[0].down.weight.data.unsqueeze(0).normal_(std=0.1)


@both_residencies
@pytest.mark.parametrize("when", ["before any pass", "after a step", "after a forward"])
def test_initialising_again_gives_the_weights_of_one_process(mode, when):
    def body():
        twins = Twins(Padded())
        if when != "before any pass":
            twins.train(steps=1)
        if when == "after a forward":
            twins.model(batch(0))
        for model in twins.models():
            torch.manual_seed(5)
            initialise(model)
        twins.check_weights()
        twins.train(steps=1)

    run(body, mode, 3)


def sharing(view, across_units):
    model = Net(depth=1)
    model.blocks[0].up = nn.Linear(WIDTH, WIDTH)
    model.blocks[0].down = nn.Linear(WIDTH, WIDTH)
    holder = model.stem if across_units else model.blocks[0].down
    holder.weight = nn.Parameter(view(model.blocks[0].up.weight.detach()))
    return model


@both_residencies
@pytest.mark.parametrize("across_units", [False, True])
def test_parameters_that_are_one_view_of_one_memory_stay_tied(mode, across_units):
    def body():
        twins = Twins(sharing(lambda each: each, across_units))
        torch.manual_seed(0)
        twins.reference = sharing(lambda each: each, across_units)
        twins.optimizers[1] = type(twins.optimizers[1])(twins.reference.parameters(), {})
        twins.train()

    run(body, mode, 3)


@both_residencies
def test_a_frozen_model_from_the_same_state_dict_does_not_follow_training(mode):
    def body():
        policy, frozen = Net(depth=1), Net(depth=1)
        frozen.load_state_dict(policy.state_dict(), assign=True)
        frozen.requires_grad_(False)
        expected = {name: value.clone() for name, value in policy.state_dict().items()}
        twins = Twins(policy)
        shard_blocks(frozen)
        twins.train()
        frozen(batch(0))
        twins.check_shards(frozen.state_dict(), expected)
        frozen.requires_grad_(True)
        with pytest.raises(RuntimeError, match="had memory in common"):
            frozen(batch(0))

    run(body, mode)


def test_an_overlap_ends_when_the_parameters_are_given_other_memory():
    def body():
        twins = Twins(sharing(torch.t, across_units=True))
        state = {name: value.clone() for name, value in twins.model.state_dict().items()}
        twins.model.load_state_dict(state, assign=True)
        twins.reference.load_state_dict({name: value.full_tensor() for name, value in state.items()}, assign=True)
        twins.optimizers = [type(twins.optimizers[0])(model.parameters(), {}) for model in twins.models()]
        twins.train()

    run(body)


def test_parameters_that_overlap_in_another_way_run_but_do_not_train():
    def body():
        model = sharing(torch.t, across_units=True)
        expected = model(batch(0))
        with torch.no_grad():
            torch.testing.assert_close(shard_blocks(model)(batch(0)), expected)
        with pytest.raises(RuntimeError, match=r"blocks\.0\.up\.weight and stem\.weight had memory in common"):
            model(batch(0))
        for each in (model.state_dict(keep_vars=True)[name] for name in ("stem.weight", "blocks.0.up.weight")):
            each.requires_grad_(False)
        loss_of(model(batch(0))).backward()

        columns, apart = torch.randn(WIDTH, 2 * WIDTH), nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        apart[0].weight, apart[1].weight = map(nn.Parameter, columns.chunk(2, dim=1))
        Twins(apart, shoal.fully_shard).train(steps=1)

    run(body)


def test_parameters_may_be_cut_from_one_matrix():
    def body():
        layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        layers[0].weight, layers[1].weight = map(nn.Parameter, torch.randn(2 * WIDTH, WIDTH).chunk(2))
        Twins(layers, shoal.fully_shard, optimizer=stock_optimizer).train()

    run(body)


def test_a_tie_on_only_some_ranks_is_refused():
    def body():
        model = shard_blocks(sharing(torch.clone if dist.get_rank() else lambda each: each, across_units=True))
        with pytest.raises(RuntimeError, match="share their memory on only some ranks"):
            model(batch(0))

    run(body)
