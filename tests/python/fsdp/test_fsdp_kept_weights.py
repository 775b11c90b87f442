"""Units that keep their weights after a forward hold plain whole parameters, and can be used with no other rank."""

import copy
import gc
import time

import pytest
import torch
import torch.distributed as dist
from program_model import Product
from torch import nn
from torch.distributed import fsdp
from torch.optim.swa_utils import AveragedModel
from twins import (
    Net,
    Twins,
    batch,
    both_residencies,
    cpu_mesh,
    every_mode,
    local,
    loss_of,
    run,
    shard_blocks,
    whole,
)

import shoal
from shoal.fsdp._api import stand_in

with_mirrors = pytest.mark.parametrize("mode", ["shared", "gathered", "mirrored"])
BF16 = shoal.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Body(Net):
    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x


def shard_with(function, model, **options):
    for unit in (*model.blocks, model):
        function(unit, mesh=cpu_mesh(), **options)
    return model


def shard_root(model):
    return shoal.fully_shard(model, mesh=cpu_mesh())


def standing_in(model):
    return stand_in(shoal.fully_shard, model, {"mesh": cpu_mesh()})


def check_beside_fsdp2(outputs):
    expected = list(outputs(lambda model: fsdp.fully_shard(model, mesh=cpu_mesh())))
    torch.testing.assert_close(list(outputs(standing_in)), expected)


@both_residencies
@pytest.mark.parametrize("reshard", [None, False, True])
def test_the_modules_hold_what_fsdp2s_do(mode, reshard):
    def kinds(function):
        model, seen = shard_with(function, Net(depth=1), reshard_after_forward=reshard, mp_policy=BF16), []

        def look():
            seen.append({name: (type(p), p.dtype, p.shape) for name, p in model.named_parameters()})

        loss = loss_of(model(batch(0)))
        look(), loss.backward(), look()
        with torch.no_grad():
            model(batch(0))
        look(), model.state_dict(), look()
        model.set_requires_gradient_sync(False), model.set_reshard_after_backward(False)
        loss_of(model(batch(0))).backward()
        look()
        return seen

    def body():
        assert kinds(shoal.fully_shard) == kinds(fsdp.fully_shard)

    run(body, mode)


@every_mode
def test_a_loss_may_ask_what_the_head_is(mode):
    losses = (
        lambda model, x: loss_of(x @ whole(model.head.weight).T),
        lambda model, x: loss_of(model.head.to(x.device)(x)),
        lambda model, x: loss_of(Product.apply(x, model.head.weight)),
        lambda model, x: loss_of(x) + model.stem.weight.square().mean(),
    )

    def body():
        for loss in losses:
            Twins(Body(depth=1)).train(lambda model, rank, step: loss(model, model(batch(rank, step))).backward(), 2)

    run(body, mode)


@every_mode
def test_a_fused_loss_may_add_to_the_heads_gradient_by_hand_in_every_micro_batch(mode):
    def in_two_parts(weight, addend):
        held = weight.grad
        held += addend / 4
        held.sub_(addend, alpha=-0.75)

    def afresh(weight, addend):
        weight.grad.zero_()
        weight.grad = addend if weight.grad is None else weight.grad + addend

    ways = (
        in_two_parts,
        afresh,
        lambda weight, addend: weight.grad.addmm_(torch.ones(1, 1), addend),
        lambda weight, addend: torch.add(weight.grad, addend, out=weight.grad),
        lambda weight, addend: setattr(weight, "grad", addend + weight.grad),
    )

    def work(model, rank, step, add):
        for micro in range(3):
            hidden, weight = model(batch(rank, 3 * step + micro)), model.head.weight
            detached = hidden.detach().requires_grad_()
            for_hidden, for_weight = torch.autograd.grad(loss_of(detached @ weight.T), (detached, weight))
            if weight.grad is None:
                weight.grad = for_weight
            else:
                add(weight, for_weight)
            hidden.backward(for_hidden)

    def body():
        for add in ways:
            twins = Twins(Body(depth=1))
            work(twins.model, dist.get_rank(), 0, add)
            totals = {}
            for rank in range(dist.get_world_size()):
                twins.reference.zero_grad()
                work(twins.reference, rank, 0, add)
                for parameter in twins.reference.parameters():
                    if parameter.grad is not None:
                        totals[parameter] = totals.get(parameter, 0) + parameter.grad / dist.get_world_size()
            for parameter, total in totals.items():
                parameter.grad = total
            twins.check_gradients()

        twins.model(batch(0))
        for read in (torch.norm, lambda grad: grad.mul_(2), lambda grad: torch.ones(grad.shape) - grad):
            with pytest.raises(RuntimeError, match="is in the shards"):
                read(twins.model.head.weight.grad)

    run(body, mode)


