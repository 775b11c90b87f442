"""Muon and Adafactor on shards, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from mesh_layouts import Layout, make_model
from torch.distributed.tensor import Replicate, Shard
from twins import batch, every_mode, loss_of, run, whole

import shoal

MESHES = [(("shard", 4),), (("replicate", 2), ("shard", 2)), (("shard", 2), ("tensor", 2))]
SEED = next(seed for seed in range(100) if all(layer.weight.dim() == 2 for layer in make_model(seed)))


def layout_on(sizes):
    cuts = [(Shard(0), 0), (Replicate(), 0), (Shard(1), 0), (Shard(0), 0), (Replicate(), 1), (Shard(0), 0)]
    return Layout(
        sizes, False, [({"tensor": cut} if "tensor" in dict(sizes) else None, dim) for cut, dim in cuts], None
    )


def step_alike(models, optimizers, step):
    """Both get the same bits as gradients, because Muon's low precision would magnify a difference in rounding."""
    model, reference = models
    loss_of(model(batch(0, step, (4, 5)))).backward()
    for ours, other in zip(model.parameters(), reference.parameters(), strict=True):
        other.grad = whole(ours.grad).clone()
    for each, optimizer in zip(models, optimizers, strict=True):
        optimizer.step()
        each.zero_grad()


@every_mode
def test_muon_orthogonalises_each_matrix_once_in_the_job(mode):
    def body():
        for sizes, options in zip(MESHES, [{}, {"nesterov": False}, {"adjust_lr_fn": "match_rms_adamw"}], strict=True):
            models = layout_on(sizes).apply(make_model(SEED)), make_model(SEED)
            optimizers = [torch.optim.Muon([layer.weight for layer in each], 0.05, **options) for each in models]
            for step in range(3):
                with torch.autograd.profiler.profile(enabled=step == 2) as profile:
                    step_alike(models, optimizers, step)
            torch.testing.assert_close([whole(p) for p in models[0].parameters()], list(models[1].parameters()))
            # Only an orthogonalisation takes a norm, and the reference has made three.
            norms = sum(event.name == "aten::linalg_vector_norm" for event in profile.function_events)
            dist.all_reduce(ours := torch.tensor(norms - 3))
            assert ours == 3

    run(body, mode, 4)


def test_muon_with_more_matrices_than_ranks_and_some_that_are_not_sharded():
    def body():
        reference = torch.nn.Sequential(*(torch.nn.Linear(5 + index, 6 + index, bias=False) for index in range(8)))
        model = copy.deepcopy(reference)
        models = shoal.fully_shard(model, ignored_params={model[3].weight}), reference
        optimizers = [torch.optim.Muon(each.parameters(), 0.05) for each in models]
        for step in range(2):
            step_alike(models, optimizers, step)
        torch.testing.assert_close([whole(p) for p in model.parameters()], list(reference.parameters()))

    run(body, size=3)


@pytest.mark.parametrize("options", [{}, {"maximize": True, "weight_decay": 0.1, "eps": (1e-3, 2.0), "d": 2.0}])
def test_adafactor_has_the_weights_and_the_state_of_one_process(options):
    def body():
        for sizes in MESHES:
            models = layout_on(sizes).apply(make_model(SEED)), make_model(SEED)
            optimizers = [torch.optim.Adafactor(each.parameters(), 0.6, **options) for each in models]
            for step in range(4):
                step_alike(models, optimizers, step)
            torch.testing.assert_close([whole(p) for p in models[0].parameters()], list(models[1].parameters()))
            states = [torch.utils._pytree.tree_map(whole, each.state_dict()["state"]) for each in optimizers]
            torch.testing.assert_close(*states)

    run(body, size=4)


@pytest.mark.parametrize("kind", [torch.optim.Muon, torch.optim.Adafactor])
def test_flat_shards_are_refused(kind):
    def body():
        model = shoal.fully_shard(torch.nn.Linear(5, 4, bias=False), use_orig_params=False)
        optimizer = kind([torch.nn.Parameter(torch.zeros(2, 2))])
        optimizer.param_groups[0]["params"] = list(model.parameters())
        with pytest.raises(RuntimeError, match="use_orig_params=True"):
            optimizer.step()

    run(body)


def test_a_subclass_with_a_rule_of_its_own_keeps_it():
    class Signs(torch.optim.Muon):
        @torch.no_grad()
        def step(self):
            self._init_group(self.param_groups[0], parameters := [], gradients := [], [])
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.sub_(gradient.sign())

    def body():
        reference = torch.nn.Linear(5, 4, bias=False)
        models = shoal.fully_shard(copy.deepcopy(reference)), reference
        step_alike(models, [Signs(each.parameters()) for each in models], 0)
        torch.testing.assert_close(whole(models[0].weight), reference.weight)

    run(body)


def test_adafactor_resumes_where_a_factor_has_the_shape_of_its_matrix(tmp_path):
    def body():
        reference = torch.nn.Sequential(torch.nn.Linear(5, 1), torch.nn.Linear(1, 6))
        models = shoal.fully_shard(copy.deepcopy(reference)), reference
        optimizers = [torch.optim.Adafactor(each.parameters(), 0.1) for each in models]
        step_alike(models, optimizers, 0)
        shoal.save(tmp_path, models[0], optimizers[0])
        optimizers[0] = torch.optim.Adafactor(models[0].parameters(), 0.1)
        shoal.load(tmp_path, models[0], optimizers[0])
        step_alike(models, optimizers, 1)
        torch.testing.assert_close([whole(p) for p in models[0].parameters()], list(reference.parameters()))

    run(body)
