"""Sharding beside tensor, sequence and expert parallelism, each against one process."""

import copy

import pytest
import spmd_types as spmd
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from mesh_layouts import HAS_DP_MESH_DIMS, make_mesh
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.distributed.tensor.placement_types import _StridedShard
from transformers import LlamaConfig, LlamaForCausalLM
from twins import SPREAD, batch, both_residencies, every_mode, loss_of, run, tokens, whole

import shoal

TWO_BY_TWO = (("shard", 2), ("tensor", 2))
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def train(model, loss_on, shares, make_optimizer=lambda parameters: torch.optim.SGD(parameters, 0.2, foreach=False)):
    """Returns the norms before clipping, and the weights."""
    optimizer, norms = make_optimizer(model.parameters()), []
    for step in range(3):
        (sum(loss_on(model, share, step) for share in shares) / len(shares)).backward()
        norms.append(whole(nn.utils.clip_grad_norm_(model.parameters(), 0.2)))
        optimizer.step()
        optimizer.zero_grad()
    assert min(norms) > 0.2
    return norms, {name: whole(value) for name, value in model.state_dict().items()}


def tiny_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=11, num_hidden_layers=2, use_cache=False, **sizes))


def language_loss(model, share, step):
    text = tokens(share, step, (2, 6))
    return model(text, labels=text).loss


def split_llama(model, mesh):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    for layer in model.model.layers:
        shoal.fully_shard(parallelize_module(layer, mesh["tensor"], plan), mesh=mesh["shard"])
    outer = {"model.embed_tokens": RowwiseParallel(input_layouts=Replicate())}
    outer["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    return shoal.fully_shard(parallelize_module(model, mesh["tensor"], outer), mesh=mesh["shard"])


@every_mode
def test_llama_with_tensor_parallelism(mode):
    def body():
        mesh, reference = make_mesh(TWO_BY_TWO), tiny_llama()
        model = split_llama(copy.deepcopy(reference), mesh)
        assert model.lm_head.weight.placements == (_StridedShard(0, split_factor=2), Shard(0))
        got = train(model, language_loss, [mesh.get_local_rank("shard")])
        torch.testing.assert_close(got, train(reference, language_loss, range(2)), **CLOSE)
        assert (shoal.statistics(model).all_gathers == 0) == (mode == "shared") or SPREAD

    run(body, mode, 4)


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 10), nn.Linear(10, 6)

    def forward(self, x):
        return self.down(torch.tanh(self.up(self.norm(x))))


def sequence_loss(model, share, step):
    return loss_of(model(batch(share, step, (2, 4, 6))))


def split_sequences(model, mesh, **options):
    plan = {
        "": PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(),
    }
    parallelize_module(model, mesh["tensor"], plan.pop(""))
    return shoal.fully_shard(parallelize_module(model, mesh["tensor"], plan), mesh=mesh["shard"], **options)


@both_residencies
def test_sequence_parallelism_with_accumulation_casts_and_mixed_precision(mode):
    def accumulating(model, share, step):
        if isinstance(model, shoal.FSDPModule):
            model.set_requires_gradient_sync(False)
            sequence_loss(model, share + 2, step).backward()
            model.set_requires_gradient_sync(True)
            return sequence_loss(model, share, step)
        return sequence_loss(model, share, step) + sequence_loss(model, share + 2, step)

    def body():
        mesh, reference = make_mesh(TWO_BY_TWO), FeedForward()
        share = [mesh.get_local_rank("shard")]
        model = split_sequences(copy.deepcopy(reference), mesh)
        mixed = split_sequences(copy.deepcopy(reference), mesh, mp_policy=shoal.MixedPrecisionPolicy(torch.bfloat16))
        expected = train(reference, accumulating, range(2))
        torch.testing.assert_close(train(model, accumulating, share), expected, **CLOSE)
        torch.testing.assert_close(train(mixed, accumulating, share), expected, rtol=0.03, atol=0.01)

        x = batch(0, shape=(2, 4, 6)).double()
        torch.testing.assert_close(model.double()(x), reference.double()(x), **CLOSE)

    run(body, mode, 4)


