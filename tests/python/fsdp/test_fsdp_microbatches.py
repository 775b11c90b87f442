"""With microbatches, a job has the same bits in every layout. FSDP_TEST_SAME_BITS=N tries N for each stock model."""

import hashlib
import os
import random

import numpy
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import MODES, hybrid_mesh, run, whole

import harness
import shoal

LAYOUTS = int(os.environ.get("FSDP_TEST_SAME_BITS", "3"))
SIZES = {"hidden_size": 18, "num_hidden_layers": 2, "num_attention_heads": 3, "vocab_size": 53}
STOCK = {
    "gpt2": (transformers.GPT2LMHeadModel, transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)),
    "bert": (transformers.BertForMaskedLM, transformers.BertConfig(**SIZES, intermediate_size=31)),
    "llama": (
        transformers.LlamaForCausalLM,
        transformers.LlamaConfig(**SIZES, intermediate_size=31, attention_dropout=0.1),
    ),
}


def hash_of(model, norms):
    tensors = [whole(each).detach() for each in (*model.parameters(), *norms)]
    return hashlib.sha256(b"".join(each.float().numpy().tobytes() for each in tensors)).hexdigest()


def train(model, loss_of, count, optimizer=None):
    optimizer, norms = (optimizer or shoal.AdamW)(model.parameters(), 0.01), []
    for step in range(3):
        for index in shoal.microbatches(model, count, seed=step):
            loss_of(model, index).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
        optimizer.zero_grad()
    return hash_of(model, norms)


def train_stock(family, replicas=None, **options):
    torch.manual_seed(0)
    kind, config = STOCK[family]
    model = kind(config).train()
    if replicas:
        blocks = [
            each for each in model.modules() if type(each).__name__ in ("GPT2Block", "BertLayer", "LlamaDecoderLayer")
        ]
        for module in (*blocks, model):
            shoal.fully_shard(module, mesh=hybrid_mesh(replicas) if replicas > 1 else None, **options)

    def loss_of(model, index):
        tokens = torch.randint(53, (2, 5 + index))
        return model(tokens, labels=tokens).loss

    return train(model, loss_of, 7)


@pytest.mark.parametrize("family", STOCK)
def test_stock_models_have_one_hash_in_random_layouts(family):
    (expected,) = harness.run(lambda _: train_stock(family), 1, backend=None)
    chance = random.Random(family)
    for _ in range(LAYOUTS):
        size = chance.randint(1, 8)
        hosts = sorted(chance.choices(range(chance.randint(1, 4)), k=size))
        replicas = chance.choice([1, 1, *(count for count in range(1, size + 1) if size % count == 0)])
        options = {"reshard_after_forward": chance.choice([None, True, False])}
        mode = chance.choice(MODES[:2])
        hashes = run(lambda: train_stock(family, replicas, **options), mode, size, hosts=hosts)
        assert set(hashes) == {expected}, (size, hosts, replicas, options, mode)


class Odd(nn.Module):
    """Has a frozen layer, one that only some microbatches use, and one whose weight is used without a call."""

    def __init__(self, recomputes=None):
        super().__init__()
        torch.manual_seed(0)
        self.frozen, self.plain, self.recomputed, self.borrowed = (nn.Linear(13, 13) for _ in range(4))
        self.rare, self.recomputes = nn.Parameter(torch.ones(13)), recomputes
        self.frozen.requires_grad_(False)

    def forward(self, x, index):
        x = nn.functional.dropout(self.plain(self.frozen(x)).tanh())
        x = (
            self.recomputed(x)
            if self.recomputes is None
            else checkpoint(self.recomputed, x, use_reentrant=self.recomputes)
        )
        x = x.tanh() @ self.borrowed.weight
        return x * self.rare if index == 1 else x


def odd_loss(model, index):
    rows = torch.randn(3, 13) * random.random() + float(numpy.random.rand())
    with torch.no_grad():
        target = model(rows.flip(0), 0)
    return (model(rows, index) - target).float().square().mean()


