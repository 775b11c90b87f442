"""Writes random programs of what users do to a model. A program is a list of Python statements."""

import random
import re
from dataclasses import dataclass

LAYERS = ("first", "second", "third", "head")
NAMES = (*(f"{layer}.{key}" for layer in LAYERS for key in ("weight", "bias")), "gain")

# Each has a weight and a template. P and Q are parameters, N is the name of P, L is a layer, K is a slot for a tensor,
# and S is a seed.
ANY_MODEL = [
    (30, "train(model, S); optimizer.step(); optimizer.zero_grad()"),
    (12, "train(model, S)"),
    (6, "optimizer.step()"),
    (3, "optimizer.zero_grad()"),
    (2, "optimizer.zero_grad(set_to_none=False)"),
    (3, "model.zero_grad()"),
    (2, "optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)"),
    (1, "optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)"),
    (1, "optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3, fused=True)"),
    (5, "with no_sync(model): train(model, S)"),
    (3, "pending = loss(model(x(S))); see(model(x(S + 1))); pending.backward()"),
    (2, "pending = loss(model(x(S)))"),
    (4, "pending.backward(); del pending"),
    (1, "once = loss(model(x(S))); once.backward(retain_graph=True); once.backward()"),
    (2, "loss(model.head(model(x(S), body_only=True))).backward()"),
    (2, "train_in_chunks(model, S)"),
    (1, "loss(checkpoint(model, x(S), use_reentrant=False)).backward()"),
    (6, "with torch.no_grad(): see(model(x(S)))"),
    (2, "with torch.inference_mode(): see(model(x(S)))"),
    (1, "see(torch.func.jvp(model, (x(S),), (x(S + 1),))[1])"),
    (1, "see(torch.func.grad(lambda each: model(each).sum())(x(S)))"),
    (1, "with torch.no_grad(): see(torch.vmap(model)(x(S)))"),
    (2, "torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)"),
    (2, "model.double()"),
    (2, "model.float()"),
    (2, "model.to('cpu')"),
    (2, "saved = {name: value.clone() for name, value in model.state_dict().items()}"),
    (3, "model.load_state_dict(saved)"),
    (1, "save(model)"),
    (2, "load(model)"),
    (2, "with summoned(model): P.data.mul_(0.5)"),
    (1, "with summoned(model), torch.no_grad(): see(model(x(S)))"),
    (1, "twin = copy.deepcopy(model)"),
    (2, "train(twin, S); torch.optim.SGD(twin.parameters(), 0.1).step(); see(twin(x(S)))"),
    (0.5, "model, optimizer = copy.deepcopy((model, optimizer))"),
    (2, "with unsharded(model.L), torch.no_grad(): see(model(x(S)))"),
    (1, "with unsharded(model.L): train(model, S)"),
    (2, "keep_weights_after_backward(model)"),
    (2, "with raises_in(model.L, 'forward'): train(model, S)"),
    (1, "with raises_in(model.L, 'backward'): train(model, S)"),
    (2, "with during(model.L, lambda layer: layer.weight.detach().numpy()): train(model, S)"),
    (1, "with during(model.L, lambda layer: model.zero_grad()): train(model, S)"),
    (2, "with during(model.L, lambda layer: layer.weight.data.mul_(0.9), writes=True): train(model, S)"),
    (2, "with during(model.L, lambda layer: assign(layer.bias, layer.bias.data / 2), writes=True): train(model, S)"),
    (0.2, "with during(model.L, lambda layer: layer.weight.data.mul_(0.9)): train(model, S)"),
    (1, "model.extra = shard(fresh_layer(model, S)); optimizer = torch.optim.SGD(model.parameters(), 0.1)"),
    (1, "model.extra = fresh_layer(model, S).requires_grad_(False)"),
    (0.1, "model.extra = fresh_layer(model, S)"),
]
ORIGINAL_PARAMETERS = [
    (3, "kept[K] = P"),
    (3, "kept[K] = P.detach()"),
    (3, "kept[K] = P.data"),
    (3, "kept[K] = model.state_dict()['N']"),
    (2, "kept[K] = P.detach().clone()"),
    (3, "kept[K] = P.grad"),
    (4, "with torch.no_grad(): kept[K].mul_(0.8)"),
    (2, "kept[K].data.add_(0.1)"),
    (2, "with torch.no_grad(): P.copy_(like(P, S))"),
    (2, "P.data.copy_(like(P, S))"),
    (1, "P.data *= 0.9"),
    (3, "P.data = like(P, S)"),
    (1, "P.data = like(P, S, inside_larger=True)"),
    (1, "P.data = like(P, S, transposed=True)"),
    (2, "kept[K] = like(P, S); P.data = kept[K]"),
    (2, "P.data = fitting(kept[K], P).data"),
    (1, "P.data, Q.data = fitting(Q, P).data, P.data"),
    (1, "P.data = fitting(Q, P).data"),
    (2, "old = P.data; P.data = like(P, S); see(model(x(S))); P.data = old"),
    (2, "with torch.no_grad(): see(functional_call(model, {'N': like(P, S)}, x(S)))"),
    (1, "with torch.no_grad(): see(functional_call(model, {'N': fitting(kept[K], P).detach()}, x(S)))"),
    (1, "loss(functional_call(model, {'N': whole_like(P, S)}, x(S))).backward()"),
    (1, "model.load_state_dict(saved, assign=True); tie(model); optimizer = torch.optim.SGD(model.parameters(), 0.1)"),
    (1, "replace(model, 'N', nn.Parameter(like(P, S))); optimizer = torch.optim.SGD(model.parameters(), 0.1)"),
    (1, "model.L.to('cpu')"),
    (1, "model.L.double()"),
    (3, "P.requires_grad_(False)"),
    (3, "P.requires_grad_(True)"),
    (1, "model.L.requires_grad_(False)"),
    (2, "with during(model.L, lambda layer: P.requires_grad_(False)): train(model, S)"),
    (2, "with during(model.L, lambda layer: P.requires_grad_(True)): train(model, S)"),
    (1, "with summoned(model): P.requires_grad_(False)"),
    (2, "P.grad = None"),
    (2, "P.grad = like(P, S)"),
    (1, "P.grad = like(P, S, transposed=True)"),
    (1, "P.grad.data = like(P, S)"),
    (1, "P.grad.mul_(0.5)"),
    (1, "hook(P.register_hook, lambda gradient: gradient.clamp(-0.02, 0.02))"),
    (1, "hook(P.register_post_accumulate_grad_hook, halve_gradient)"),
    (1, "loss(model(x(S))).backward(inputs=[P])"),
    (1, "loss(nn.functional.linear(model(x(S), body_only=True), model.head.weight)).backward()"),
    (1, "loss(model(x(S), body_only=True) @ model.head.weight.T).backward()"),
    (0.1, "see(torch.autograd.grad(loss(model(x(S))), [P])[0])"),
]


