"""Backwards that differ between ranks, and gradients that do not come the usual way."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import (
    WIDTH,
    Net,
    Twins,
    batch,
    both_residencies,
    cpu_mesh,
    factor_every_matrix,
    hybrid_mesh,
    loss_of,
    run,
    shard_blocks,
    whole,
)

import shoal

everywhere = pytest.mark.parametrize("mode", ["shared", "gathered", "mirrored", "gloo"])
BF16 = shoal.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@everywhere
@pytest.mark.parametrize("built", ["in order", "in reverse"])
def test_ranks_run_different_ops_around_two_roots(mode, built):
    def shard(pair):
        for each in pair if built == "in order" else reversed(pair):
            shard_blocks(each)(batch(0))

    def work(pair, rank, step):
        x = batch(rank, step).requires_grad_()
        x = pair[0](x.tanh() if rank != step else x).expand(-1, WIDTH)
        x = pair[1](x.sin() * 2 if rank == step else x)
        (x if rank else x.exp()).backward(torch.ones_like(x))

    run(lambda: Twins(nn.ModuleList([Net(depth=2), Net(depth=1)]), shard).train(work) and None, mode)


class Recomputes(Net):
    def forward(self, x, chosen=(), reentrant=True):
        x = self.stem(x)
        for index, block in enumerate(self.blocks):
            x = checkpoint(block, x, use_reentrant=reentrant) if index in chosen else block(x)
        return self.head(x)


@everywhere
@pytest.mark.parametrize("reentrant", [True, False])
def test_each_rank_recomputes_other_blocks(mode, reentrant):
    def work(model, rank, step):
        chosen = [(), (0, 1, 2), (1,), (0, 2)][(rank + step) % 4]
        loss_of(model(batch(rank, step), chosen, reentrant)).backward()

    def whole_model(model, rank, step):
        x = batch(rank, step).requires_grad_()
        loss_of(checkpoint(model, x, use_reentrant=True) if rank == step else model(x)).backward()

    def body():
        factor_every_matrix()
        for reshard in (None, False):
            Twins(Recomputes(), reshard_after_forward=reshard).train(work, steps=4)
        Twins(Net(depth=1), shoal.fully_shard).train(whole_model)

    run(body, mode)


class InFloat(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, is_wide):
        ctx.save_for_backward(x)
        ctx.dtype = torch.float32 if is_wide else x.dtype
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        return None, weight_gradient(gradient, *ctx.saved_tensors, ctx.dtype), None


def weight_gradient(gradient, x, dtype):
    return (gradient.float().T @ x.float()).to(dtype)


class Wide(nn.Linear):
    def forward(self, x, is_wide):
        return InFloat.apply(x, self.weight, is_wide) + self.bias


@everywhere
@pytest.mark.parametrize("accumulates", [False, True])
def test_a_float32_gradient_of_a_bf16_weight_is_not_rounded(mode, accumulates):
    def body():
        layer = shoal.fully_shard(Wide(WIDTH, WIDTH), mesh=cpu_mesh(), mp_policy=BF16)
        # The first such gradient comes late, and on one rank only.
        for step, wide_ranks in enumerate([(), (1,), (0, 1), ()]):
            parts = range(2 * step, 2 * step + 1 + accumulates)
            for part in parts:
                layer.set_requires_gradient_sync(part == parts[-1])
                rank = dist.get_rank()
                layer(batch(rank, part), rank in wide_ranks).backward(batch(rank + 9, part).bfloat16())
            expected = sum(
                weight_gradient(
                    batch(rank + 9, part).bfloat16(),
                    batch(rank, part).bfloat16(),
                    torch.float32 if rank in wide_ranks else torch.bfloat16,
                ).float()
                for part in parts
                for rank in range(2)
            )
            torch.testing.assert_close(whole(layer.weight.grad), expected / 2, rtol=1e-6, atol=1e-6)
            layer.zero_grad()

    run(body, mode)


def test_a_narrow_reduction_rounds_its_result():
    def body():
        model = shard_blocks(Net(depth=1), mp_policy=shoal.MixedPrecisionPolicy(reduce_dtype=torch.bfloat16))
        loss_of(model(batch(dist.get_rank()))).backward()
        gradient = whole(model.stem.weight.grad)
        assert gradient.any() and torch.equal(gradient, gradient.bfloat16().float())

    run(body)


class Postponed(torch.autograd.Function):
    """Leaves the weight's gradient for after the backward, as zero-bubble schedules do."""

    @staticmethod
    def forward(ctx, x, weight, later):
        ctx.save_for_backward(x)
        ctx.weight, ctx.later = weight, later
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        ctx.later.append((ctx.weight, gradient.T @ ctx.saved_tensors[0].detach()))
        return gradient @ ctx.weight, None, None


