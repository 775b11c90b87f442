"""What ranks owe each other along the dimensions of a mesh that the engine does not shard over."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from mesh_layouts import make_mesh
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from twins import batch, both_residencies, local, loss_of, run, whole

import shoal
from shoal._C import fsdp as native

TWO_BY_TWO = (("shard", 2), ("tensor", 2))


def distribute(module, mesh, placement):
    for key, value in list(module.named_parameters(recurse=False)):
        setattr(module, key, nn.Parameter(distribute_tensor(value.detach(), mesh, [placement])))
    return module


def test_a_region_is_what_one_cut_after_another_leaves():
    def part(indices, ranks, rank):
        length = -(-len(indices) // ranks)
        return indices[rank * length : (rank + 1) * length]

    for rows, shards, splits in itertools.product(range(1, 20), range(1, 5), range(2, 5)):
        for shard, split in itertools.product(range(shards), range(splits)):
            placements = [native.Placement.strided_shard(0, stripes) for stripes in (splits, 1)]
            (runs,) = native.region_of([rows], placements, [shards, splits], [shard, split])
            held = [index for first, count in runs for index in range(first, first + count)]
            assert held == list(part(part(range(rows), splits, split), shards, shard))


def test_a_checkpoint_of_rows_that_divide_among_neither_dimension(tmp_path):
    def body():
        mesh, reference = make_mesh((("shard", 3), ("tensor", 2))), nn.Linear(3, 7)
        model = shoal.fully_shard(distribute(copy.deepcopy(reference), mesh["tensor"], Shard(0)), mesh=mesh["shard"])
        shoal.save(tmp_path, model)
        shoal.load(tmp_path, plain := nn.Linear(3, 7))
        torch.testing.assert_close(plain.state_dict(), reference.state_dict())
        model.load_state_dict((other := nn.Linear(3, 7)).state_dict())
        torch.testing.assert_close([whole(each) for each in model.parameters()], list(other.parameters()))

    run(body, size=6)


class Sometimes(nn.Module):
    """Each rank of a pair adds its own term to the loss, and may leave `rare` out."""

    def __init__(self):
        super().__init__()
        self.common, self.rare = nn.Parameter(torch.randn(4, 7)), nn.Parameter(torch.randn(4, 7))

    def forward(self, x, uses_rare):
        def own(parameter):
            if not isinstance(parameter, DTensor):
                return parameter
            return parameter.to_local(
                grad_placements=[each if each.is_shard() else Partial() for each in parameter.placements]
            )

        return sum((x @ own(each).T).square().sum() for each in (self.common, self.rare)[: 1 + uses_rare])


@both_residencies
def test_an_expert_that_got_no_tokens_has_a_gradient_of_zeros(mode):
    def body():
        mesh, reference = make_mesh(TWO_BY_TWO), Sometimes()
        model = shoal.fully_shard(distribute(copy.deepcopy(reference), mesh["tensor"], Shard(0)), mesh=mesh["shard"])
        model(batch(0), mesh.get_local_rank("tensor") == 0).backward()
        reference(batch(0), True).backward()
        reference.rare.grad[2:] = 0
        norms = [whole(nn.utils.clip_grad_norm_(each.parameters(), 1.0)) for each in (model, reference)]
        torch.testing.assert_close(*norms)
        torch.testing.assert_close(whole(model.rare.grad), reference.rare.grad)
        model.zero_grad()
        model(batch(0), False).backward()
        assert model.rare.grad is None

    run(body, mode, 4)


@pytest.mark.parametrize("allowed", [True, False])
def test_a_partial_gradient_that_one_rank_lacks(allowed):
    def body():
        mesh, reference = make_mesh(TWO_BY_TWO), Sometimes()
        model = shoal.fully_shard(distribute(copy.deepcopy(reference), mesh["tensor"], Replicate()), mesh=mesh["shard"])
        model.set_reduce_scatter_unused_params(allowed)
        loss = model(batch(0), mesh.get_local_rank("tensor") == 0)
        if not allowed:
            with pytest.raises(RuntimeError, match=r"(?s)rare.*set_reduce_scatter_unused_params\(True\)"):
                loss.backward()
            return
        loss.backward()
        (reference(batch(0), True) + reference(batch(0), False)).backward()
        torch.testing.assert_close(*([whole(p.grad) for p in each.parameters()] for each in (model, reference)))

    run(body, size=4)


def test_partial_gradients_are_summed_in_the_reduce_dtype():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4))

        def forward(self, x):
            return (self.weight.to_local(grad_placements=[Partial()]) * x).sum()

    def body():
        mesh, policy = make_mesh(TWO_BY_TWO), shoal.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model = shoal.fully_shard(
            distribute(Scale(), mesh["tensor"], Replicate()), mesh=mesh["shard"], mp_policy=policy
        )
        model(torch.tensor([1.0, 2.0**-10])[mesh.get_local_rank("tensor")]).backward()
        assert local(model.weight.grad).tolist() == [1 + 2.0**-10] * 2  # bfloat16 would round it to 1.

    run(body, size=4)


def test_a_gradient_that_is_a_pending_collective():
    class SumInBackward(torch.autograd.Function):
        @staticmethod
        def forward(_, weight, group):
            SumInBackward.group = group
            return weight.clone()

        @staticmethod
        def backward(_, gradient):
            return functional.all_reduce(gradient.contiguous(), "sum", SumInBackward.group), None

    class Summed(nn.Linear):
        def forward(self, x, group):
            return x @ SumInBackward.apply(self.weight, group).T

    def body():
        mesh, reference = make_mesh(TWO_BY_TWO), nn.Linear(7, 4, bias=False)
        model = Summed(7, 4, bias=False)
        model.load_state_dict(reference.state_dict())
        shoal.fully_shard(model, mesh=mesh["shard"])
        loss_of(model(batch(dist.get_rank()), mesh["tensor"])).backward()
        (sum(loss_of(reference(batch(rank))) for rank in range(4)) / 2).backward()
        torch.testing.assert_close(whole(model.weight.grad), reference.weight.grad)

    run(body, size=4)


def test_plain_experts_keep_their_buffers_and_cannot_pass_for_copies(tmp_path):
    def body():
        dense, sparse = make_mesh((("shard", 4),)), make_mesh((("shard", 2), ("expert", 2)))
        expert = sparse.get_local_rank("expert")
        model = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 4))
        model[1].weight.data += 3 * expert
        model[1].register_buffer("number", torch.tensor(expert))
        shoal.fully_shard(model[1], mesh=sparse["shard"])
        shoal.fully_shard(model, mesh=dense)
        assert model[1].number == expert
        loss_of(model(batch(0))).backward()
        with pytest.raises(RuntimeError, match="differs between ranks"):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with pytest.raises(shoal.CheckpointError, match=r"same part of model/1\.weight with different values"):
            shoal.save(tmp_path, model)

    run(body, size=4)
