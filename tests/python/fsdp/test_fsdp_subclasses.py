"""Parameters that are torchao's tensor subclasses, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from mesh_layouts import make_mesh
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchao.float8 import Float8LinearConfig, convert_to_float8_training, precompute_float8_dynamic_scale_for_fsdp
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4
from twins import SPREAD, batch, both_residencies, every_mode, local, loss_of, run, whole

import shoal

WIDTH = 64


def nf4(values):
    return to_nf4(values, 16, 8)


class QLoRA(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.base = kind, nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        if kind == "nf4":
            self.base.weight = nn.Parameter(nf4(self.base.weight.detach()), requires_grad=False)
        else:
            quantize_(self.base, IntxWeightOnlyConfig(torch.int4, PerGroup(16)))
        self.down, self.up = nn.Linear(WIDTH, 3), nn.Linear(3, WIDTH)

    def forward(self, x):
        frozen = linear_nf4(x, self.base.weight) if self.kind == "nf4" else self.base(x)
        return torch.tanh(frozen + self.up(self.down(x)))


def adapted(kind, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(QLoRA(kind), QLoRA(kind), QLoRA(kind))


def shard(model, **options):
    for module in (*list(model)[:2], model):
        shoal.fully_shard(module, **options)
    return model


def inputs(share, step=0):
    return batch(share, step, (16, WIDTH))


def train(model, shares, after_step=lambda _: None):
    """Returns each step's gradients."""
    trainable = [each for each in model.parameters() if each.requires_grad]
    optimizer, gradients = torch.optim.SGD(trainable, 0.5, foreach=False), []
    for step in range(2):
        for share in shares:
            (loss_of(model(inputs(share, step))) / len(shares)).backward()
        gradients.append([whole(each.grad).clone() for each in trainable])
        optimizer.step()
        optimizer.zero_grad()
        after_step(model)
    return gradients


def stored_bytes(tensor):
    return sum(getattr(tensor, name).untyped_storage().nbytes() for name in tensor.__tensor_flatten__()[0])


@every_mode
@pytest.mark.parametrize("kind", ["nf4", "int4"])
def test_frozen_four_bit_weights_are_sharded(mode, kind):
    def body():
        model, reference = shard(adapted(kind, dist.get_rank())), adapted(kind)
        weight, original = model[0].base.weight, reference[0].base.weight
        assert (weight.placements, type(local(weight))) == ((Shard(0),), type(original))
        torch.testing.assert_close(train(model, [dist.get_rank()]), train(reference, range(2)))
        assert stored_bytes(local(weight)) < 0.55 * stored_bytes(original)
        assert (shoal.statistics(model).all_gathers == 0) == (mode == "shared") or SPREAD

        with torch.no_grad():
            torch.testing.assert_close(copy.deepcopy(model)(inputs(0)), reference(inputs(0)))
            with shoal.summon_full_params(model):
                assert not isinstance(model[0].base.weight, DTensor)
                torch.testing.assert_close(model(inputs(0)), reference(inputs(0)))
            for seed, assign in ((5, False), (6, True)):
                other = adapted(kind, seed)
                model.load_state_dict(other.state_dict(), assign=assign)
                torch.testing.assert_close(model(inputs(0)), other(inputs(0)))

    run(body, mode)


def test_shards_that_were_quantized_apart_are_refused():
    def body():
        model = shard(adapted("nf4"))
        model(inputs(0))
        rows = nf4(batch(dist.get_rank(), shape=(WIDTH // 2, WIDTH)))
        old = model[0].base.weight
        model[0].base.weight = nn.Parameter(DTensor(rows, old._spec, requires_grad=False), requires_grad=False)
        with pytest.raises(RuntimeError, match=r"0\.base\.weight were quantized separately"):
            model(inputs(0))

    run(body)


def test_a_subclass_that_does_not_divide():
    def body():
        with pytest.raises(ValueError, match=r"base\.weight, a NF4Tensor, cannot be cut"):
            shoal.fully_shard(QLoRA("nf4"))
        model, reference = shard(adapted("int4")), adapted("int4")
        assert not isinstance(model[0].base.weight, DTensor)
        torch.testing.assert_close(train(model, [dist.get_rank()]), train(reference, range(3)))

    run(body, size=3)


def plain_layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))


def float8_layers(*, gathers):
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=gathers, emulate=True)
    return convert_to_float8_training(plain_layers(), config=config)


