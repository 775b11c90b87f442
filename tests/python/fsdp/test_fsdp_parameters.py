"""Whatever a module can hold as a parameter."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from twins import (
    WIDTH,
    Block,
    Momentum,
    Net,
    Twins,
    batch,
    both_residencies,
    cpu_mesh,
    every_mode,
    loss_of,
    make_optimizer,
    one_backward,
    run,
    shard_blocks,
    tokens,
    whole,
)

import shoal


def on_tokens(model, rank, step):
    loss_of(model(tokens(rank, step))).backward()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block, self.head = nn.Embedding(11, WIDTH), Block(), nn.Linear(WIDTH, 11)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.block(self.embed(x)))


@every_mode
def test_parameters_are_dtensors_under_their_names(mode):
    def body():
        twins = Twins(Net())
        for _ in range(2):
            for (name, p), (expected, q) in zip(
                twins.model.named_parameters(), twins.reference.named_parameters(), strict=True
            ):
                assert (name, type(p), p.placements) == (expected, DTensor, (Shard(0),))
                assert isinstance(p, nn.Parameter)
                twins.check(p.to_local(), distribute_tensor(q.detach(), p.device_mesh, p.placements).to_local())
            twins.train()
        assert shoal.statistics(twins.model).shared_units == (4 if mode == "shared" else 0)

    run(body, mode, 3)


@every_mode
def test_tied_weights(mode):
    def body():
        for units in (["embed", "block", "head"], ["head", "embed"], ["embed"], ["head", "block"], [], ["embed+head"]):

            def shard(model, units=units):
                for unit in units:
                    shoal.fully_shard([getattr(model, name) for name in unit.split("+")], mesh=cpu_mesh())
                shoal.fully_shard(model, mesh=cpu_mesh())

            model = Twins(Tied(), shard).train(on_tokens).model
            assert model.head.weight is model.embed.weight

    run(body, mode)


@every_mode
def test_a_submodule_in_two_units_and_a_unit_that_runs_twice(mode):
    def body():
        model = Net()
        model.blocks[2].up = model.blocks[0].up
        Twins(model).train()

        model = Net()
        model.blocks[2] = model.blocks[0]
        Twins(model, lambda m: shoal.fully_shard(m, mesh=cpu_mesh(), auto_wrap_policy={Block})).train()

    run(body, mode)


class Odd(Block):
    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.tensor(0.7))
        self.empty = nn.Parameter(torch.empty(0, WIDTH))
        self.hollow = nn.Parameter(torch.empty(3, 0))
        self.transposed = nn.Parameter(torch.randn(WIDTH, WIDTH).t())
        self.wide = nn.Parameter(torch.randn(WIDTH, dtype=torch.float64))
        self.phase = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)
        self.mask = nn.Parameter(torch.arange(WIDTH) > 1, requires_grad=False)
        self.unused = nn.Parameter(torch.randn(5))
        self.register_parameter("absent", None)
        self.extras = nn.ParameterList([torch.randn(WIDTH)])

    def forward(self, x):
        x = super().forward(x) * self.scalar + self.empty.sum() + self.hollow.sum() + self.extras[0]
        x = torch.tanh(x @ self.transposed) + self.wide.float() + (x * self.phase).imag
        return x[:, self.order] * self.mask


@every_mode
@pytest.mark.parametrize("use_orig_params", [True, False])
def test_scalar_empty_strided_complex_and_integer_parameters(mode, use_orig_params):
    def body():
        model = Net(Odd, depth=2)
        if not use_orig_params:  # One flat tensor cannot have a gradient in part.
            for block in model.blocks:
                del block.unused
        twins = Twins(model, use_orig_params=use_orig_params).train()
        if use_orig_params:
            assert twins.model.blocks[0].scalar.placements == (Replicate(),)

    run(body, mode, 3)


@every_mode
def test_requires_grad_is_read_at_each_pass(mode):
    def body():
        twins = Twins(Net())
        for frozen in (["blocks.1"], ["stem", "blocks.0"], [], ["blocks", "head"], ["blocks.2.up.weight"], []):
            for model in twins.models():
                for name, parameter in model.named_parameters():
                    parameter.requires_grad_(not name.startswith(tuple(frozen)))
            twins.train(steps=1)

    run(body, mode)


@every_mode
def test_modules_that_derive_or_cache_their_weights(mode):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(WIDTH, WIDTH)
            self.attention = nn.MultiheadAttention(WIDTH, 1)
            self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))

        def forward(self, x):
            x = self.lstm(x)[0]
            return self.normed(self.attention(x, x, x)[0])

    run(lambda: Twins(Net(Recurrent, depth=2)).train() and None, mode)


@every_mode
def test_a_parent_reads_the_weight_of_another_unit(mode):
    class Reader(Tied):
        def forward(self, x):
            return F.linear(self.block(self.embed(x)), self.embed.weight)

    def body():
        model = Reader()
        del model.head
        Twins(model, lambda m: shoal.fully_shard(m, mesh=cpu_mesh(), auto_wrap_policy={nn.Embedding})).train(on_tokens)

    run(body, mode)


@every_mode
def test_embeddings_with_max_norm_or_sparse_gradients(mode):
    def body():
        for options in ({"max_norm": 1.0}, {"sparse": True}):
            model = nn.Sequential(nn.Embedding(11, WIDTH, **options), Block())
            twins = Twins(model, lambda m: shoal.fully_shard(m, mesh=cpu_mesh(), auto_wrap_policy={nn.Embedding}))
            twins.train(on_tokens)

    run(body, mode)


@every_mode
def test_a_module_that_writes_its_weights_must_say_so(mode):
    class Clamping(Block):
        def forward(self, x):
            with torch.no_grad():
                self.up.weight.clamp_(-0.2, 0.2)
            return super().forward(x)

    def body():
        Twins(Net(Clamping), writes_weights=True).train()
        with pytest.raises(RuntimeError, match="blocks.0.*writes_weights"):
            shard_blocks(Net(Clamping))(batch(0))

    run(body, mode)


@every_mode
def test_ranks_that_start_differently_get_the_weights_of_rank_0(mode):
    def body():
        expected = Net().state_dict()
        torch.manual_seed(dist.get_rank())
        model = shard_blocks(Net())
        torch.testing.assert_close({name: whole(value) for name, value in model.state_dict().items()}, expected)

    run(body, mode, 3)


@both_residencies
def test_ignored_parameters_stay_plain_and_local(mode):
    def body():
        model = Net()
        reference = copy.deepcopy(model)
        ignored = model.blocks[1].up.weight
        shard_blocks(model, ignored_params={ignored})
        for each in (model, reference):
            one_backward(each, dist.get_rank(), 0)
        assert model.blocks[1].up.weight is ignored
        torch.testing.assert_close(ignored.grad, reference.blocks[1].up.weight.grad)

    run(body, mode)


@both_residencies
def test_attributes_and_hooks_of_parameters(mode):
    def body():
        model = Net()
        model.stem.weight.no_decay = True
        twins = Twins(model)
        assert model.stem.weight.no_decay

        # An optimizer per parameter, stepped from its hook.
        def step_and_clear(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        optimizers = {p: Momentum([p], {}) for p in model.parameters()}
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(step_and_clear)
        for _ in range(3):
            twins.backward()
            assert all(p.grad is None for p in model.parameters())
            twins.step()
        twins.check_weights()

    run(body, mode)


@both_residencies
def test_shards_and_gradients_may_be_edited_between_passes(mode):
    def body():
        twins = Twins(Net()).train(steps=1)
        for model in twins.models():
            model.stem.weight.data.mul_(0.5)
            model.head.weight.detach().add_(1)
        twins.train(steps=1)

        twins.backward()
        kept = twins.model.stem.weight.grad
        value = whole(kept).clone()
        twins.step()
        twins.backward()
        twins.check(whole(kept), value)

        for model in twins.models():
            model.zero_grad(set_to_none=False)
            model.stem.bias.grad = torch.zeros_like(model.stem.bias)
        twins.train(steps=1)

    run(body, mode)


@both_residencies
def test_dtype_may_change_after_sharding(mode):
    def body():
        twins = Twins(Net())
        twins.backward()
        for model in twins.models():
            model.double().zero_grad()
        twins.model.stem.to("cpu")
        twins.train(lambda model, rank, step: loss_of(model(batch(rank, step).double())).backward())

    run(body, mode)


def test_an_optimizer_made_before_sharding_is_refused():
    def body():
        model = Net()
        optimizer = make_optimizer(model)
        one_backward(shard_blocks(model), 0, 0)
        with pytest.raises(RuntimeError, match="after fully_shard"):
            optimizer.step()

    run(body)


def test_parameters_that_cannot_be_sharded_are_refused_by_name():
    def body():
        with pytest.raises(ValueError, match=r"0\.weight.*forward"):
            shoal.fully_shard(nn.Sequential(nn.LazyLinear(3)), mesh=cpu_mesh())

        model = Net()
        model.head.weight = nn.Parameter(distribute_tensor(model.head.weight.detach(), cpu_mesh(), [Shard(1)]))
        with pytest.raises(ValueError, match=r"head\.weight.*does not combine"):
            shoal.fully_shard(model, mesh=cpu_mesh())
        assert type(model.stem.weight) is nn.Parameter

        model = shard_blocks(Net())
        model.head.weight = nn.Parameter(torch.zeros(2, WIDTH))
        with pytest.raises(RuntimeError, match=r"head\.weight"):
            model(batch(0))

    run(body)
