"""shoal.backward_and_step gives the weights of an ordinary backward and step, and holds few gradients at once."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from twins import (
    MODES,
    SPREAD,
    Block,
    Net,
    Twins,
    batch,
    factor_every_matrix,
    hybrid_mesh,
    local,
    loss_of,
    run,
    shard_blocks,
    stock_optimizer,
)

import shoal


def plain_loss(model, rank, step):
    return loss_of(model(batch(rank, step)))


def compare(model, loss=plain_loss, make_optimizer=shoal.AdamW, **options):
    """Returns the blocks that had been stepped when backward came to the first of them."""
    models, stepped = [shard_blocks(each, **options) for each in (model, copy.deepcopy(model))], []
    optimizers = [make_optimizer(each.parameters()) for each in models]
    shards = [local(block.up.weight) for block in model.blocks]

    def watch(_module, _inputs, output):
        if output.requires_grad:
            output.register_hook(lambda _: note())

    def note():
        stepped[:] = [index for index, shard in enumerate(shards) if not torch.equal(shard, before[index])]

    model.stem.register_forward_hook(watch)
    for step in range(3):
        before = [shard.clone() for shard in shards]
        shoal.backward_and_step(loss(model, dist.get_rank(), step), optimizers[0])
        loss(models[1], dist.get_rank(), step).backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
        for ours, theirs in zip(*(each.parameters() for each in models), strict=True):
            assert ours.grad is None
            assert torch.equal(local(ours), local(theirs))
    return stepped


@pytest.mark.parametrize("mode", [*MODES, "mirrored"])
def test_the_same_bits_with_the_later_blocks_stepped_early(mode):
    def body():
        assert {2, 3} <= set(compare(Net(depth=4)))
        assert 2 in compare(Net(depth=4), mp_policy=shoal.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        for stacked_share in (0, 100):
            factor_every_matrix(stacked_share=stacked_share)
            assert 2 in compare(Net(depth=4), reshard_after_forward=False)

    run(body, mode)


def test_one_process_agrees():
    def body():
        twins = Twins(Net(), optimizer=stock_optimizer, mesh=hybrid_mesh(2))
        for _ in range(3):
            twins.reference_backward()
            shoal.backward_and_step(plain_loss(twins.model, dist.get_rank(), twins.steps), twins.optimizers[0])
            twins.step()
        twins.check_weights()

    run(body, size=4)


def test_every_optimizer_that_it_takes():
    def in_groups(kind):
        def make(parameters):
            listed = list(parameters)
            return kind([{"params": listed[::2], "lr": 0.02}, {"params": listed[1::2]}])

        return make

    def body():
        for kind in shoal.fsdp._early_steps._SEPARABLE:
            if kind is torch.optim.Rprop and torch.__version__ < "2.16":  # There it cannot step a DTensor.
                continue
            assert compare(Net(), make_optimizer=in_groups(kind)), kind

    run(body)


class Varied(Net):
    def __init__(self, way):
        super().__init__(depth=4)
        self.way = way

    def forward(self, x):
        return self.head(self.way(self.blocks, self.stem(x)))


def in_order(blocks, x):
    return nn.Sequential(*blocks)(x)


def one_block_twice(blocks, x):
    return in_order(blocks, blocks[3](x))


def recomputed(blocks, x):
    for block in blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def also_in_a_nested_backward(blocks, x):
    return in_order(blocks, checkpoint(blocks[3], x, use_reentrant=True))


def a_weight_before_its_unit(blocks, x):
    return in_order(blocks, x * blocks[3].norm.weight)


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_unit_is_not_stepped_before_its_last_use(mode):
    def body():
        for way in (one_block_twice, recomputed, also_in_a_nested_backward, a_weight_before_its_unit):
            assert 2 in compare(Varied(way)), way

    run(body, mode)


@pytest.mark.parametrize("mode", MODES[:2])
def test_backwards_nested_in_the_loss_step_nothing(mode):
    def last_block_in_chunks(model, rank, step):
        chunks = model(batch(rank, step)).chunk(2)
        return sum(loss_of(checkpoint(model.blocks[3], each, use_reentrant=True)) for each in chunks)

    def two_views(model, rank, step):
        views = [batch(rank, step + view).requires_grad_() for view in range(2)]
        return sum(loss_of(checkpoint(model, each, use_reentrant=True)) for each in views)

    def body():
        unfinished = Varied(lambda blocks, x: in_order(blocks[:3], x))
        unfinished.head = nn.Identity()
        assert 3 not in compare(unfinished, last_block_in_chunks)
        compare(Net(), two_views)

    run(body, mode)


def test_a_weight_that_one_rank_has_exported():
    def body():
        kept = []

        class Logging(Block):
            def forward(self, x):
                if dist.get_rank() == 0:
                    kept.append(self.up.weight.detach().numpy())
                return super().forward(x)

        compare(Net(Logging))

    run(body, "shared")


def test_unused_frozen_and_penalized_parameters():
    class Sparing(Block):
        def __init__(self):
            super().__init__()
            self.never, self.sometimes = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(1))
            self.down.weight.requires_grad_(False)

        def forward(self, x):
            return super().forward(x * self.sometimes if dist.get_rank() else x)

    def penalized(model, rank, step):
        return model.blocks[2].up.weight.to_local().square().sum() + plain_loss(model, rank, step)

    def body():
        assert 2 in compare(Net(Sparing))
        assert 2 not in compare(Net(), penalized)

    run(body)


def test_hooks_and_schedulers_see_one_step():
    def body():
        model, calls = shard_blocks(Net()), []
        optimizer = shoal.AdamW(model.parameters())
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_: calls.append("stepped"))
        model.blocks[2].up.bias.register_post_accumulate_grad_hook(lambda shard: calls.append(shard.grad.shape))
        shoal.backward_and_step(plain_loss(model, 0, 0), optimizer)
        scheduler.step()
        assert calls == [(5,), "stepped"]
        assert {float(state["step"]) for state in optimizer.state.values()} == {1}

    run(body)


def test_what_needs_all_gradients_is_refused():
    def body():
        model = shard_blocks(Net())
        with pytest.raises(TypeError, match="LBFGS may need all gradients"):
            shoal.backward_and_step(torch.zeros(()), optim.LBFGS(model.parameters()))
        optimizer = optim.SGD(model.parameters())
        optimizer.register_step_pre_hook(lambda *_: None)
        with pytest.raises(ValueError, match="hook before the optimizer's step"):
            shoal.backward_and_step(torch.zeros(()), optimizer)
        optimizer = optim.SGD(model.parameters())
        optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.step = functools.wraps(optimizer.step)(lambda: None)
        with pytest.raises(ValueError, match="wrapper around it"):
            shoal.backward_and_step(torch.zeros(()), optimizer)

    run(body)


def uses_a_later_weight():
    return Varied(lambda blocks, x: in_order(blocks, x * blocks[3].norm.weight.detach()))


@pytest.mark.parametrize("mode", ["gathered", "mirrored"])
def test_a_use_outside_the_unit_is_waited_for_where_weights_are_fetched(mode):
    def body():
        assert 2 in compare(uses_a_later_weight())

    run(body, mode)


@pytest.mark.skipif(SPREAD, reason="between hosts every use is seen")
def test_a_use_that_nothing_foretold_raises():
    def body():
        model = shard_blocks(uses_a_later_weight())
        optimizer = shoal.AdamW(model.parameters())
        with pytest.raises(RuntimeError, match=r"blocks.3.norm.weight"):
            shoal.backward_and_step(plain_loss(model, 0, 0), optimizer)
        optimizer.zero_grad()
        plain_loss(model, 0, 0).backward()
        assert all(each.grad is not None for each in model.parameters())

    run(body)