def test_forward_cannot_lose_a_write_to_a_dtensor():
    def body():
        mesh = make_mesh(TWO_BY_TWO)
        for write in (lambda weight: weight.detach().mul_(2), lambda weight: setattr(weight, "data", weight * 2)):
            model = split_sequences(FeedForward(), mesh, shared_weights=False)
            model.up.register_forward_pre_hook(lambda module, _, write=write: (write(module.weight), None)[1])
            with pytest.raises(RuntimeError, match=r"up\.weight"):
                sequence_loss(model, 0, 0)

    run(body, size=4)


@pytest.mark.parametrize("route", ["materialize", "to_empty"])
def test_meta_device_with_tensor_parallelism(route):
    def initialise(model):
        for module in model.children():
            module.reset_parameters()

    def body():
        mesh, reference = make_mesh(TWO_BY_TWO), FeedForward()
        torch.manual_seed(3)
        initialise(reference)
        for same_seed in (True, False):
            with torch.device("meta"):
                model = FeedForward()
            split_sequences(model, mesh)
            torch.manual_seed(3 if same_seed else dist.get_rank())
            shoal.materialize(model) if route == "materialize" else initialise(model.to_empty(device="cpu"))
            sequence_loss(model, 0, 0).backward()
            copies = [None] * 4
            dist.all_gather_object(copies, {name: whole(value) for name, value in model.state_dict().items()})
            torch.testing.assert_close(copies, [reference.state_dict() if same_seed else copies[0]] * 4)

    run(body, size=4)


def test_a_loss_uses_the_head_after_forward_and_whole_tensors_load():
    class Model(FeedForward):
        def forward(self, x):
            return torch.tanh(self.up(self.norm(x)))

    def late_loss(model, share, step):
        return loss_of(model.down(model(batch(share, step, (2, 4, 6)))))

    def body():
        mesh, reference = make_mesh(TWO_BY_TWO), Model()
        model = split_sequences(Model(), mesh)
        model.load_state_dict(reference.state_dict())
        got = train(model, late_loss, [mesh.get_local_rank("shard")])
        torch.testing.assert_close(got, train(reference, late_loss, range(2)), **CLOSE)

    run(body, size=4)