@every_mode
@pytest.mark.parametrize("ending", ["reshard", "backward"])
def test_under_the_switch_a_write_after_unshard_lasts_as_long_as_on_fsdp2(mode, ending):
    def outputs(shard):
        torch.manual_seed(0)
        model = shard(Net(depth=1))
        for _ in range(2):
            model.unshard()
            model.stem.weight.data.mul_(2 + dist.get_rank())
            with torch.no_grad():
                yield model(batch(0))
            if ending == "reshard":
                model.reshard()
            else:
                loss_of(model(batch(0))).backward()
                yield model.stem.weight.grad.full_tensor()
            yield model.stem.weight.full_tensor()
            with torch.no_grad():
                yield model(batch(0))
            model.reshard()

    run(lambda: check_beside_fsdp2(outputs), mode)


@every_mode
def test_under_the_switch_a_rank_may_perturb_weights_that_stay_after_a_backward(mode):
    def outputs(shard):
        torch.manual_seed(0)
        model = shard(Net(depth=1))
        model.set_reshard_after_backward(False)
        model.set_requires_gradient_sync(False)
        loss_of(model(batch(dist.get_rank()))).backward()
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad)
            parameter.grad = None
        model.set_requires_gradient_sync(True)
        loss_of(model(batch(dist.get_rank()))).backward()
        model.reshard()
        for parameter in model.parameters():
            yield parameter.full_tensor(), parameter.grad.full_tensor()

    run(lambda: check_beside_fsdp2(outputs), mode)


@every_mode
def test_under_the_switch_a_gradient_that_a_loss_assigns_joins_the_earlier_micro_batches(mode):
    def outputs(shard):
        torch.manual_seed(0)
        model = shard(Body(depth=1))
        for micro in range(3):
            hidden, weight = model(batch(dist.get_rank(), micro)), model.head.weight
            detached = hidden.detach().requires_grad_()
            for_hidden, weight.grad = torch.autograd.grad(loss_of(detached @ weight.T), (detached, weight))
            hidden.backward(for_hidden)
            yield model.head.weight.grad.full_tensor()

    run(lambda: check_beside_fsdp2(outputs), mode)


@every_mode
@pytest.mark.parametrize("reduces", [False, True])
def test_under_the_switch_a_parameter_that_is_added_later_trains_if_the_program_reduces_it(mode, reduces):
    def outputs(shard):
        torch.manual_seed(0)
        model = shard(Net(depth=1))
        model.head = nn.Linear(model.head.in_features, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        for step in range(2):
            loss_of(model(batch(dist.get_rank(), step))).backward()
            dist.all_reduce(model.head.weight.grad)
            if reduces:
                dist.all_reduce(model.head.bias.grad)
            optimizer.step()
            yield [whole(parameter).clone() for parameter in model.parameters()]

    def refused():
        with pytest.raises(RuntimeError, match=r"head\.bias was added or replaced"):
            next(outputs(standing_in))

    run((lambda: check_beside_fsdp2(outputs)) if reduces else refused, mode)


@every_mode
def test_a_gradient_that_is_assigned_to_a_frozen_weight_is_reduced(mode):
    def body():
        model = Net(depth=1)
        shard_blocks(model)
        model.stem.weight.requires_grad_(False)
        loss = loss_of(model(batch(0)))
        model.stem.weight.grad = torch.full_like(model.stem.weight, dist.get_rank())
        loss.backward()
        assert model.stem.weight.grad.full_tensor().eq((dist.get_world_size() - 1) / 2).all()

    run(body, mode)


@every_mode
def test_shards_may_be_cast_before_a_backward_that_computes_in_a_dtype_of_its_own(mode):
    def body():
        model = Net(depth=1)
        reference = copy.deepcopy(model).double()
        shard_blocks(model, mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=torch.float64))
        loss = loss_of(model(batch(0)))
        model.double()
        loss.backward()
        loss_of(reference(batch(0).double())).backward()
        gradients = [parameter.grad.full_tensor() for parameter in model.parameters()]
        torch.testing.assert_close(gradients, [parameter.grad for parameter in reference.parameters()])

    run(body, mode)


