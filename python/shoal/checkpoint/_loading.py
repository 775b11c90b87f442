"""The steps of a load that the C++ side calls back."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from shoal._C import checkpoint as native
from shoal._torch.optimizers import step_with
from shoal.checkpoint import _generators, _model, _optimizer, _overrides, _quantized_state, _sharded, _ties, _values
from shoal.checkpoint._errors import CheckpointError
from shoal.checkpoint._hugging_face import _initial_values, _origin


class Loading:
    """What every load does to the model. The steps come in this order, and only the last changes what it computes."""

    def __init__(self, model: nn.Module) -> None:
        self._given = self._model = model
        self._items: list[_model.ModelTensor] = []
        self._ties: dict[str, _ties.Tie] = {}
        # A list, if the load may bring the values of buffers that are not persistent.
        self._unfilled: list[str] | None = None

    def steps(self) -> native.LoadSteps:
        return native.LoadSteps(self.describe, self.untie, self.allocate, self.accept, self.install)

    @_model.collector_paused()
    def describe(self) -> native.JobState:
        self._model = _model.unwrap(self._given)
        self._items = _model.model_tensors(self._model)
        # DDP would not reduce the gradient of a parameter that came after it.
        in_ddp = any(isinstance(module, nn.parallel.DistributedDataParallel) for module in self._given.modules())
        self._ties = {} if in_ddp else _ties.separable_ties(self._model, self._items)
        state = self._describe_job()
        state.separable = set(self._ties)
        return state

    def untie(self, names: set[str]) -> None:
        made = _ties.untie(self._model, {name: self._ties[name] for name in names & set(self._ties)})
        if any(old.is_meta for old, _, _ in made):
            # Allocating swaps tensors, which torch refuses once step_with has made weak references to them.
            self._items = _model.model_tensors(self._model)
            self.allocate()
        for old, new, name in made:
            step_with(old, new, name)

    def allocate(self) -> None:
        _initial_values.fill_buffers(self._model, self._items)
        _model.allocate(self._model, self._unfilled)

    def accept(self, loaded: native.Loaded) -> None:
        """Decodes and checks what a checkpoint holds beside the model's tensors."""

    def install(self) -> None:
        for item in self._items:
            if item.chunks and item.inner is not None:
                item.chunks.unpack(item.inner, item.tensor)
        _model.forget_passes(self._model)

    def _describe_job(self) -> native.JobState:
        return native.JobState([item.describe() for item in self._items], [], {}, None)


class CheckpointLoading(Loading):
    documents: tuple[str, ...] = (
        "extra",
        "modules",
        "state_dict",
        "origin",
        _generators.PYTHON,
        _generators.NUMPY,
        _quantized_state.DOCUMENT,
    )

    def __init__(self, model: nn.Module, optimizer: _optimizer.Optimizers) -> None:
        super().__init__(model)
        self._optimizer = optimizer
        self._installers: list[Callable[[], None]] = []
        self._values: dict[str, Any] = {}
        self._entries: dict[str, Any] = {}
        self._salts: dict[str, int] = {}
        self._finish_values: Callable[[], None] = lambda: None

    @property
    def extra(self) -> dict[str, Any]:
        return dict(self._values.get("extra", {}))

    @_model.collector_paused()
    def accept(self, loaded: native.Loaded) -> None:
        placer = _sharded.Placer(loaded, self._items)
        self._finish_values, self._salts = placer.finish, loaded.salts
        self._values = {
            name: _values.decoder(saved.tensors, sharded=functools.partial(placer.value, name))(saved.text)
            for name, saved in loaded.documents.items()
        }
        if missing := _model.stateful_modules(self._model).keys() - self._values.get("modules", {}).keys():
            raise CheckpointError(f"the checkpoint has no extra state for the module {min(missing)!r}")
        self._entries = loaded.resized | self._values.get("state_dict", {})
        _overrides.check_places(self._model, self._entries)
        pairs = zip(_optimizer.listed(self._optimizer), loaded.optimizers, strict=True)
        codes = self._values.pop(_quantized_state.DOCUMENT, {})
        self._installers = []
        for number, (optimizer, state) in enumerate(pairs):
            own = {key.partition("/")[2]: value for key, value in codes.items() if key.startswith(f"{number}/")}
            install = _optimizer.prepare(optimizer, state, self._items, own.get, placer, f"optimizer/{number}")
            self._installers.append(install)

    @_model.collector_paused()
    def install(self) -> None:
        super().install()
        self._finish_values()
        for name, module in _model.stateful_modules(self._model).items():
            module.set_extra_state(self._values["modules"][name])
        _overrides.replay(self._model, self._items, self._entries)
        _origin.restore(self._model, self._values.get("origin", {}))
        for install in self._installers:
            install()
        if self._installers:
            _generators.install(self._values, self._salts)

    def _describe_job(self) -> native.JobState:
        items, resizable = self._items, _overrides.resizable_buffers(self._model)
        tensors = [item.describe(resizable=item.name in resizable) for item in items]
        optimizers = [_optimizer.describe(one, items, with_values=False) for one in _optimizer.listed(self._optimizer)]
        wanted = dict.fromkeys(self.documents, native.Document("", []))
        return native.JobState(tensors, optimizers, wanted, _model.accelerator_of(items))