@both_residencies
@pytest.mark.parametrize("precomputed", [False, True])
def test_float8_weights_travel_as_float8(mode, precomputed):
    def body():
        model, reference = float8_layers(gathers=True), float8_layers(gathers=False)
        early = torch.optim.SGD(model.parameters())
        seen = []
        shard(model)[1].register_forward_pre_hook(lambda module, _: seen.append(module.weight._data.dtype))
        with pytest.raises(RuntimeError, match="would train nothing"):
            early.step()
        got = train(
            model, [dist.get_rank()], precompute_float8_dynamic_scale_for_fsdp if precomputed else lambda _: None
        )
        torch.testing.assert_close(got, train(reference, range(2)))
        assert seen == [torch.float8_e4m3fn] * 2

    run(body, mode)


def test_a_load_drops_the_precomputed_float8_scales(tmp_path):
    def body():
        model = shard(float8_layers(gathers=True))
        expected = model(inputs(0))
        shoal.save(tmp_path, model)
        for each in model.parameters():
            each.detach().div_(100)
        precompute_float8_dynamic_scale_for_fsdp(model)
        shoal.load(tmp_path, model)
        torch.testing.assert_close(model(inputs(0)), expected)

    run(body)


def test_float8_from_the_meta_device():
    def initialise(model):
        torch.manual_seed(1)
        for layer in model:
            layer.reset_parameters()

    def body():
        reference = float8_layers(gathers=False)
        with torch.device("meta"):
            model = float8_layers(gathers=True)
        shard(model).to_empty(device="cpu")
        with pytest.raises(RuntimeError, match=r"never given values: 0\.weight"):
            model(inputs(0))
        for each in (model, reference):
            initialise(each)
        torch.testing.assert_close(train(model, [dist.get_rank()]), train(reference, range(2)))

    run(body)


@both_residencies
def test_trainable_int8_weights_get_their_gradients(mode):
    def body():
        model, reference = plain_layers(), plain_layers()
        for each in (model, reference):
            quantize_(each, int8_weight_only_quantized_training())
        shard(model)
        # Two forwards before one backward.
        sum(loss_of(model(inputs(dist.get_rank(), step))) for step in range(2)).backward()
        (sum(loss_of(reference(inputs(share, step))) for step in range(2) for share in range(2)) / 2).backward()
        torch.testing.assert_close(*([whole(p.grad) for p in each.parameters()] for each in (model, reference)))

    run(body, mode)


def test_a_subclass_inside_a_dtensor():
    def body():
        mesh = make_mesh((("shard", 2), ("tensor", 2)))
        model, reference = plain_layers(), plain_layers()
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        for layer in list(model)[:2]:
            layer.weight = nn.Parameter(
                DTensor(Halved(local(layer.weight).detach()), layer.weight._spec, requires_grad=False)
            )
        shard(model, mesh=mesh["shard"], shard_placement_fn=lambda _: Shard(1))
        torch.testing.assert_close(train(model, [mesh.get_local_rank("shard")]), train(reference, range(2)))

    run(body, "gathered", 4)


@both_residencies
def test_a_step_inside_forward_reaches_a_subclass(mode):
    class Stepping(nn.Sequential):
        def forward(self, x):
            loss_of(super().forward(x)).backward()
            self.optimizer.step()
            return super().forward(x)

    def body():
        model, reference = Stepping(*plain_layers()), Stepping(*plain_layers())
        for layer in model:
            layer.weight = nn.Parameter(Halved(layer.weight.detach()))
        shoal.fully_shard(model)
        for each in (model, reference):
            each.optimizer = torch.optim.SGD(each.parameters(), 5.0, foreach=False)
        torch.testing.assert_close(model(inputs(0)), reference(inputs(0)))

    run(body, mode)


class Halved(torch.Tensor):
    """Travels as half its values, and comes back as a plain tensor with memory of its own."""

    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype)

    def __init__(self, values):
        self.values_ = values

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, _types, args, kwargs=None):
        tree = torch.utils._pytree
        args, kwargs = tree.tree_map_only(cls, lambda each: each.values_, (args, kwargs or {}))
        return tree.tree_map_only(torch.Tensor, cls, function(*args, **kwargs))

    def fsdp_pre_all_gather(self, _mesh, size, _stride, _module, _policy):
        return (self.values_ / 2,), size

    def fsdp_post_all_gather(self, gathered, size, _dtype, *, out=None):
        if out is None:
            doubled = gathered[0].view(size) * 2
            return doubled, (doubled,)
        local(out).copy_(gathered[0].view(size) * 2)
        return None