def test_a_cast_of_a_layer_with_a_tied_weight_reaches_the_parameters_that_the_root_keeps():
    def body():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        shoal.fully_shard(model[0])
        shoal.fully_shard(model)
        with torch.no_grad():
            model(torch.ones(4))
        model[1].double()
        model.reshard()
        assert [each.dtype for each in model[1].parameters()] == [torch.float64] * 2

    run(body)


@with_mirrors
def test_ranks_may_take_their_losses_in_different_numbers_of_chunks(mode):
    def work(model, rank, step):
        hidden = model(batch(rank, step))
        detached = hidden.detach().requires_grad_()
        for chunk in detached.chunk(1 + rank):
            loss_of(model.head(chunk)).backward()
        hidden.backward(detached.grad)

    run(lambda: Twins(Body(depth=1)).train(work) and None, mode)


@both_residencies
def test_a_head_is_trained_on_an_evaluation_or_the_step_says_what_is_missing(mode):
    def work(model, rank, step):
        with torch.no_grad():
            hidden = model(batch(rank, step))
        for row in hidden:
            loss_of(model.head(row)).backward()
        getattr(model, "reshard", lambda: None)()

    def detached(model, rank, step):
        loss_of(model.head(model(batch(rank, step)).detach())).backward()

    def body():
        twins = Twins(Body(depth=1)).train(work)
        twins.backward(detached)
        with pytest.raises(RuntimeError, match=r"'head\.weight'.*finalize_backward"):
            twins.optimizers[0].step()
        twins.model.finalize_backward()
        twins.check_gradients()

    run(body, mode)


@both_residencies
def test_a_second_backward_finds_the_weights_that_its_loss_used(mode):
    def work(model, rank, step):
        losses = [loss_of(model.head(model(batch(rank, step + extra)))) for extra in (0, 7)]
        for loss in losses:
            loss.backward()

    run(lambda: Twins(Body(depth=1)).train(work) and None, mode)


def all_unsharded(model):
    shard_blocks(model).set_reshard_after_forward(False)
    for unit in (model, *model.blocks):
        unit.unshard()


def with_a_replica(model):
    shoal.replicate(model.blocks[0], mesh=cpu_mesh())
    shard_root(model)


@with_mirrors
@pytest.mark.parametrize("gradients", [False, True])
def test_ranks_evaluate_unequal_numbers_of_batches(mode, gradients):
    def body():
        for shard in (shard_root, with_a_replica, lambda model: shard_blocks(model, reshard_after_forward=False)):
            twins = Twins(Net(depth=2), shard)
            for _ in range(2):
                with torch.set_grad_enabled(gradients):
                    for step in range(1 + 2 * dist.get_rank()):
                        twins.check(*(model(batch(5, step)) for model in twins.models()))
                        next(twins.model.parameters())
                dist.barrier()
                twins.train(steps=1)
        twins = Twins(Net(depth=2), all_unsharded)
        with torch.set_grad_enabled(gradients):
            for step in range(dist.get_rank()):
                twins.check(*(model(batch(5, step)) for model in twins.models()))
        dist.barrier()

    run(body, mode, 3)


