"""What units share, custom communication, counters, and the refusal of what cannot be honoured."""

import inspect
import pickle
import re
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp as fsdp2
from torch import nn
from torch.distributed.tensor import Shard
from twins import (
    WIDTH,
    Net,
    Twins,
    batch,
    cpu_mesh,
    every_mode,
    hybrid_mesh,
    one_backward,
    run,
    shard_blocks,
    when_gathered,
)

import shoal


def shard_each(model, settings):
    for block, options in zip(model.blocks, settings, strict=True):
        shoal.fully_shard(block, mesh=cpu_mesh(), **options)
    return shoal.fully_shard(model, mesh=cpu_mesh())


@pytest.mark.parametrize("setting", ["limit_all_gathers", "use_orig_params"])
def test_settings_that_must_be_equal_across_units(setting):
    def body():
        model = shard_each(Net(), [{}, {setting: False}, {}])
        for _ in range(2):
            with pytest.raises(ValueError, match=setting) as error:
                model(batch(0))
            assert "blocks.1" in str(error.value)
        Twins(Net(), **{setting: False}).train()

    run(body)


@when_gathered
def test_prefetch_settings_may_differ(mode):
    settings = [
        {"forward_prefetch": True, "backward_prefetch": None},
        {"forward_prefetch": False, "backward_prefetch": "post"},
        {"forward_prefetch": True, "backward_prefetch": "pre"},
    ]

    def prefetches(settings):
        return shoal.statistics(Twins(Net(), shard_each, settings=settings).train().model).prefetches

    def body():
        assert prefetches([settings[2]] * 3) > prefetches(settings) > 0

    run(body, mode)


def test_without_orig_params_the_optimizer_sees_one_flat_shard_per_unit():
    def body():
        model = Twins(Net(), use_orig_params=False).train().model
        assert [p.dim() for p in model.parameters()] == [1] * 4

    run(body, size=3)


class Recording:
    def __init__(self):
        self.buffers, self.calls = [], 0

    def allocate(self, size, *, dtype, device):
        self.buffers.append(torch.empty(size, dtype=dtype, device=device))
        return self.buffers[-1]

    def record(self, tensor):
        assert tensor.untyped_storage().data_ptr() in [buffer.data_ptr() for buffer in self.buffers]
        self.calls += 1


class MyGather(Recording):
    def __call__(self, output_tensor, input_tensor, group, async_op=False):
        self.record(output_tensor)
        return dist.all_gather(list(output_tensor.chunk(group.size())), input_tensor.clone(), group, async_op)


class MyScatter(Recording):
    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        self.record(input_tensor)
        return dist.reduce_scatter(output_tensor, list(input_tensor.chunk(group.size())), op, group, async_op)


@every_mode
@pytest.mark.parametrize("steps_before", [0, 1])
def test_custom_collectives_are_called(mode, steps_before):
    def body():
        twins = Twins(Net()).train(steps=steps_before)
        gather, scatter = MyGather(), MyScatter()
        twins.model.blocks[1].set_custom_all_gather(gather)
        twins.model.blocks[1].set_custom_reduce_scatter(scatter)
        twins.train(steps=3)
        assert (gather.calls, scatter.calls) == (6, 3)

    run(body, mode, 3)


CUSTOM = [("set_custom_all_gather", MyGather), ("set_custom_reduce_scatter", MyScatter)]


@pytest.mark.parametrize("mode", ["shared", "gathered"])
@pytest.mark.parametrize(("setter", "kind"), CUSTOM)
def test_a_custom_collective_may_follow_the_groups_allocator_but_not_precede_it(mode, setter, kind):
    def body():
        twins, custom = Twins(Net()), kind()
        unit = twins.model.blocks[0]
        unit.set_allocate_memory_from_process_group_for_comm(True)
        twins.train(steps=1)
        getattr(unit, setter)(custom)
        for enable in (True, False):
            with pytest.raises(ValueError, match=kind.__name__):
                unit.set_allocate_memory_from_process_group_for_comm(enable)
        twins.train(steps=1)
        assert custom.calls > 0

    run(body, mode)


def test_a_collective_is_custom_because_it_was_set_whatever_its_class():
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

    def body():
        twins = Twins(Net())
        twins.model.set_custom_all_gather(DefaultAllGather())
        with pytest.raises(ValueError, match="DefaultAllGather"):
            twins.model.set_allocate_memory_from_process_group_for_comm(True)
        twins.train()

    run(body)


@every_mode
def test_all_reduce_hook_and_custom_all_reduce(mode):
    def all_reduce(tensor, group, op, async_op=False):
        calls.append(group.size())
        return dist.all_reduce(tensor, op, group, async_op)

    calls = []

    def body():
        for mesh in (cpu_mesh(), hybrid_mesh(2)):
            twins = Twins(Net(), mesh=mesh)
            for unit in (*twins.model.blocks, twins.model):
                unit.set_all_reduce_hook(lambda reduced: reduced.mul_(4))
            if mesh.ndim == 2:
                twins.model.set_custom_all_reduce(all_reduce)
            twins.backward(divisor=1)
            twins.check_gradients()
        assert calls == [2]

    run(body, mode, 4)