class Experts(nn.Module):
    """With a `group`, each of its ranks has some experts, and tokens travel to them."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(4, 6, 5) / 2), nn.Parameter(torch.randn(4, 5, 6) / 2)
        self.group = None

    def forward(self, x, choices):
        order = choices.argsort(stable=True)
        x, counts = x[order], choices.bincount(minlength=4)
        up, down = (each.to_local() if isinstance(each, DTensor) else each for each in (self.up, self.down))
        if self.group is not None:
            sent, counts = counts, torch.empty_like(counts)
            dist.all_to_all_single(counts, sent, group=self.group)
            sizes = [each.view(self.group.size(), -1).sum(1).tolist() for each in (counts, sent)]
            x = differentiable.all_to_all_single(x.new_empty(sum(sizes[0]), 6), x, *sizes, group=self.group)
        parts = x.split(counts.tolist())
        y = torch.cat(
            [torch.tanh(part @ up[index % len(up)]) @ down[index % len(up)] for index, part in enumerate(parts)]
        )
        if self.group is not None:
            y = differentiable.all_to_all_single(y.new_empty(len(order), 6), y, *sizes[::-1], group=self.group)
        return y[order.argsort()]


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(6, 4), Experts()

    def forward(self, x):
        weights, choices = self.router(x).softmax(-1).max(-1)
        return x + weights[:, None] * self.experts(x, choices)


@both_residencies
@pytest.mark.parametrize("route", ["own unit", "own mesh"])
def test_mixture_of_experts_with_expert_parallelism(mode, route):
    if route == "own mesh" and not hasattr(_fsdp_common, "ShardPlacementResult"):
        pytest.skip("this torch cannot name a mesh for a parameter")

    def mixture_loss(model, share, step):
        return loss_of(model(batch(share, step, (9, 6))))

    def body():
        reference = nn.Sequential(nn.Linear(6, 6), Mixture(), Mixture())
        model = copy.deepcopy(reference)
        dense, sparse = make_mesh((("shard", 4),)), make_mesh((("shard", 2), ("expert", 2)))
        for mixture in list(model)[1:]:
            experts = mixture.experts
            experts.group = sparse.get_group("expert")
            for key, value in list(experts.named_parameters()):
                setattr(experts, key, nn.Parameter(distribute_tensor(value.detach(), sparse["expert"], [Shard(0)])))
            if route == "own unit":
                shoal.fully_shard(experts, mesh=sparse["shard"], shard_placement_fn=lambda _: Shard(1))
                experts.set_gradient_divide_factor(4)
                shoal.fully_shard(mixture, mesh=dense)
            else:
                own = _fsdp_common.ShardPlacementResult(Shard(2), _fsdp_common.FSDPMeshInfo(sparse["shard"], 0))
                shoal.fully_shard(mixture, mesh=dense, shard_placement_fn=dict.fromkeys(experts.parameters(), own).get)
                mixture.set_gradient_divide_factor(4)
                with pytest.raises(ValueError, match="lie on several"):
                    mixture.set_all_reduce_hook(print)
        shoal.fully_shard(model, mesh=dense)
        got = train(model, mixture_loss, [dist.get_rank()])
        torch.testing.assert_close(got, train(reference, mixture_loss, range(4)), **CLOSE)
        counts = shoal.statistics(model)
        assert SPREAD or (counts.shared_units == 5 if mode == "shared" else counts.prefetches > 0)

    run(body, mode, 4)


@both_residencies
def test_ranks_with_no_expert_prefetch_as_the_others_do(mode):
    class OneExpert(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(1, 6, 6))

        def forward(self, x):
            if not isinstance(self.weight, DTensor):
                return x @ self.weight[0]
            # Two ranks hold the expert, and the other two nothing.
            dist.all_reduce(twice := x @ self.weight.to_local().sum(0))
            return twice / 2

    def body():
        reference = nn.Sequential(OneExpert(), nn.Linear(6, 6), nn.Linear(6, 6))
        model, sparse = copy.deepcopy(reference), make_mesh((("shard", 2), ("expert", 2)))
        model[0].weight = nn.Parameter(distribute_tensor(model[0].weight.detach(), sparse["expert"], [Shard(0)]))
        shoal.fully_shard(model[0], mesh=sparse["shard"], shard_placement_fn=lambda _: Shard(1))
        for module in (model[1], model[2], model):
            shoal.fully_shard(module)
        model.set_modules_to_forward_prefetch(list(model))
        with torch.no_grad():
            torch.testing.assert_close(model(batch(0, 0, (3, 6))), reference(batch(0, 0, (3, 6))))

    run(body, mode, 4)


def test_edits_of_a_summoned_tensor_parallel_weight():
    edits = (
        lambda weight: weight.__setitem__(3, 0),
        lambda weight: weight[5].fill_(2),
        lambda weight: weight.chunk(4)[3].neg_(),
        nn.init.normal_,
        lambda weight: setattr(weight, "data", weight.data * 2),
    )

    def body():
        mesh, reference = make_mesh(TWO_BY_TWO), nn.Linear(4, 8)
        model = parallelize_module(copy.deepcopy(reference), mesh["tensor"], ColwiseParallel())
        shoal.fully_shard(model, mesh=mesh["shard"])
        for edit in edits:
            with torch.no_grad(), shoal.summon_full_params(model):
                for each in (model, reference):
                    torch.manual_seed(1)
                    edit(each.weight)
            torch.testing.assert_close(whole(model.weight), reference.weight, rtol=0, atol=0)

    run(body, "shared", 4)


@pytest.mark.skipif(not hasattr(_fsdp_common, "ShardPlacementResult"), reason="needs a mesh for each parameter")
@both_residencies
def test_a_unit_on_two_meshes_is_copied_unsharded_and_accumulates_as_one(mode):
    def body():
        reference, meshes = FeedForward(), [make_mesh((("shard", 4),)), make_mesh((("replicate", 2), ("shard", 2)))]
        hybrid = _fsdp_common.HSDPMeshInfo(meshes[1], shard_mesh_dim=1, replicate_mesh_dim=0)
        original = copy.deepcopy(reference)
        placed = {original.up.weight: _fsdp_common.ShardPlacementResult(None, hybrid)}
        model = copy.deepcopy(shoal.fully_shard(original, mesh=meshes[0], shard_placement_fn=placed.get))
        assert model.up.weight.placements == (Replicate(), Shard(0))
        model.unshard()
        torch.testing.assert_close(list(model.parameters()), list(reference.parameters()))
        model.reshard()
        model.set_requires_gradient_sync(False, recurse=False)
        sequence_loss(model, 0, 0).backward()
        assert all(each.grad is None for each in model.parameters())
        model.zero_grad()
        model.set_requires_gradient_sync(True, recurse=False)
        got = train(model, sequence_loss, [dist.get_rank()])
        torch.testing.assert_close(got, train(reference, sequence_loss, range(4)), **CLOSE)

    run(body, mode, 4)


@pytest.mark.skipif(not HAS_DP_MESH_DIMS, reason="needs dp_mesh_dims")
def test_parameters_that_spmd_types_annotates():
    class Split(nn.Module):
        """Each rank has some of the hidden features, and the gain's gradient is a sum over them."""

        def __init__(self, group=None):
            super().__init__()
            self.gain, self.weight, self.group = nn.Parameter(torch.rand(6)), nn.Parameter(torch.randn(10, 6)), group

        def forward(self, x):
            assert type(self.weight) is nn.Parameter
            return (torch.tanh((x * self.gain) @ self.weight.T) - 0.5).square().sum()

    def split_loss(model, share, step):
        return model(batch(share, step, (3, 6)))

    def body():
        mesh, reference = make_mesh(TWO_BY_TWO), Split()
        model = copy.deepcopy(reference)
        model.weight = nn.Parameter(model.weight.detach().chunk(2)[mesh.get_local_rank("tensor")].clone())
        data, tensor = mesh.get_all_groups()
        spmd.assert_type(model.gain, {data: spmd.R, tensor: spmd.R})
        spmd.assert_type(model.weight, {data: spmd.R, tensor: spmd.S(0)})
        shoal.fully_shard(model, mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims("shard"))
        got = train(model, split_loss, [mesh.get_local_rank("shard")])
        torch.testing.assert_close(got, train(reference, split_loss, range(2)), **CLOSE)

    run(body, size=4)