@with_mirrors
def test_ranks_accumulate_unequal_numbers_of_batches_on_weights_that_stay(mode):
    def work(model, rank, step):
        count = 2 + 2 * rank
        for index in range(count):
            if isinstance(model, shoal.FSDPModule):
                model.set_requires_gradient_sync(index == count - 1)
                model.set_reshard_after_backward(index == count - 1)
            loss_of(model(batch(rank, 10 * step + index))).backward()

    run(lambda: Twins(Net(depth=2), reshard_after_forward=False).train(work) and None, mode)


@pytest.mark.parametrize("write", ["by hand", "optimizer"])
def test_a_rank_that_has_finished_does_not_change_the_weights_under_a_slower_one(write):
    def body():
        twins = Twins(Net(depth=1), shard_root)
        twins.backward()
        shards = list(twins.model.parameters())
        with torch.no_grad():
            twins.model(batch(0))
            if dist.get_rank() == 1:
                time.sleep(0.3)
                twins.check(*(model(batch(1)) for model in twins.models()))
            if write == "optimizer":
                twins.step()
            else:
                twins.model.reshard()
                for each in (*map(local, shards), *twins.reference.parameters()):
                    each.mul_(0.5)
            twins.check(*(model(batch(2)) for model in twins.models()))
        twins.check_weights()

    run(body)


@with_mirrors
def test_kept_weights_follow_a_write_to_a_shard_that_only_one_rank_has(mode):
    def body():
        twins = Twins(Net(depth=1), shard_root)
        for aliases_of in (lambda each: each.data, local):
            twins.model.reshard()
            aliases = [aliases_of(model.head.weight) for model in twins.models()]
            with torch.no_grad():
                for _ in range(2):
                    twins.check(*(model(batch(0)) for model in twins.models()))
                    for alias in aliases:
                        alias.mul_(0.5)

    run(body, mode)


@with_mirrors
@pytest.mark.parametrize("flat", [False, True])
def test_a_write_to_kept_weights_reaches_the_shards_once(mode, flat):
    def body():
        twins = Twins(Net(depth=1), use_orig_params=not flat)
        for finish in (lambda: None, twins.model.reshard, twins.model.state_dict):
            for model in twins.models():
                model(batch(0))
                model.stem.weight.data.mul_(0.5)
                nn.init.constant_(model.head.bias, 0.25)
            finish()
            twins.train(steps=1)

    run(body, mode, 3)


@with_mirrors
@pytest.mark.parametrize("reshard", [None, False])
def test_an_edit_that_is_undone_may_be_each_ranks_own(mode, reshard):
    def body():
        for policy in (shoal.MixedPrecisionPolicy(), shoal.MixedPrecisionPolicy(torch.float64)):
            twins = Twins(Net(depth=1), reshard_after_forward=reshard, mp_policy=policy)
            outputs = []
            with torch.no_grad():
                for model in twins.models():
                    model(batch(0))
                    before = model.stem.weight.clone()
                    model.stem.weight.mul_(2 + dist.get_rank())
                    outputs.append([model(batch(step)).float() for step in range(2)])
                    model.stem.weight.copy_(before)
            twins.check(*outputs)
            twins.train(steps=1)

    run(body, mode)


@with_mirrors
@pytest.mark.parametrize("size", [1, 3])
def test_the_data_of_a_kept_weight_may_be_swapped_or_assigned_for_good(mode, size):
    def body():
        twins, seen = Twins(Net(depth=1)).train(steps=1), []
        for model in twins.models():
            earlier = model.state_dict()["stem.weight"]
            with torch.no_grad():
                model(batch(0))
                weight, old = model.stem.weight, model.stem.weight.data
                weight.data = batch(dist.get_rank(), 5, old.shape).T
                swapped = model(batch(1))
                weight.data = old
                restored = model(batch(1))
                weight.data = 2 * old
                seen.append([swapped, restored, model(batch(1)), old, earlier])
        twins.train(steps=1)
        twins.check([whole(each) for each in seen[0]], seen[1])

    run(body, mode, size)


