"""The three worlds in which a random program runs: one process that sees all ranks' batches, FSDP2, and Shoal."""

import copy
import functools
import itertools
import re
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import program_model
import torch
import torch.distributed as dist
from program_model import ROWS, WIDTH, Layer, Model, Skip, trainable, values, whole_like
from program_writer import NAMES
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable import replicate_with_fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.tensor import DTensor
from torch.func import functional_call
from twins import cpu_mesh, factor_every_matrix, hybrid_mesh, local, rows_like

import shoal
import shoal.checkpoint  # Each rank would import it again.

# An unsynced gradient is not in `grad` yet, and a failure or a load drops it.
NEEDS_SYNCED_GRADIENTS = re.compile(
    r"\.grad\b|optimizer(?!\.zero_grad\(\))|clip_grad|hook\(|raises_in|kept\[|load\(|inputs=|extra|twin|deepcopy"
)
SYNCS = re.compile(r"^(train\(model|loss\(model\(|with finalized|(model|optimizer)\.zero_grad\(\))", re.MULTILINE)
# After a forward the modules may hold whole parameters, which are not the ones that train.
NEEDS_SHARDS = re.compile(r"^(?!hidden =).*(model\.(gain|\w+\.(weight|bias|requires_grad_))|parameters\(\))")


class Planned(Exception):
    """What a program raises on purpose."""


class Value(NamedTuple):
    """The rows of a tensor that come `index`th when it is cut into `parts`."""

    shape: tuple
    numbers: list
    index: int = 0
    parts: int = 1
    # For a parameter, its dtype and whether it trains.
    kind: str = ""


def _value_of(tensor, kind=""):
    if tensor is None:
        return None
    index, parts = 0, 1
    if isinstance(tensor, DTensor) and not tensor._spec.placements[-1].is_replicate():
        index, parts = tensor._spec.mesh.get_coordinate()[-1], tensor._spec.mesh.size(-1)
    rows = local(tensor)
    if not rows.untyped_storage().nbytes() and rows.numel():
        raise RuntimeError("A tensor that the program holds has lost its memory")
    shape, numbers = tuple(rows.shape), rows.tolist()
    flat = list(itertools.chain(*numbers)) if len(shape) == 2 else numbers if shape else [numbers]
    return Value(shape, flat, index, parts, kind)


def _held_by(model, prefix=""):
    """The tensors in a model's places for parameters, a tied one under each of its names."""
    for path, module in model.named_modules(prefix=prefix):
        for key, parameter in module._parameters.items():
            if parameter is not None:
                yield f"{path}.{key}" if path else key, parameter


def _mean_over_ranks(gradient):
    total = gradient.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total / dist.get_world_size()


def _reduce_by_hand(layer, *_):
    if layer.weight.requires_grad and not layer.weight._backward_hooks:
        layer.weight.register_hook(_mean_over_ranks)


@functools.cache
def _compiled(statement):
    return compile(statement, "<program>", "exec")


@functools.cache
def _mesh(replicas):
    return hybrid_mesh(replicas) if replicas > 1 else cpu_mesh()


