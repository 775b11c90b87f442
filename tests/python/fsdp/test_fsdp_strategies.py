"""Strategies, precision and accumulation, each against one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import wrap
from torch.distributed.tensor import Replicate, Shard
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
    hybrid_mesh,
    loss_of,
    make_optimizer,
    one_backward,
    run,
    shard_blocks,
    stock_optimizer,
    when_gathered,
    whole,
)

import shoal


@when_gathered
@pytest.mark.parametrize("size", [1, 4])
def test_resharding_choices(mode, size):
    """There are four units, and each that reshards is gathered twice in a step."""

    def body():
        for choice, gathers in [(None, 7), (True, 8), (False, 4), (1, 4), *[(2, 8), (4, 8)] * (size == 4)]:
            model = Twins(Net(), reshard_after_forward=choice).train(steps=2).model
            assert shoal.statistics(model).all_gathers == 2 * gathers, choice

    run(body, mode, size)


@both_residencies
def test_stock_optimizers(mode):
    def body():
        for options in ({"fused": True}, {"foreach": True, "amsgrad": True}, {"foreach": False}):
            model = Net()
            model.head.bias = nn.Parameter(torch.tensor(0.1))
            twins = Twins(model, optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.01, **options)).train()
            moments = (
                {index: state["exp_avg"] for index, state in optimizer.state_dict()["state"].items()}
                for optimizer in twins.optimizers
            )
            twins.check_shards(*moments)
        Twins(Net(depth=1), optimizer=stock_optimizer).train()

    run(body, mode)


@every_mode
@pytest.mark.parametrize("use_orig_params", [True, False])
def test_hybrid_sharding_with_clipping(mode, use_orig_params):
    def body():
        twins = Twins(Net(), mesh=hybrid_mesh(2), use_orig_params=use_orig_params)
        assert all(p.placements == (Replicate(), Shard(0)) for p in twins.model.parameters())
        for _ in range(3):
            twins.backward()
            norms = [whole(nn.utils.clip_grad_norm_(m.parameters(), 0.1)) for m in twins.models()]
            twins.check(*norms)
            assert norms[0] > 0.1
            twins.step()
        twins.check_weights()

    run(body, mode, 4)


@every_mode
def test_replication_alone_and_inside_a_sharded_model(mode):
    def body():
        Twins(Net(), shoal.replicate, mesh=cpu_mesh()).train()
        for mesh in (cpu_mesh(), hybrid_mesh(2)):

            def shard(model, mesh=mesh):
                shoal.replicate(model.stem, mesh=mesh)
                shard_blocks(model, mesh=mesh)

            twins = Twins(Net(), shard)
            assert twins.model.stem.weight.to_local().shape == (WIDTH, WIDTH)
            twins.backward()
            twins.check(*(whole(nn.utils.clip_grad_norm_(m.parameters(), 0.1)) for m in twins.models()))
            twins.step()
            twins.train()

    run(body, mode, 4)


def test_auto_wrap_policies():
    blocks = {"", "blocks.0", "blocks.1", "blocks.2"}
    cases = [
        ({Block}, blocks),
        (wrap.ModuleWrapPolicy({Block}), blocks),
        (wrap.CustomPolicy(lambda module: isinstance(module, Block) and {"reshard_after_forward": False}), blocks),
        (functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block}), blocks),
        (functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=50), blocks | {"stem"}),
        (lambda module: isinstance(module, (Block, nn.ModuleList)), blocks),
    ]

    def body():
        for policy, expected in cases:
            model = Twins(Net(), shoal.fully_shard, mesh=cpu_mesh(), auto_wrap_policy=policy).train(steps=1).model
            assert {name for name, module in model.named_modules() if isinstance(module, shoal.FSDPModule)} == expected

    run(body)


@every_mode
def test_a_list_of_modules_of_which_some_run_later(mode):
    class Chunked(Net):
        def forward(self, x):
            return self.blocks[2](self.blocks[1](self.blocks[0](self.stem(x))))

    def shard(model):
        shoal.fully_shard([model.blocks[0], model.blocks[1]], mesh=cpu_mesh())
        shoal.fully_shard([model.blocks[2], model.head], mesh=cpu_mesh())
        shoal.fully_shard(model, mesh=cpu_mesh())

    def work(model, rank, step):
        sum(loss_of(model.head(chunk)) for chunk in model(batch(rank, step)).chunk(3)).backward()

    run(lambda: Twins(Chunked(), shard).train(work) and None, mode)


@every_mode
def test_accumulation(mode):
    def accumulate(*setters):
        def work(model, rank, step):
            for micro in range(3):
                for setter in setters if isinstance(model, shoal.FSDPModule) else ():
                    getattr(model, setter)(micro == 2)
                one_backward(model, rank, 10 * step + micro)

        return work

    def body():
        twins = Twins(Net(), mesh=hybrid_mesh(2))
        twins.train(accumulate(), steps=1)
        twins.train(accumulate("set_requires_gradient_sync"), steps=2)
        twins.train(accumulate("set_requires_all_reduce"), steps=2)
        twins.train(accumulate("set_requires_gradient_sync", "set_reshard_after_backward", "set_is_last_backward"))

    run(body, mode, 4)


@every_mode
def test_manual_finalization_reduces_what_was_accumulated(mode):
    def work(model, rank, step):
        sharded = isinstance(model, shoal.FSDPModule)
        if sharded:
            model.set_manual_backward_finalization(True)
            model.set_requires_gradient_sync(False)
            model.set_reshard_after_backward(False)
        for micro in range(2):
            one_backward(model, rank, 10 * step + micro)
        if sharded:
            model.set_requires_gradient_sync(True)
            model.set_reshard_after_backward(True)
            model.finalize_backward(async_op=True).wait()

    run(lambda: Twins(Net()).train(work) and None, mode)


@every_mode
def test_divide_factor(mode):
    def body():
        twins = Twins(Net(), mesh=hybrid_mesh(2))
        for force_sum in (False, True):
            for unit in (*twins.model.blocks, twins.model):
                unit.set_gradient_divide_factor(7)
                unit.set_force_sum_reduction_for_comms(force_sum)
            twins.backward(divisor=7)
            twins.check_gradients()
            twins.step()

    run(body, mode, 4)


@when_gathered
def test_explicit_prefetching(mode):
    def body():
        twins = Twins(Net(), forward_prefetch=False, backward_prefetch=None).train(steps=1)
        blocks = list(twins.model.blocks)
        assert shoal.statistics(twins.model).prefetches == 0
        blocks[0].set_modules_to_forward_prefetch(blocks[1:])
        blocks[2].set_modules_to_backward_prefetch(blocks[1::-1])
        assert shoal.statistics(twins.train(steps=1).model).prefetches == 4

    run(body, mode)


@every_mode
def test_explicit_unsharding(mode):
    def body():
        twins = Twins(Net()).train()
        model, blocks = twins.model, list(twins.model.blocks)
        blocks[1].unshard()
        twins.check(blocks[1].up.weight, twins.reference.blocks[1].up.weight)
        blocks[1].reshard()
        assert blocks[1].up.weight.placements == (Shard(0),)

        for _ in range(2):
            model.unshard(async_op=True)
            twins.train(steps=1)
        model.set_reshard_after_forward(False)
        twins.train()

    run(body, mode)


def test_offloading_changes_nothing_for_a_model_on_the_cpu():
    """The stream tests offload from a device."""

    def body():
        models = [
            Twins(Net(), offload_policy=policy()).train().model
            for policy in (shoal.OffloadPolicy, shoal.CPUOffloadPolicy)
        ]
        assert shoal.statistics(models[0]) == shoal.statistics(models[1])

    run(body)


class Probe(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.full((WIDTH,), 0.5))
        self.seen = []

    def forward(self, x):
        self.seen.append((x.dtype, self.up.weight.dtype, self.gain.dtype))
        return super().forward(x) * self.gain


@every_mode
def test_mixed_precision_is_the_same_during_recomputation(mode):
    class Recomputed(Net):
        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = checkpoint(block, x.float() if self.sharded else x, use_reentrant=False)
            return self.head(x.bfloat16())

    def body():
        policy = shoal.MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
        model = Recomputed(Probe)
        model.sharded = True
        twins = Twins(model, mp_policy=policy, buffer_dtype=torch.bfloat16)
        twins.reference.sharded = False
        for step in range(3):
            output = model(batch(dist.get_rank(), step))
            assert output.dtype == torch.float32
            loss_of(output).backward()
            for rank in range(2):
                low = copy.deepcopy(twins.reference).bfloat16()
                low.zero_grad()
                loss_of(low(batch(rank, step).bfloat16())).backward()
                for p, q in zip(twins.reference.parameters(), low.parameters(), strict=True):
                    p.grad = q.grad.float() / 2 + (p.grad if rank else 0)
            twins.check_gradients()
            twins.step()
        assert model.blocks[0].seen == [(torch.bfloat16,) * 3] * 6

    run(body, mode)


@both_residencies
def test_gradients_are_reduced_in_the_reduce_dtype(mode):
    def body():
        policy = shoal.MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)
        twins = Twins(Net(), mp_policy=policy, tolerance=0.02)
        twins.backward()
        twins.check_gradients()
        assert not torch.allclose(whole(twins.model.stem.weight.grad), twins.reference.stem.weight.grad, 1e-5, 1e-7)

    run(body, mode)


@both_residencies
@pytest.mark.skipif(not hasattr(shoal.MixedPrecisionPolicy, "param_dtype_override_fn"), reason="this torch lacks it")
def test_a_parameter_may_keep_its_dtype(mode):
    class Mixed(Block):
        def forward(self, x):
            assert (self.norm.weight.dtype, self.up.weight.dtype) == (torch.float32, torch.float64)
            return self.down(self.up(self.norm(x.float()).double()))

    def body():
        model = Net(Mixed)
        kept = {p for block in model.blocks for p in block.norm.parameters()}
        policy = shoal.MixedPrecisionPolicy(
            torch.float64, param_dtype_override_fn=lambda p: p.dtype if p in kept else None
        )
        one_backward(shard_blocks(model, mp_policy=policy), 0, 0)

    run(body, mode)


@every_mode
def test_an_overflow_in_one_shard_skips_the_step_everywhere(mode):
    def shard(model):
        options = {"mesh": cpu_mesh(), "mp_policy": shoal.MixedPrecisionPolicy(torch.float16)}
        shoal.replicate(model.stem, **options)
        shard_blocks(model, **options)

    def body():
        twins = Twins(Net(), shard, tolerance=0.01)
        scaler, optimizer = shoal.GradScaler("cpu", init_scale=256), make_optimizer(twins.model)
        for overflow in (False, True, False):
            scaler.scale(loss_of(twins.model(batch(dist.get_rank(), twins.steps)))).backward()
            if overflow and dist.get_rank() == 1:
                twins.model.blocks[1].up.weight.grad.to_local()[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if not overflow:
                twins.reference_backward()
                twins.step()
            twins.check_weights()
        assert scaler.get_scale() == 128

    run(body, mode)


@pytest.mark.parametrize("replicas", [1, 2])
def test_two_hosts(replicas):
    def body():
        twins = Twins(Net(), mesh=hybrid_mesh(replicas)).train()
        assert shoal.statistics(twins.model).shared_units == 4

    run(body, size=4, hosts=[0, 0, 1, 1])
