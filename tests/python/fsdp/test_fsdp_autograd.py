"""The ways in which a training loop enters forward and backward."""

import collections
import dataclasses
import functools
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from twins import (
    WIDTH,
    Block,
    Net,
    Twins,
    batch,
    both_residencies,
    cpu_mesh,
    every_mode,
    loss_of,
    one_backward,
    run,
    shard_blocks,
    whole,
)

import shoal


@every_mode
def test_a_view_that_the_caller_edits_in_place(mode):
    class View(Block):
        def forward(self, x):
            return super().forward(x).view(-1).view(x.shape)

    class Editor(Net):
        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                y = block(x)
                y += x
                x = y
            return self.head(x)

    run(lambda: Twins(Editor(View)).train() and None, mode)


@every_mode
def test_units_that_edit_or_return_their_input_or_return_a_weight(mode):
    class InPlace(Block):
        def forward(self, x):
            return super().forward(x.mul_(0.5))

    class Identity(Block):
        def forward(self, x):
            return x

    class Weight(Block):
        def forward(self, _x):
            return self.down.weight.t()[:3]

    class Constant(Block):
        def forward(self, _x):
            return self.down.bias

    class Sum(Net):
        def forward(self, x):
            x = self.stem(x)
            return self.head(x * self.blocks[0](x) * self.blocks[1](x))

    def body():
        for model in (Net(InPlace), Net(Identity), Sum(Weight), Sum(Constant)):
            Twins(model).train()

    run(body, mode)


@every_mode
def test_losses_that_use_weights_outside_the_model(mode):
    class Headless(Net):
        def forward(self, x):
            return self.blocks[0](self.stem(x)), self.head.weight.t()

    def penalty(model):
        return whole(model.stem.weight.square().sum())

    def work(model, rank, step):
        # A shard's own gradient is not averaged, and each rank of the reference adds the same.
        before = penalty(model)
        hidden, weight = model(batch(rank, step))
        (before + loss_of(hidden @ weight) + (penalty(model) if step else 0)).backward()

    run(lambda: Twins(Headless(depth=1)).train(work) and None, mode)


@every_mode
def test_backward_through_tensors_that_were_not_returned(mode):
    class Stashing(Block):
        def forward(self, x):
            y = super().forward(x)
            self.penalty = self.up(y).square().mean()
            return y

    def with_penalty(model, rank, step):
        (loss_of(model(batch(rank, step))) + sum(block.penalty for block in model.blocks)).backward()

    def only_penalty(model, rank, step):
        model(batch(rank, step))
        model.blocks[1].penalty.backward()

    run(lambda: Twins(Net(Stashing)).train(with_penalty).train(only_penalty) and None, mode)


@dataclasses.dataclass(frozen=True)
class Record:
    hidden: torch.Tensor
    note: str = "kept"


Pair = collections.namedtuple("Pair", ["hidden", "other"])


class Opaque:
    def __init__(self, hidden):
        self.hidden, self.cycle = hidden, self


@every_mode
@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_arguments_and_outputs_keep_their_containers(mode, dtype):
    class Boxed(Block):
        def forward(self, record, *, log):
            assert type(record) is Record
            log.append("ran")
            hidden = super().forward(record.hidden)
            return collections.OrderedDict(pair=Pair([Record(hidden)], None), opaque=Opaque(hidden * 2))

    class Unboxing(Net):
        def forward(self, x):
            x, log = self.stem(x), []
            for block in self.blocks:
                out = block(Record(x), log=log)
                assert (type(out), type(out["pair"]), type(out["pair"].hidden)) == (collections.OrderedDict, Pair, list)
                x = out["pair"].hidden[0].hidden + out["opaque"].hidden.to(x.dtype)
            assert log == ["ran"] * len(self.blocks)
            return Record(self.head(x))

    def work(model, rank, step):
        loss_of(model(batch(rank, step)).hidden).backward()

    def body():
        policy = shoal.MixedPrecisionPolicy(param_dtype=dtype, output_dtype=dtype)
        Twins(Unboxing(Boxed, depth=2), mp_policy=policy, tolerance=1e-3).train(work, steps=2)

    run(body, mode)


def two_forwards_then_two_backwards(model, rank, step):
    losses = [loss_of(model(batch(rank, step + 10 * i))) for i in range(2)]
    for loss in losses:
        loss.backward()


def two_forwards_in_one_loss(model, rank, step):
    (model(batch(rank, step)) * model(batch(rank, step + 10))).mean().backward()