class Plain:
    """Programs may use its public methods, and what program_model.py has."""

    # Of the batches that all ranks see together, this side has the `_index`th of `_parts`.
    _index, _parts = 0, 1

    def __init__(self, layout, ranks, folder):
        self.layout, self.ranks, self.folder = layout, ranks, folder
        self.seen, self.hooked, self.unsynced, self.stored, self.other = [], False, False, None, None
        # False once the program has done what the docs say is not as in one process.
        self.is_promised = True
        self.scope = vars(program_model) | {name: getattr(self, name) for name in dir(type(self)) if name[0] != "_"}
        self.scope.update(copy=copy, functional_call=functional_call, kept={})

    def build(self):
        model = Model(self.layout, self._shift())
        return model, torch.optim.SGD(model.parameters(), 0.1)

    def _shift(self):
        """What the buffer should have once the model is sharded."""
        return self.x(100)[:, :1] if self.layout.buffers == "own" else self._all_rows(values((ROWS, 1), 0))

    def _all_rows(self, rows):
        return rows.repeat(self.ranks // self._parts, 1)

    def lacks_sync(self, statement):
        if statement.startswith("train(model"):
            return False
        drops_from_aliases = "zero_grad" in statement and self.scope["kept"]
        return self.unsynced and bool(NEEDS_SYNCED_GRADIENTS.search(statement) or drops_from_aliases)

    def execute(self, statement):
        if self.lacks_sync(statement):
            self.is_promised = False
        exec(_compiled(statement), self.scope)
        if SYNCS.search(statement):
            self.unsynced = False

    def observe(self):
        """What must be equal on all sides. Looks without changing an engine's state, which would hide faults."""
        found = {f"result {index}": value for index, value in enumerate(self.seen)}
        self.seen = []
        if not self.unsynced:
            found |= {f"kept[{slot!r}]": _value_of(tensor) for slot, tensor in self.scope["kept"].items()}
        model, others = self.scope["model"], _held_by(self.other, "other") if self.other else ()
        for name, parameter in (*_held_by(model), *others):
            if self._trains(parameter) or (name == "extra.weight" and type(model.extra) is Layer):
                found[name] = _value_of(parameter, f"{parameter.dtype}, requires_grad={parameter.requires_grad}")
                if not self.unsynced:
                    found[f"the gradient of {name}"] = _value_of(parameter.grad)
        return found

    def _trains(self, parameter):
        return True

    def _own_rows(self, rows):
        return rows if self._parts == 1 else rows[self._index * ROWS :][:ROWS]

    def x(self, seed):
        return self._own_rows(values((self.ranks * ROWS, WIDTH), seed))

    def see(self, rows):
        """For a result with a row for each of the batch's."""
        self.seen.append(_value_of(local(rows))._replace(index=self._index, parts=self._parts))

    def see_all(self, tensor):
        """For a result that all ranks have whole."""
        self.seen.append(_value_of(tensor.detach()))

    def facts(self, weight):
        """What code may branch on, for a weight that it computes with."""
        is_double = weight.dtype == torch.float64 or (self.layout.casts and type(self) is Plain)
        return torch.tensor([isinstance(weight, DTensor), is_double, *program_model.own(weight).shape])

    def on_rank(self, rank, value):
        return None

    def batches(self, rank):
        """For each row, how many batches its rank evaluates. `rank` has none."""
        return self._own_rows((torch.arange(self.ranks).repeat_interleave(ROWS)[:, None] - rank) % self.ranks)

    def evaluate(self, model, seed, counts):
        return sum((model(self.x(seed + index)) * (index < counts) for index in range(counts.max())), 0.0 * counts)

    def train(self, model, seed):
        program_model.loss(model(self.x(seed))).backward()

    def body(self, model, seed):
        """The hidden states, for code that goes on to compute with the root's weights."""
        if self.layout.root_reshards:
            if self.layout.careful:
                raise Skip
            self.is_promised = False
        return model(self.x(seed), body_only=True)

    def train_in_chunks(self, model, seed):
        if self.hooked:
            raise Skip  # The chunks' gradients wait for the last backward, so a hook sees their sum.
        hidden = self.body(model, seed)
        detached = hidden.detach().requires_grad_()
        for index in range(ROWS):
            program_model.loss(model.head(detached[index::ROWS])).backward()
        hidden.backward(detached.grad)

    def second_root(self):
        if self.other is None:
            self.other = nn.Sequential(self.shard(Layer(1, WIDTH, 9)), nn.Tanh(), Layer(WIDTH, WIDTH, 11))
            self.shard(self.other)
        return self.other

    def reduced_by_hand(self, layer):
        if self.layout.by_name:
            raise Skip  # Named directly, Shoal refuses a trainable parameter that no unit has.
        if self._parts > 1:
            _reduce_by_hand(layer)
            # A load with `assign` brings a new parameter.
            layer.register_load_state_dict_post_hook(_reduce_by_hand)
        return layer

    def like(self, parameter, seed, inside_larger=False, transposed=False):
        tensor = rows_like(parameter, whole_like(parameter, seed)).clone()
        if inside_larger:
            tensor = torch.stack([tensor, tensor])[1]
        if transposed and tensor.dim() == 2:
            tensor = tensor.T.contiguous().T
        return DTensor(tensor, parameter._spec, requires_grad=False) if isinstance(parameter, DTensor) else tensor

    def tie(self, model):
        """A load with `assign` ends a tie in one process. Shoal keeps it."""
        if self.layout.tied:
            model.third.weight = model.first.weight

    def hook(self, register, function):
        trainable(register.__self__)
        register(function)
        self.hooked = True

    @contextmanager
    def seeded(self, seed, parameter):
        if type(self) is Plain and not parameter.is_contiguous():
            raise Skip  # The order of the draws follows the strides.
        torch.default_generator.manual_seed(seed)
        yield

    @contextmanager
    def during(self, layer, action, writes=False):
        if writes and not self.layout.writes_weights:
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
    def no_sync(self, model, keeps_weights=False):
        if self.hooked:
            raise Skip  # A hook on a shard sees the sum of the unsynced gradients, once.
        with self._unsynced(model, keeps_weights):
            yield
        self.unsynced = True

    def _unsynced(self, model, keeps_weights):
        return nullcontext()

    def finalized(self, model):
        """Gradients are reduced by `finalize_backward`, and until then the modules hold whole parameters."""
        return self.no_sync(model, keeps_weights=True)

    def give_gradient(self, parameter, seed):
        """Each rank assigns another gradient to the whole parameter."""
        if parameter.requires_grad:
            seeds = range(seed, seed + self.ranks)[self._index :: self._parts]
            mean = sum(whole_like(parameter, each) for each in seeds) / len(seeds)
            parameter.grad = mean.to(getattr(parameter, "grad_dtype", None) or parameter.dtype)

    def keeping_weights(self, model, unshard=False):
        if self.layout.writes_weights:
            raise Skip  # Each forward of such a unit is a collective.
        return nullcontext()

    def keep_weights_after_backward(self, model):
        pass

    def shard(self, module):
        return module

    def reshard(self, model):
        pass

    def reshard_if_whole(self, model):
        pass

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


def _units_in(model):
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]


