"""Sharded tensors that are no parameters: optimizer state of other shapes, values in `extra`, and chunks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoint_jobs import whole
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import shoal
from harness import run


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))


def by_columns(model):
    return shoal.fully_shard(model, shard_placement_fn=lambda each: Shard(each.dim() - 1))


def with_tensor_parallelism(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    parallelize_module(model, mesh["tensor"], {name: ColwiseParallel(output_layouts=Replicate()) for name in "02"})
    return shoal.fully_shard(model, mesh=mesh["data"])


def learn(model, optimizer, steps):
    for step in steps:
        model((torch.arange(24.0) * (step + 1)).sin().view(4, 6)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [whole(each).detach() for each in model.parameters()]


def own(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Simple(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.update(parameter, self.state[parameter])


class ByRows(Simple):
    """Keeps a number for each row, once as a column and once as a vector."""

    def update(self, parameter, state):
        squares = parameter.grad.square().view(len(parameter), -1) if parameter.dim() == 1 else parameter.grad.square()
        size = state.setdefault("size", torch.zeros_like(squares.sum(1, keepdim=True))).mul_(0.5)
        size += squares.sum(1, keepdim=True)
        total = state.setdefault("total", torch.zeros_like(squares.sum(1))).add_(squares.sum(1))
        scale = (size + total[:, None]).sqrt() + 1e-3
        parameter.sub_(0.01 * parameter.grad / (scale if parameter.dim() == 2 else scale[:, 0]))


class OnLocalTensors(Simple):
    def update(self, parameter, state):
        momentum = state.setdefault("momentum", torch.zeros_like(own(parameter)))
        own(parameter).sub_(momentum.mul_(0.9).add_(own(parameter.grad)), alpha=0.1)


def marked(tensor, shape, starts, local_starts, sizes):
    tensor.global_shape, tensor.global_offsets = shape, starts
    tensor.local_offsets, tensor.local_sizes = local_starts, sizes
    return tensor


class OnChunks(OnLocalTensors):
    """Says which rows its local tensors hold."""

    def update(self, parameter, state):
        if not state:
            rows, zeros = -(-len(parameter) // dist.get_world_size()), (0,) * parameter.dim()
            start, local = (min(rows * dist.get_rank(), len(parameter)), *zeros[1:]), torch.zeros_like(own(parameter))
            state["momentum"] = marked(local, tuple(parameter.shape), (start,), (zeros,), (tuple(local.shape),))
        super().update(parameter, state)


def start(folder, kind, spread):
    learn(model := spread(net()), optimizer := kind(model.parameters()), range(2))
    shoal.save(folder, model, optimizer)


def assert_resumes(folder, kind, spread, reference=None):
    shoal.load(folder, model := spread(net(1)), optimizer := kind(model.parameters()))
    plain = net()
    assert_close(learn(model, optimizer, range(2, 4)), learn(plain, (reference or kind)(plain.parameters()), range(4)))


def test_state_of_another_shape_is_resharded(tmp_path):
    def as_it_is(model):
        return model

    def four(rank):
        start(tmp_path / "rows", ByRows, shoal.fully_shard)
        start(tmp_path / "chunks", OnChunks, shoal.fully_shard)
        start(tmp_path / "grid", ByRows, with_tensor_parallelism)
        for name in ("rows", "plain"):
            for spread in (shoal.fully_shard, with_tensor_parallelism):
                assert_resumes(tmp_path / name, ByRows, spread)
        assert_resumes(tmp_path / "chunks", OnChunks, shoal.fully_shard, OnLocalTensors)

    def three(rank):
        for name in ("rows", "grid"):
            assert_resumes(tmp_path / name, ByRows, shoal.fully_shard)
        assert_resumes(tmp_path / "chunks", OnChunks, shoal.fully_shard, OnLocalTensors)

    start(tmp_path / "plain", ByRows, as_it_is)
    run(four, 4), run(three, 3)
    assert_resumes(tmp_path / "grid", ByRows, as_it_is)


def test_adafactors_whole_factors_load_into_any_layout(tmp_path):
    kind = partial(torch.optim.Adafactor, lr=0.02)
    start(tmp_path / "plain", kind, lambda model: model)
    run(lambda rank: start(tmp_path / "rows", kind, shoal.fully_shard), 4)
    run(lambda rank: [assert_resumes(tmp_path / name, kind, by_columns) for name in ("plain", "rows")], 2)


def test_state_in_local_tensors_loads_only_into_its_own_layout(tmp_path):
    def refused(spread):
        with pytest.raises(shoal.CheckpointError, match="loads only (into the layout that saved it|on 4 ranks)"):
            shoal.load(tmp_path, model := spread(net(1)), optimizer := OnLocalTensors(model.parameters()))
        assert not optimizer.state and torch.equal(whole(model[0].weight), net(1)[0].weight)

    def body(rank):
        start(tmp_path, OnLocalTensors, shoal.fully_shard)
        assert_resumes(tmp_path, OnLocalTensors, shoal.fully_shard)
        for spread in (with_tensor_parallelism, by_columns, shoal.replicate):
            refused(spread)

    run(body, 4)
    run(lambda rank: refused(shoal.fully_shard), 2)


def test_local_state_of_another_shape_is_refused_too_even_if_all_ranks_have_the_same(tmp_path):
    def job():
        model = shoal.fully_shard(nn.Linear(5, 6, bias=False))
        return model, Simple(model.parameters())

    def save(rank):
        model, optimizer = job()
        rows, size = len(own(model.weight)), dist.get_world_size()
        for name, shape in {"rows": [rows], "flat": [rows * 5], "blocks": [2], "whole": [6, 6]}.items():
            optimizer.state[model.weight] = {"sums": [torch.zeros(shape)]}
            shoal.save(tmp_path / f"{name}{size}", model, optimizer)
            shoal.load(tmp_path / f"{name}{size}", *job())

    def load(rank):
        for name in ("rows1", "flat1", "blocks1", "whole1", "rows2", "flat2", "blocks2"):
            with pytest.raises(shoal.CheckpointError, match="loads only (into the layout that saved it|on 2 ranks)"):
                shoal.load(tmp_path / name, *job())
        model, optimizer = job()
        shoal.load(tmp_path / "whole2", model, optimizer)
        assert torch.equal(optimizer.state[model.weight]["sums"][0], torch.zeros(6, 6))

    run(save, 1), run(save, 2), run(load, 3)


class WithHistory(Simple):
    def update(self, parameter, state):
        state["last"] = [*state.get("last", [])[-1:], {"gradient": parameter.grad.clone()}]
        for each in state["last"]:
            parameter.sub_(each["gradient"], alpha=0.1)


def test_state_in_lists_and_dicts_follows_its_parameter_into_shards(tmp_path):
    start(tmp_path / "shoal", WithHistory, lambda model: model)
    learn(model := net(), optimizer := WithHistory(model.parameters()), range(2))
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path / "torch", no_dist=True)
    run(
        lambda rank: [assert_resumes(tmp_path / name, WithHistory, shoal.fully_shard) for name in ("shoal", "torch")], 2
    )


def test_a_weight_average_in_extra_comes_back_in_the_models_layout(tmp_path):
    def values(state):
        return {name: whole(each).clone() for name, each in state.items()}

    def first(rank):
        model = shoal.fully_shard(net())
        average = AveragedModel(model)
        for step in range(2):
            learn(model, torch.optim.SGD(model.parameters(), 0.5), [step])
            average.update_parameters(model)
        other = distribute_tensor(torch.arange(15).view(3, 5), init_device_mesh("cpu", (2,)), [Shard(1)])
        wanted = values(average.state_dict())
        saving = shoal.async_save(tmp_path, model, extra={"average": average.state_dict(), "other": [other]})
        average.update_parameters(model)
        saving.wait()
        back = shoal.load(tmp_path, model)["other"][0]
        assert back.placements == other.placements and torch.equal(back.to_local(), other.to_local())
        return wanted

    def resume(spread):
        average = AveragedModel(model := spread(net(1)))
        extra = shoal.load(tmp_path, model)
        average.load_state_dict(extra["average"])
        assert_close(values(average.state_dict()), wanted, rtol=0, atol=0)
        assert torch.equal(whole(extra["other"][0]), torch.arange(15).view(3, 5))
        return type(extra["average"]["module.0.weight"])

    wanted = run(first, 2)[0]
    assert run(lambda rank: resume(by_columns), 3) == [DTensor] * 3
    assert resume(lambda model: model) is torch.Tensor


def striped(rank, size, fill=None):
    """Holds rows rank, rank + size and so on of 6 by 4 numbers, from the last to the first, and a column of padding."""
    rows = list(range(rank, 6, size))[::-1]
    values = torch.cat([torch.arange(24.0).view(6, 4)[rows], torch.full((len(rows), 1), -1.0)], 1)
    if fill is not None:
        values[:, :4] = fill
    chunks = [tuple((row, 0) for row in rows), tuple((i, 0) for i in range(len(rows))), ((1, 4),) * len(rows)]
    return marked(nn.Parameter(values), (6, 4), *chunks)


def test_a_tensor_that_names_its_chunks_is_resharded_with_its_state(tmp_path):
    def job(rank, size, fill=None):
        model = nn.ParameterDict({"w": striped(rank, size, fill)})
        return model, torch.optim.SGD(model.parameters(), 0.0, momentum=0.9)

    def first(rank):
        model, optimizer = job(rank, 2)
        model["w"].grad = model["w"].detach() * 2
        optimizer.step()
        shoal.save(tmp_path / "run", model, optimizer, {"copy": striped(rank, 2)})
        back = shoal.load(tmp_path / "run", model)["copy"]
        assert torch.equal(back[:, :4], model["w"][:, :4]) and back.global_offsets == model["w"].global_offsets
        model["w"].local_sizes = ((2, 4),) * 3
        with pytest.raises(ValueError, match="the chunks of w"):
            shoal.save(tmp_path / "run", model)

    def second(rank):
        model, optimizer = job(rank, 3, fill=0)
        extra = shoal.load(tmp_path / "run", model, optimizer)
        assert torch.equal(model["w"], striped(rank, 3)) and torch.equal(extra["copy"], torch.arange(24.0).view(6, 4))
        assert torch.equal(optimizer.state[model["w"]]["momentum_buffer"][:, :4], 2 * model["w"][:, :4])

    run(first, 2), run(second, 3)
    shoal.load(tmp_path / "run", plain := nn.ParameterDict({"w": nn.Parameter(torch.zeros(6, 4))}))
    assert torch.equal(plain["w"], torch.arange(24.0).view(6, 4))


def test_a_protected_run_keeps_them_too(tmp_path):
    def body(rank, steps):
        model = shoal.fully_shard(net())
        protected = shoal.protect(model, ByRows(model.parameters()), folder=tmp_path)
        for step in range(protected.steps_done, steps):
            if step:
                assert_close(whole(protected.extra["last"]), torch.full((4,), step - 1.0))
            model((torch.arange(24.0) * (step + 1)).sin().view(4, 6)).square().mean().backward()
            protected.step({"last": torch.full_like(model[2].bias.detach(), step)})
        protected.save()
        return [whole(each).detach() for each in model.parameters()]

    run(partial(body, steps=2), 2)
    assert_close(run(partial(body, steps=4), 3)[0], learn(plain := net(), ByRows(plain.parameters()), range(4)))