@dataclass(frozen=True)
class Program:
    seed: int
    # For `shard_model`.
    layout: dict
    lines: tuple

    def __str__(self):
        return "\n".join([f"# Program {self.seed}, sharded with {self.layout}", *self.lines])


def write_program(seed, ranks):
    rng = random.Random(seed)
    layout = {
        "units": {layer: rng.choice(["sharded"] * 4 + ["replicated"]) for layer in LAYERS[:3] if rng.random() < 0.7},
        "tied": rng.random() < 0.2,
        "replicas": rng.choice([count for count in range(1, ranks + 1) if ranks % count == 0] + [1, 1]),
        "reshard_after_forward": rng.choice([None, None, True, False] + [2] * (ranks == 4)),
        "use_orig_params": rng.random() < 0.85,
        "casts": rng.random() < 0.3,
        "offloads": rng.random() < 0.1,
        "writes_weights": rng.random() < 0.15,
        "from_meta": rng.random() < 0.1,
    }
    weights, templates = zip(*ANY_MODEL, *ORIGINAL_PARAMETERS * layout["use_orig_params"], strict=True)
    # A program that keeps to few parameters has more actions that meet.
    names = rng.sample(NAMES, rng.choice([1, 2, 4]))
    replicated = {name for name in NAMES if layout["units"].get(name.partition(".")[0]) == "replicated"}
    chosen = rng.choices(templates, weights, k=rng.randint(6, 24))
    if any("fused" in template for template in chosen):
        # A fused step ignores strides, so it goes wrong in one process too.
        chosen = [template for template in chosen if "transposed" not in template]
    return Program(seed, layout, tuple(_fill(template, rng, names, replicated) for template in chosen))


def _fill(template, rng, names, replicated):
    name = rng.choice(names)
    similar = [other for other in NAMES if other.rpartition(".")[2] == name.rpartition(".")[2]]
    if rng.random() < 0.8:
        similar = [other for other in similar if (other in replicated) == (name in replicated)]
    words = {
        "P": f"model.{name}",
        "Q": f"model.{rng.choice(similar)}",
        "N": name,
        "L": rng.choice(LAYERS),
        "K": str(rng.randrange(2)),
        "S": str(rng.randrange(100)),
    }
    return re.sub(r"\b[PQNLKS]\b", lambda match: words[match[0]], template)