@both_residencies
def test_a_forward_that_only_some_ranks_make_does_not_set_the_order_of_prefetches(mode):
    def body():
        twins = Twins(Net(depth=2), reshard_after_forward=False)
        units = [twins.model, *twins.model.blocks]
        for unit in units:
            unit.unshard()
        with torch.no_grad():
            for step in range(dist.get_rank()):
                twins.model(batch(step))
        for unit in units:
            unit.reshard()
        twins.model.blocks[0].up.register_forward_pre_hook(lambda *_: dist.barrier())
        twins.train()

    run(body, mode)


@both_residencies
def test_a_penalty_may_come_before_the_forward(mode):
    def work(model, rank, step):
        with torch.no_grad():
            model(batch(0))
        penalty = model.stem.weight.square().sum()
        (loss_of(model(batch(rank, step))) + penalty).backward()

    run(lambda: Twins(Net(depth=1)).train(work) and None, mode)


@both_residencies
def test_a_write_that_cannot_reach_the_shards_is_refused_and_changes_nothing(mode):
    def assign(weight):
        weight.data = weight.data.double()

    def body():
        wide = shoal.MixedPrecisionPolicy(torch.float64)
        for policy, write in ((wide, lambda weight: weight.data.mul_(2)), (shoal.MixedPrecisionPolicy(), assign)):
            twins = Twins(Net(depth=1), mp_policy=policy)
            twins.model(batch(0))
            write(twins.model.stem.weight)
            with pytest.raises(RuntimeError, match=r"'stem\.weight'.*reshard\(\)"):
                twins.model.reshard()
            twins.train(steps=1)

    run(body, mode)


@both_residencies
def test_a_shard_that_is_assigned_to_a_kept_parameter_becomes_its_shard(mode):
    def body():
        twins = Twins(Net(depth=1))
        for model in twins.models():
            halved = model.stem.weight.detach() / 2
            model(batch(0))
            model.stem.weight.data = halved
        twins.train(steps=1)

    run(body, mode)


@both_residencies
def test_a_step_after_an_evaluation_gives_an_average_its_shards_back(mode):
    def body():
        twins = Twins(Net(depth=1))
        averages = [AveragedModel(model) for model in twins.models()]
        for _ in range(2):
            twins.backward()
            with torch.no_grad():
                for model in (*twins.models(), *averages):
                    model(batch(0))
            assert type(twins.model.head.weight) is nn.Parameter
            twins.step()
            for average, model in zip(averages, twins.models()):
                average.update_parameters(model)
        twins.check(*(average(batch(3)) for average in averages))

    run(body, mode)


@both_residencies
def test_an_optimizer_that_is_made_after_a_forward_trains_the_shards(mode):
    def shard_and_run(model):
        shard_blocks(model)(batch(0))

    run(lambda: Twins(Net(depth=1), shard_and_run).train() and None, mode)


@both_residencies
def test_one_rank_may_look_at_the_state_dict_between_forward_and_backward(mode):
    def work(model, rank, step):
        loss = loss_of(model(batch(rank, step)))
        if rank == 0:
            model.state_dict()
        loss.backward()

    run(lambda: Twins(Net(depth=1)).train(work) and None, mode)


@both_residencies
def test_another_models_backward_leaves_kept_weights_alone(mode):
    def body():
        teacher, student = shard_blocks(Body(depth=1)), nn.Linear(7, 7)
        for keep in (lambda: teacher(batch(0)), teacher.unshard):
            with torch.no_grad():
                keep()
            if dist.get_rank() == 0:
                student(batch(0)).sum().backward()
            assert type(teacher.head.weight) is nn.Parameter
            dist.barrier()

    run(body, mode)


@both_residencies
def test_a_module_that_outlives_its_model_has_the_kept_weights(mode):
    def body():
        twins = Twins(Net(depth=1))
        twins.model(batch(0))
        stem, expected = twins.model.stem, twins.reference.stem
        del twins
        gc.collect()
        assert torch.equal(stem(batch(0)), expected(batch(0)))

    run(body, mode)