class Stock(Plain):
    """Names only PyTorch."""

    def __init__(self, layout, ranks, folder):
        super().__init__(layout, ranks, folder)
        self._index, self._parts = dist.get_rank(), ranks
        self.reshards_after_backward = True

    def build(self):
        layout, rank = self.layout, dist.get_rank()
        model = Model(layout, self._shift() + rank * (layout.buffers == "first"))
        state = model.state_dict()
        is_meta = layout.meta == "all" or (layout.meta == "others" and rank > 0)
        if is_meta:
            model.to("meta")
            self.tie(model)
        for name, how in layout.units:
            self.shard(getattr(model, name), how, layout.reshard_after_forward)
        self.shard(model, "sharded", True if layout.root_reshards else None)
        if is_meta:
            model.to_empty(device="cpu").shift.copy_(self._shift())
        if layout.meta == "all":
            self._load_whole(model, state)
        elif layout.meta == "others":
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
            set_model_state_dict(model, {} if rank else state, options=options)
        return model, torch.optim.SGD(model.parameters(), 0.1)

    def _load_whole(self, model, state):
        shards = model.state_dict().items()
        model.load_state_dict(
            {name: DTensor(rows_like(each, state[name]), each._spec, requires_grad=False) for name, each in shards}
        )

    def shard(self, module, how="sharded", reshard_after_forward=None):
        layout = self.layout
        options = {
            "mesh": _mesh(layout.replicas),
            # A cast to float64 takes the paths of mixed precision, and changes no result by much.
            "mp_policy": fsdp.MixedPrecisionPolicy(param_dtype=torch.float64 if layout.casts else None),
            "offload_policy": fsdp.CPUOffloadPolicy(pin_memory=False) if layout.offloads else fsdp.OffloadPolicy(),
        }
        if how == "replicated":
            return self._replicate(module, options)
        return self._fully_shard(module, options | {"reshard_after_forward": reshard_after_forward})

    def _replicate(self, module, options):
        return replicate_with_fsdp.replicate(module, **options | {"mesh": _mesh(1)})

    def _fully_shard(self, module, options):
        return fsdp.fully_shard(module, **options)

    def execute(self, statement):
        if NEEDS_SHARDS.search(statement) and self._holds_whole(self.scope["model"]):
            self.is_promised = False
        super().execute(statement)

    def _holds_whole(self, model):
        return any(name in NAMES and not self._trains(each) for name, each in _held_by(model))

    def _trains(self, parameter):
        # With a group size for `reshard_after_forward`, FSDP2 puts a DTensor of a third mesh in the module.
        return isinstance(parameter, DTensor) and parameter._spec.mesh.ndim <= 1 + (self.layout.replicas > 1)

    def on_rank(self, rank, value):
        return value if rank == dist.get_rank() else None

    @contextmanager
    def _unsynced(self, model, keeps_weights):
        model.set_requires_gradient_sync(False)
        model.set_reshard_after_backward(self.reshards_after_backward and not keeps_weights)
        yield
        model.set_requires_gradient_sync(True)
        model.set_reshard_after_backward(self.reshards_after_backward)

    @contextmanager
    def finalized(self, model):
        model.set_manual_backward_finalization(True)
        with super().finalized(model):
            yield
        model.finalize_backward()
        model.set_manual_backward_finalization(False)

    @contextmanager
    def keeping_weights(self, model, unshard=False):
        layout = self.layout
        reshards = {getattr(model, name): layout.reshard_after_forward is not False for name, _ in layout.units}
        reshards[model] = layout.root_reshards
        # FSDP2's replicated units do not take the setting.
        replicated = [getattr(model, name) for name, how in layout.units if how == "replicated" and not layout.by_name]
        units = [unit for unit in _units_in(model) if unit not in replicated]
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
        for unit in _units_in(model) if unshard else ():
            unit.unshard()
        yield
        for unit in units:
            unit.set_reshard_after_forward(reshards.get(unit, True), recurse=False)
        self.reshard(model)

    def keep_weights_after_backward(self, model):
        self.reshards_after_backward = False
        model.set_reshard_after_backward(False)

    def reshard(self, model):
        for unit in _units_in(model):
            unit.reshard()

    def reshard_if_whole(self, model):
        if self._holds_whole(model):
            self.reshard(model)

    @contextmanager
    def unsharded(self, layer):
        unit = layer if isinstance(layer, fsdp.FSDPModule) else self.scope["model"]
        unit.unshard()
        yield
        unit.reshard()

    def summoned(self, model):
        raise NotImplementedError("FSDP2 has no such function")

    save = load = summoned