@everywhere
@pytest.mark.parametrize("reshard", [False, True])
def test_gradients_are_assigned_before_finalize_backward(mode, reshard):
    later = []

    class Postpones(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, WIDTH)

        def forward(self, x):
            return Postponed.apply(x, self.weight, later) + self.bias

    def work(model, rank, step):
        if is_sharded := isinstance(model, shoal.FSDPModule):
            model.set_manual_backward_finalization(True)
            model.set_requires_gradient_sync(False), model.set_reshard_after_backward(reshard)
        for part in range(2):
            loss_of(model(batch(rank, 2 * step + part))).backward()
            while later:
                weight, gradient = later.pop()
                weight.grad = gradient if weight.grad is None else weight.grad + gradient
        if is_sharded:
            model.set_requires_gradient_sync(True), model.set_reshard_after_backward(True)
            model.finalize_backward()

    run(lambda: Twins(Net(Postpones, depth=2)).train(work) and None, mode)


def set_each_to_none(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = None


CLEARINGS = (
    lambda model, optimizer: optimizer.zero_grad(),
    lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    lambda model, optimizer: model.zero_grad(set_to_none=False),
    lambda model, optimizer: nn.Sequential(model).zero_grad(),
    set_each_to_none,
)


@both_residencies
@pytest.mark.parametrize(
    "options", [{}, {"use_orig_params": False}, {"mp_policy": BF16}], ids=["plain", "flat", "bf16"]
)
def test_any_way_of_clearing_gradients_drops_those_that_wait_for_a_sync(mode, options):
    def body():
        twins = Twins(Net(depth=1), tolerance=3e-2 if "mp_policy" in options else 2e-5, **options)
        for clear in CLEARINGS:
            for reshard in (True, False):
                twins.model.set_requires_gradient_sync(False), twins.model.set_reshard_after_backward(reshard)
                # A bad batch, which only the rank that has it skips.
                loss_of(twins.model(batch(0))).mul(torch.nan if dist.get_rank() else 0).backward()
                if dist.get_rank():
                    clear(twins.model, twins.optimizers[0])
                twins.model.set_requires_gradient_sync(True)
                twins.train(steps=1)

    run(body, mode)


@both_residencies
@pytest.mark.parametrize("zero", [torch._foreach_zero_, lambda gradients: [each.data.zero_() for each in gradients]])
def test_zeroing_gradients_by_hand_drops_those_that_wait_for_a_sync(mode, zero):
    def body():
        twins = Twins(Net(depth=1))
        loss_of(twins.model(batch(0))).backward()
        twins.model.set_requires_gradient_sync(False)
        loss_of(twins.model(batch(0))).mul(torch.nan).backward()
        zero([parameter.grad for parameter in twins.model.parameters()])
        twins.model.set_requires_gradient_sync(True)
        twins.train(steps=1)

    run(body, mode)


@both_residencies
def test_a_step_that_would_miss_unsynced_gradients_is_refused(mode):
    def body():
        twins = Twins(Net(depth=1))
        twins.model.set_requires_gradient_sync(False)
        twins.backward()
        with pytest.raises(RuntimeError, match=r"'stem\.weight' never reached its shard.*finalize_backward"):
            twins.optimizers[0].step()
        twins.model.set_requires_gradient_sync(True)
        twins.model.finalize_backward()
        twins.step()
        twins.check_weights()

    run(body, mode)


def test_clearing_gradients_drops_those_that_wait_for_the_replicas():
    def body():
        twins = Twins(Net(depth=1), mesh=hybrid_mesh(2))
        twins.model.set_requires_all_reduce(False)
        loss_of(twins.model(batch(0))).mul(torch.nan).backward()
        twins.optimizers[0].zero_grad()
        twins.model.set_requires_all_reduce(True)
        twins.train(steps=1)

    run(body, size=4)


def fail(_gradient):
    raise ArithmeticError


@both_residencies
def test_accumulated_gradients_outlast_a_failure_or_the_next_backward_says_that_they_did_not(mode):
    def work(model, rank, step):
        sync = getattr(model, "set_requires_gradient_sync", lambda _: None)
        sync(False)
        loss_of(model(batch(rank, step))).backward()
        with pytest.raises(RuntimeError, match="shape"):
            model(torch.ones(2, 2))
        (loss := loss_of(model(batch(rank))) * 1).grad_fn.next_functions[0][0].register_prehook(fail)
        with pytest.raises(ArithmeticError):
            loss.backward()
        sync(True)
        loss_of(model(batch(rank, step + 50))).backward()

    def body():
        twins = Twins(Net(depth=2)).train(work)
        model = twins.model
        model.set_requires_gradient_sync(False)
        loss_of(model(batch(0))).backward()
        model.set_requires_gradient_sync(True)
        (x := batch(0).requires_grad_()).register_hook(fail)
        with pytest.raises(ArithmeticError):
            loss_of(model(x)).backward()
        with pytest.raises(RuntimeError, match=r"incomplete\. Call zero_grad"):
            loss_of(model(batch(0))).backward()
        twins.optimizers[0].zero_grad()
        twins.train(steps=1)

    run(body, mode)
