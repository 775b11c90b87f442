"""The two worlds in which a random program runs: one process that sees all ranks' batches, and the sharded job."""

import copy
import functools
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from program_actions import LAYERS
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint
from twins import local, rows_like

import shoal

WIDTH, ROWS = 5, 2


class Skip(Exception):
    """The statement makes no sense at this point, and has done nothing."""


class Planned(Exception):
    """What a program raises on purpose."""


class Layer(nn.Linear):
    def forward(self, x):
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return nn.functional.linear(x, self.weight.to(x.dtype), bias)


class Model(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(()))
        self.first, self.second, self.third = (Layer(WIDTH, WIDTH) for _ in range(3))
        self.head = Layer(WIDTH, 1)
        self.extra = nn.Identity()
        if tied:
            self.third.weight = self.first.weight

    def forward(self, x, body_only=False):
        for layer in (self.first, self.second, self.extra, self.third):
            x = x + torch.tanh(layer(x))
        x = (x * self.gain).to(self.head.weight.dtype)
        return x if body_only else self.head(x)


@functools.cache
def _values(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 2


def values(shape, seed, dtype=torch.float32):
    return _values(tuple(shape), seed).to(dtype, copy=True)


@functools.cache
def _mesh(replicas):
    ranks = dist.get_world_size()
    return init_device_mesh("cpu", (replicas, ranks // replicas) if replicas > 1 else (ranks,))


def loss(output):
    return (output.float().tanh() - 0.5).square().mean() / 2


def assign(parameter, value):
    parameter.data = value


def halve_gradient(parameter):
    if parameter.requires_grad:  # Torch also calls it for a parameter that was frozen after its use.
        parameter.grad.mul_(0.5)


def fitting(tensor, parameter):
    if tensor is None or (tensor.shape, tensor.dtype) != (parameter.shape, parameter.dtype):
        raise Skip
    return tensor


class Plain:
    """Its public methods, and the names in `scope`, are what programs may use."""

    def __init__(self, layout, folder):
        self.layout, self.folder = layout, folder
        self.seen, self.hooked, self.unsynced, self.keeps_weights, self.stored = [], False, False, False, None
        model = self._make_model()
        self.scope = {name: getattr(self, name) for name in dir(type(self)) if not name.startswith("_")}
        self.scope.update(torch=torch, nn=nn, copy=copy, functional_call=functional_call, checkpoint=checkpoint)
        self.scope.update(loss=loss, assign=assign, halve_gradient=halve_gradient, fitting=fitting, kept={})
        self.scope.update(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1))

    def _make_model(self):
        model = Model(self.layout["tied"])
        for seed, parameter in enumerate(model.parameters()):
            parameter.data = values(parameter.shape, seed)
        return model

    def x(self, seed):
        return values((dist.get_world_size() * ROWS, WIDTH), seed)

    def see(self, value):
        self.seen.append(value.detach().clone())

    def train(self, model, seed):
        loss(model(self.x(seed))).backward()

    def train_in_chunks(self, model, seed):
        hidden = model(self.x(seed), body_only=True)
        detached = hidden.detach().requires_grad_()
        for index in range(ROWS):
            loss(model.head(detached[index::ROWS])).backward()
        hidden.backward(detached.grad)

    def whole_like(self, parameter, seed):
        return values(parameter.shape, seed, parameter.dtype)

    def like(self, parameter, seed, inside_larger=False, transposed=False):
        tensor = rows_like(parameter, self.whole_like(parameter, seed)).clone()
        if inside_larger:
            tensor = torch.stack([tensor, tensor])[1]
        if transposed and tensor.dim() == 2:
            tensor = tensor.T.contiguous().T
        return DTensor(tensor, parameter._spec, requires_grad=False) if isinstance(parameter, DTensor) else tensor

    def replace(self, model, name, parameter):
        old = model.get_parameter(name)
        for module in model.modules():
            for key in [key for key, value in module._parameters.items() if value is old]:
                setattr(module, key, parameter)

    def tie(self, model):
        """A load with `assign` ends a tie in one process. Shoal keeps it."""
        if self.layout["tied"]:
            model.third.weight = model.first.weight

    def fresh_layer(self, model, seed):
        layer = Layer(WIDTH, WIDTH, bias=False)
        layer.weight.data = values((WIDTH, WIDTH), seed)
        return layer

    def hook(self, register, function):
        register(function)
        self.hooked = True

    @contextmanager
    def during(self, layer, action, writes=False):
        if writes and not self.layout["writes_weights"]:
            raise Skip

        def before(module, _):
            action(module)

        with layer.register_forward_pre_hook(before):
            yield

    @contextmanager
    def raises_in(self, layer, moment):
        """What a failed backward leaves in the gradients depends on the order of its nodes, so they are cleared."""

        def fail(*_):
            raise Planned

        def after(_module, _inputs, output):
            if moment == "forward":
                fail()
            if output.requires_grad:
                output.register_hook(fail)

        try:
            with layer.register_forward_hook(after):
                yield
        except Planned:
            if moment == "backward":
                self.scope["model"].zero_grad(set_to_none=False)  # For their aliases.
                self.scope["model"].zero_grad()

    @contextmanager
    def no_sync(self, model):
        if self.hooked:
            raise Skip  # A hook on a shard sees the sum of the unsynced gradients, once.
        self._set_sync(model, False)
        yield
        self._set_sync(model, True)
        self.unsynced = True

    def _set_sync(self, model, sync):
        pass

    def keep_weights_after_backward(self, model):
        pass

    def shard(self, module):
        return module

    def summoned(self, model):
        return nullcontext()

    def unsharded(self, layer):
        return nullcontext()

    def save(self, model):
        self.stored = copy.deepcopy(model.state_dict())

    def load(self, model):
        kinds = [
            {name: value.dtype for name, value in state.items()} for state in (self.stored or {}, model.state_dict())
        ]
        if kinds[0] != kinds[1]:
            raise Skip
        model.load_state_dict(self.stored)
        model.zero_grad()  # A checkpoint leaves nothing of the run before it.


class Sharded(Plain):
    def _make_model(self):
        layout = self.layout
        filled = super()._make_model()
        model = filled
        if layout["from_meta"]:
            with torch.device("meta"):
                model = Model(layout["tied"])
        for name in LAYERS:
            if name in layout["units"]:
                self.shard(getattr(model, name), layout["units"][name])
        self.shard(model)
        if layout["from_meta"]:
            model.to_empty(device="cpu").load_state_dict(filled.state_dict())
        return model

    def shard(self, module, how="sharded"):
        layout = self.layout
        common = {
            "mesh": _mesh(layout["replicas"]),
            # A cast to float64 takes the paths of mixed precision, and changes no result by much.
            "mp_policy": shoal.MixedPrecisionPolicy(param_dtype=torch.float64 if layout["casts"] else None),
            "offload_policy": shoal.CPUOffloadPolicy(pin_memory=False) if layout["offloads"] else shoal.OffloadPolicy(),
            "use_orig_params": layout["use_orig_params"],
            "writes_weights": layout["writes_weights"],
        }
        if how == "replicated":
            return shoal.replicate(module, **common)
        reshard = layout["reshard_after_forward"]
        fits = isinstance(reshard, bool | None) or common["mesh"].shape[-1] % reshard == 0
        return shoal.fully_shard(module, reshard_after_forward=reshard if fits else None, **common)

    def x(self, seed):
        return super().x(seed)[dist.get_rank() * ROWS :][:ROWS]

    def see(self, value):
        super().see(local(value))

    def _set_sync(self, model, sync):
        model.set_requires_gradient_sync(sync)

    def keep_weights_after_backward(self, model):
        model.set_reshard_after_backward(False)
        self.keeps_weights = True

    def summoned(self, model):
        return shoal.summon_full_params(model)

    @contextmanager
    def unsharded(self, layer):
        unit = layer if isinstance(layer, shoal.FSDPModule) else self.scope["model"]
        unit.unshard()
        yield
        unit.reshard()

    def save(self, model):
        self.stored = self.folder / "checkpoint"
        shoal.save(self.stored, model)

    def load(self, model):
        shoal.load(self.stored, model)