class Shoal(Stock):
    """Runs under the switch, and calls Shoal's own functions if the layout says so."""

    def build(self):
        if self.layout.reduction == "whole":
            shoal._C.fsdp.set_factoring_limits(1 << 20, 1 << 20, 1 << 20, 1, 0)
        else:
            factor_every_matrix(stacked_share=100 * (self.layout.reduction == "stacked"))
        return super().build()

    def _load_whole(self, model, state):
        if self.layout.by_name:
            model.load_state_dict(state)
        else:
            super()._load_whole(model, state)

    def _own_options(self):
        layout = self.layout
        options = {"use_orig_params": not layout.flat, "writes_weights": layout.writes_weights}
        return options if layout.buffers == "equal" else options | {"sync_buffers": layout.buffers == "first"}

    def _replicate(self, module, options):
        if not self.layout.by_name:
            return super()._replicate(module, options)
        return shoal.replicate(module, **options, **self._own_options())

    def _fully_shard(self, module, options):
        if not self.layout.by_name:
            return super()._fully_shard(module, options)
        return shoal.fully_shard(module, **options, **self._own_options())

    def summoned(self, model):
        return shoal.summon_full_params(model)

    def save(self, model):
        shoal.save(self.folder / "checkpoint", model)

    def load(self, model):
        shoal.load(self.folder / "checkpoint", model)