def test_placements_that_cannot_be_sharded_are_refused_by_name():
    def with_weight(local, mesh, placement, **sizes):
        module = nn.Linear(4, 8, bias=False)
        module.weight = nn.Parameter(DTensor.from_local(local, mesh, [placement], **sizes))
        return module

    def body():
        mesh = make_mesh(TWO_BY_TWO)
        data, tensor, half = mesh["shard"], mesh["tensor"], torch.ones(4, 4)
        cases = [
            ("does not combine", with_weight(half, data, Shard(0)), {"mesh": data}),
            ("no rank has its values", with_weight(half, tensor, Partial()), {"mesh": data}),
            ("use_orig_params=True", with_weight(half, tensor, Shard(0)), {"mesh": data, "use_orig_params": False}),
            ("must return None", nn.Linear(4, 8), {"mesh": data, "shard_placement_fn": lambda _: Shard(2)}),
            ("must return None", nn.Linear(4, 8), {"mesh": data, "shard_placement_fn": lambda _: Replicate()}),
        ]
        if HAS_DP_MESH_DIMS:
            named = {"mesh": mesh, "dp_mesh_dims": fsdp.DataParallelMeshDims("shard")}
            cases += [("must be a DTensor", nn.Linear(4, 8), named)]
            cases += [("must lie on", distribute_module(nn.Linear(4, 8), tensor), named)]
        for message, module, options in cases:
            before = module.weight
            with pytest.raises(ValueError, match=f"(?s)(weight.*{message})|({message}.*weight)"):
                shoal.fully_shard(module, **options)
            assert module.weight is before

    run(body, size=4)