def sharded(model, **options):
    for module in (model.frozen, model.plain, model.recomputed, model):
        shoal.fully_shard(module, **options)
    return model


VARIANTS = {
    "plain": {},
    "recomputed": {"recomputes": False},
    "reentrant": {"recomputes": True},
    "bf16": {"mp_policy": shoal.MixedPrecisionPolicy(torch.bfloat16)},
    "torch's adamw": {"optimizer": torch.optim.AdamW},
    "sgd": {"optimizer": lambda *args: torch.optim.SGD(*args, momentum=0.9, weight_decay=0.1)},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_ranks_without_a_microbatch_take_part(variant):
    options = dict(VARIANTS[variant])
    recomputes, optimizer = options.pop("recomputes", None), options.pop("optimizer", None)

    def body():
        return train(sharded(Odd(recomputes), **options), odd_loss, 4, optimizer)

    layouts = [("shared", 1), ("shared", 3), ("gathered", 3), ("gloo", 3), ("mirrored", 3), ("gathered", 5)]
    assert (
        len({each for mode, size in layouts[: 6 if variant == "plain" else 3] for each in run(body, mode, size)}) == 1
    )


def test_the_gradient_of_two_roots_is_the_mean_and_adds_to_an_earlier_one():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))

    def loss_of(model, index):
        return model(torch.full((1, 5), index / 3)).square().mean()

    def body():
        twin, model, seen = build(), build(), []
        shoal.fully_shard(model[0])
        shoal.replicate(model[2])
        for count in (5, 1):
            for index in shoal.microbatches(model, count, seed=7):
                seen.append(index)
                loss_of(model, index).backward()
            (sum(loss_of(twin, index) for index in range(count)) / count).backward()
        torch.testing.assert_close(*([whole(each.grad) for each in one.parameters()] for one in (model, twin)))
        norms = [whole(nn.utils.get_total_norm([each.grad for each in model.parameters()], p)) for p in (1, 2, 3)]
        flat = torch.cat([each.grad.flatten() for each in twin.parameters()])
        torch.testing.assert_close(norms, [flat.norm(p) for p in (1, 2, 3)])
        return seen

    assert run(body, size=2) == [[0, 2, 4, 0], [1, 3]]


def test_the_generators_follow_the_seed_and_the_index_and_are_put_back():
    def draw():
        return torch.rand(()).item(), random.random(), numpy.random.rand()

    def seed(number):
        torch.manual_seed(number), random.seed(number), numpy.random.seed(number)

    def body(rank):
        seed(rank)
        drawn = {(step, index): draw() for step in (0, 1) for index in shoal.microbatches(nn.Identity(), 3, seed=step)}
        after = draw()
        seed(rank)
        assert after == draw()
        return drawn

    (alone,), (first, second) = harness.run(body, 1, backend=None), harness.run(body, 2)
    assert first | second == alone
    assert len({number for numbers in alone.values() for number in numbers}) == 18


@pytest.mark.parametrize("fault", ["twice", "no sync", "hook", "unsharded", "part of the ranks", "another seed"])
def test_what_would_depend_on_the_layout_is_refused(fault):
    def body():
        model = nn.Linear(3, 3)
        if fault != "unsharded":
            shoal.fully_shard(model, mesh=hybrid_mesh(2)["shard"] if fault == "part of the ranks" else None)
        if fault == "no sync":
            model.set_requires_gradient_sync(False)
        if fault == "hook":
            model.weight.register_hook(torch.tanh)
        with pytest.raises((RuntimeError, ValueError), match="microbatch"):
            for _ in shoal.microbatches(model, 4, seed=dist.get_rank() if fault == "another seed" else 0):
                for _ in range(2 if fault == "twice" else 1):
                    model(torch.ones(3)).sum().backward()

    run(body)


def test_batch_statistics_are_named():
    def body():
        model = shoal.fully_shard(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
        with pytest.warns(UserWarning, match="changed the buffer 1.num_batches_tracked"):
            train(model, lambda model, _: model(torch.randn(4, 3)).square().mean(), 2)

    run(body)