def retained_graph(model, rank, step):
    output = model(batch(rank, step))
    loss_of(output).backward(retain_graph=True)
    output.mean().backward()


def abandoned_forward(model, rank, step):
    model(batch(rank, step + 10))
    one_backward(model, rank, step)


def gradient_of_the_input_first(model, rank, step):
    x = batch(rank, step).requires_grad_()
    (direction,) = torch.autograd.grad(loss_of(model(x)), x)
    loss_of(model(x.detach() + direction)).backward()


def gradient_penalty(model, rank, step):
    x = batch(rank, step).requires_grad_()
    output = model(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    (loss_of(output) + slope.square().mean()).backward()


def one_unit_alone(model, rank, step):
    loss_of(model.blocks[1](batch(rank, step))).backward()


def autocast(model, rank, step):
    with torch.autocast("cpu"):
        loss = loss_of(model(batch(rank, step)))
    loss.backward()


LOOPS = (
    two_forwards_then_two_backwards,
    two_forwards_in_one_loss,
    retained_graph,
    abandoned_forward,
    gradient_of_the_input_first,
    gradient_penalty,
    one_unit_alone,
    autocast,
)


@every_mode
@pytest.mark.parametrize("work", LOOPS)
def test_training_loops(mode, work):
    run(lambda: Twins(Net()).train(work, steps=2).train(steps=1).train(work, steps=1) and None, mode)


@every_mode
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation(mode, reentrant):
    recompute = functools.partial(checkpoint, use_reentrant=reentrant)

    class Around(Net):
        def forward(self, x):
            x = recompute(self.blocks[0], self.stem(x))
            return self.head(recompute(lambda x: self.blocks[2](self.blocks[1](x)), x))

    class Inside(Block):
        def forward(self, x):
            return recompute(super().forward, x)

    def body():
        for model in (Around(), Net(Inside), Around(Inside), Net(lambda: checkpoint_wrapper(Block()))):
            Twins(model).train(steps=2).train(two_forwards_in_one_loss, steps=1)

    run(body, mode)


@every_mode
def test_evaluation_at_any_point_in_any_grad_mode(mode):
    def body():
        for grad_mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
            twins = Twins(Net())

            def evaluate(twins=twins, grad_mode=grad_mode):
                with grad_mode():
                    twins.check(twins.model(batch(9)), twins.reference(batch(9)))

            for step in range(2):
                evaluate()
                loss = loss_of(twins.model(batch(dist.get_rank(), step)))
                evaluate()
                loss.backward()
                evaluate()
                twins.reference_backward()
                twins.step()
            twins.check_weights()

    run(body, mode)


class Failing(Block):
    forward_error = backward_error = None

    def forward(self, x):
        def fail(_gradient):
            raise self.backward_error

        hidden = self.up(self.norm(x))
        if self.forward_error:
            raise self.forward_error
        if self.backward_error:
            hidden.register_hook(fail)
        return x + self.down(hidden)


@every_mode
@pytest.mark.parametrize("place", ["forward_error", "backward_error"])
def test_the_step_after_an_exception_is_correct(mode, place):
    def body():
        twins = Twins(Net(Failing))
        for error in (ArithmeticError, KeyboardInterrupt):
            twins.model.set_requires_gradient_sync(False)
            one_backward(twins.model, dist.get_rank(), 9)
            twins.model.set_requires_gradient_sync(True)
            setattr(twins.model.blocks[1], place, error)
            with pytest.raises(error):
                one_backward(twins.model, dist.get_rank(), 0)
            setattr(twins.model.blocks[1], place, None)
            assert all(isinstance(p, DTensor) for p in twins.model.parameters())
            twins.model.zero_grad()
            twins.train(steps=2)

    run(body, mode)


@every_mode
def test_each_rank_uses_another_expert(mode):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts, self.choice = nn.ModuleList(Block() for _ in range(4)), 0

        def forward(self, x):
            return self.experts[self.choice](x)

    def work(model, rank, step):
        for block in model.blocks:
            block.choice = (rank + step) % 4
        one_backward(model, rank, step)

    run(lambda: Twins(Net(Experts, depth=2)).train(work) and None, mode, 3)


@every_mode
def test_ranks_that_run_different_units_get_an_error_naming_them(mode):
    class Routed(Net):
        def forward(self, x, rank):
            return self.head(self.blocks[rank](self.stem(x)))

    def body():
        twins = Twins(Routed(depth=2))
        with pytest.raises(RuntimeError) as caught:
            twins.train(lambda model, rank, step: loss_of(model(batch(rank, step), rank)).backward())
        return str(caught.value)

    for message in run(body, mode):
        assert all(part in message for part in ("blocks.0", "blocks.1", "rank 0", "rank 1"))


@every_mode
def test_units_whose_order_changes_between_steps(mode):
    class Shuffled(Net):
        def forward(self, x, order):
            x = self.stem(x)
            for index in order:
                x = self.blocks[index](x)
            return self.head(x)

    orders = [(0, 1, 2), (0, 1, 2), (2, 0), (1,), (1, 1, 0, 2), ()]

    def work(model, rank, step):
        loss_of(model(batch(rank, step), orders[step])).backward()

    run(lambda: Twins(Shuffled()).train(work, len(orders)) and None, mode)


@every_mode
def test_one_slow_rank(mode):
    def body():
        twins = Twins(Net())
        for step in range(8):
            delays = [0.03 * (dist.get_rank() == step % 2 and place == step // 2) for place in range(4)]
            time.sleep(delays[0])
            loss = loss_of(twins.model(batch(dist.get_rank(), step)))
            time.sleep(delays[1])
            loss.register_hook(lambda _, delay=delays[2]: time.sleep(delay))
            loss.backward()
            twins.reference_backward()
            time.sleep(delays[3])
            twins.step()
        twins.check_weights()

    run(body, mode)


@both_residencies
def test_forward_hooks_see_whole_weights(mode):
    def body():
        model, seen = Net(), []
        block = model.blocks[0]
        block.register_forward_pre_hook(lambda module, _: seen.append(module.up.weight.clone()))
        expected = block.up.weight.detach().clone()
        shard_blocks(model)
        block.register_forward_hook(lambda module, *_: seen.append(module.up.weight.clone()))
        one_backward(model, 0, 0)
        torch.testing.assert_close(seen, [expected, expected])

    run(body, mode)


@every_mode
def test_registered_forward_methods(mode):
    class Encoder(Net):
        def encode(self, x):
            return self.blocks[0](self.stem(x))

    def body():
        for register in (shoal.register_fsdp_forward_method, torch.distributed.fsdp.register_fsdp_forward_method):
            twins = Twins(Encoder())
            register(twins.model, "encode")
            register(twins.reference, "encode")
            twins.train(lambda model, rank, step: loss_of(model.encode(batch(rank, step))).backward())

    run(body, mode)


@every_mode
def test_two_models_in_one_graph_and_units_without_a_root(mode):
    def body():
        pair = nn.Sequential(Net(), nn.Linear(1, WIDTH), Net())
        Twins(
            pair, lambda m: [shard_blocks(m[0]), shoal.fully_shard(m[1], mesh=cpu_mesh()), shard_blocks(m[2])]
        ).train()

    run(body, mode)


def test_compiled_blocks():
    def shard_both_ways(model):
        for block, shared in zip(model.blocks, (None, False), strict=True):
            shoal.fully_shard(block, mesh=cpu_mesh(), shared_weights=shared)
        shoal.fully_shard(model, mesh=cpu_mesh())

    def compile_in_place(model):
        shard_both_ways(model)
        for block in model.blocks:
            block.compile(backend="aot_eager", fullgraph=True)

    def compile_then_shard(model):
        for index, block in enumerate(model.blocks):
            model.blocks[index] = torch.compile(block, backend="aot_eager", fullgraph=True)
        shard_both_ways(model)

    def shard_then_compile(model):
        shard_both_ways(model)
        for index, block in enumerate(model.blocks):
            model.blocks[index] = torch.compile(block, backend="aot_eager")

    def body():
        for shard in (compile_in_place, compile_then_shard, shard_then_compile):
            twins = Twins(Net(depth=2), shard)
            for _ in range(2):
                twins.backward()
                twins.step()
            twins.check_shards(*(dict(enumerate(model.parameters())) for model in twins.models()))

    run(body)


def test_a_compiled_backward_traces_none_of_the_engines_callbacks():
    def body():
        twins = Twins(Net(depth=1))
        compiled = torch.compile(lambda model, x: loss_of(model(x)).backward(), backend="eager")
        for _ in range(2):
            twins.model.zero_grad()
            compiled(twins.model, batch(dist.get_rank()))
        twins.reference_backward()
        twins.check_gradients()
        codes = filter(None, (seen() for seen in torch._dynamo.convert_frame.input_codes.seen))
        passed_over = {"__call__", "run_forward", "run_backward"}  # The user's code runs inside these.
        assert {code.co_name for code in codes if "/shoal/fsdp/" in code.co_filename} <= passed_over

    run(body)