@every_mode
def test_a_forward_gets_the_memory_of_cleared_gradients(mode):
    def block():
        return nn.Sequential(nn.Linear(WIDTH, 600), nn.Tanh(), nn.Linear(600, 600), nn.Linear(600, WIDTH))

    def body():
        model = Net(block, depth=4)
        twins = Twins(model, optimizer=lambda each: torch.optim.SGD(each.parameters(), lr=0.01)).train()
        allocated = shoal.statistics(model).buffers_allocated
        twins.backward()
        held = model.blocks[0][2].weight.grad
        values = held.to_local().clone()
        dropped = [weakref.ref(each[2].weight.grad) for each in model.blocks[1:]]
        twins.step()
        loss = model(torch.ones(2, WIDTH)).sum()
        assert sum(each() is not None for each in dropped) <= 1
        (0 * loss).backward()
        twins.train()
        assert torch.equal(held.to_local(), values)
        assert shoal.statistics(model).buffers_allocated <= allocated + 1

    run(body, mode, 2)


@pytest.mark.parametrize("mode", ["gathered", "gloo"])
@pytest.mark.parametrize("frozen", [False, True])
def test_few_units_are_present_and_a_steady_step_allocates_nothing(mode, frozen):
    def body():
        model = Net(depth=8)
        model.blocks.requires_grad_(not frozen)
        twins = Twins(model, forward_prefetch=True).train()
        before = shoal.statistics(model)
        twins.train()
        after = shoal.statistics(model)
        assert after.buffers_allocated == before.buffers_allocated > 0
        assert after.all_gathers > before.all_gathers
        assert after.max_gathers_in_flight <= 2
        assert after.max_units_present <= 4  # The root, the unit at work and those in flight.

    run(body, mode)


def test_shared_weights_need_no_all_gather():
    def body():
        assert shoal.statistics(Twins(Net()).train().model).all_gathers == 0
        assert shoal.statistics(Twins(Net(), shared_weights=False).train().model).all_gathers > 0

    run(body, hosts=[0, 0])


def test_the_profiler_shows_each_unit():
    def body():
        model = shard_blocks(Net())
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            one_backward(model, 0, 0)
        names = [
            event.name for event in profile.events() if event.name.startswith("shoal:") and "blocks.1" in event.name
        ]
        assert any("gather" in name for name in names)
        assert any("reduce" in name for name in names)
        assert shoal.time_summary(model).passes == 2

    run(body, "gathered")


def test_the_time_summary_blames_waiting_on_the_slow_rank():
    def body():
        model = shard_blocks(Net())
        one_backward(model, 0, 0)
        shoal.time_summary(model)
        if dist.get_rank() == 1:
            model.blocks[1].register_forward_hook(lambda *_: time.sleep(0.5))
        one_backward(model, 0, 0)
        return shoal.time_summary(model)

    fast, slow = run(body)
    assert fast.waiting > slow.waiting
    assert slow.compute > max(fast.compute, 0.5)
    assert all(word in str(fast) for word in ("compute", "communication", "waiting"))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"reshard_after_forward": 3}, ValueError, "divide"),
        ({"reshard_after_forward": "yes"}, ValueError, "reshard_after_forward"),
        ({"backward_prefetch": "early"}, ValueError, "backward_prefetch"),
        ({"limit_all_gathers": 2}, TypeError, "limit_all_gathers"),
        ({"shard_placement_fn": lambda p: Shard(p.dim())}, ValueError, "shard_placement_fn"),
        ({"auto_wrap_policy": "blocks"}, TypeError, "auto_wrap_policy"),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(options, error, text):
    def body():
        model = Net()
        with pytest.raises(error, match=text):
            shoal.fully_shard(model, mesh=cpu_mesh(), **options)
        assert type(model) is Net
        assert all(type(p) is nn.Parameter for p in model.parameters())

    run(body)


def test_misuse_is_refused():
    def body():
        model = Net()
        with pytest.raises(ValueError, match="forward"):
            shoal.fully_shard(model.blocks)
        shoal.fully_shard(model, shard_placement_fn=lambda _: Shard(0))
        with pytest.raises(ValueError, match="already"):
            shoal.fully_shard(model)
        with pytest.raises(ValueError, match="before"):
            shoal.fully_shard(model.blocks[0])
        with pytest.raises(TypeError, match="state_dict"):
            pickle.dumps(model)
        with pytest.raises(ValueError, match="Linear"):
            model.set_modules_to_forward_prefetch([model.stem])
        with pytest.raises(NotImplementedError, match="set_symm_mem_for_comm"):
            model.set_symm_mem_for_comm()

    run(body)


def test_a_sharded_container_can_be_sliced():
    def body():
        model = shoal.fully_shard(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), mesh=cpu_mesh())
        assert isinstance(model, fsdp2.FSDPModule)
        assert type(model[:1]) is nn.Sequential

    run(body)


def test_every_argument_and_method_of_fsdp2_exists_and_is_documented():
    page = (Path(__file__).parents[3] / "docs" / "fsdp2.md").read_text()
    documented = set(re.findall(r"`(\w+)", page))
    for name in inspect.signature(fsdp2.fully_shard).parameters:
        assert name in inspect.signature(shoal.fully_shard).parameters
        assert name in documented
    for name, method in vars(fsdp2.FSDPModule).items():
        if not name.startswith("_"):
            assert list(inspect.signature(vars(shoal.FSDPModule)[name]).parameters) == list(
                inspect.signature(method).parameters
            )
            assert name in documented
    for policy in (fsdp2.MixedPrecisionPolicy, fsdp2.CPUOffloadPolicy):
        assert set(inspect.signature(policy).parameters) <= documented
