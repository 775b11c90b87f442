"""What a program has changed since `protect`, and no state dict holds.

Only changes are kept. All else is left as the program builds it anew, since it may depend on the rank or on the world.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shoal._C import checkpoint as native_checkpoint
from shoal._C import survive as native
from shoal._torch import private
from shoal._torch.dtensors import local_of
from shoal.checkpoint import CheckpointError, _model, _optimizer
from shoal.fsdp._parameters import fsdp_param_of
from shoal.survival._objects import assigned, fresh

# A module's table of parameters or buffers, and a key in it. The tensor that is there may be replaced.
_Slot = tuple[dict[str, Any], str]


def _fingerprint(buffer: torch.Tensor | None) -> object:
    if buffer is None:
        return None
    own = local_of(buffer)
    return own.shape, own.dtype, own.is_meta, native.digest(native_checkpoint.Document("", [own]))


class Changes:
    """Modules' modes and numbers, parameters' flags and dtypes, the optimizers' groups, and non-persistent buffers."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._modules = dict(_model.named_modules(_model.unwrap(model)))
        self._parameters: dict[str, _Slot] = {}
        self._all_buffers: dict[str, _Slot] = {}
        self._buffers: dict[str, _Slot] = {}
        for prefix, module in self._modules.items():
            parameters, buffers = private.parameters(module), private.buffers(module)
            self._parameters |= {prefix + key: (parameters, key) for key in parameters}
            self._all_buffers |= {prefix + key: (buffers, key) for key in buffers}
            self._buffers |= {
                prefix + key: (buffers, key) for key in buffers.keys() & private.transient_buffers(module)
            }
        self._first_flags = self._flags()
        self._first_groups = self._groups()
        # Without those that are known to have changed.
        self._fingerprints = {name: _fingerprint(table[key]) for name, (table, key) in self._buffers.items()}
        self._members: list[list[list[int]]] = []
        self._settings: dict[str, Any] = {}
        # The ids of the modules that were in evaluation mode at the last step. Before the first, any may train so.
        self.evaluating = set(map(id, self._modules.values()))

    def note_step(self) -> None:
        """A save that follows must not take the modes of an evaluation for the training's."""
        for kind, flags in self._flags().items():
            first = self._first_flags[kind]
            self._settings[kind] = {} if flags == first else dict(flags.items() - first.items())
        self.evaluating = {id(module) for module in self._modules.values() if not module.training}
        members = [[list(map(id, group["params"])) for group in each.param_groups] for each in self._optimizers]
        if members != self._members:
            self._members, self._settings["groups"] = members, list(self._changed_groups())

    def values(self) -> dict[str, Any]:
        for name, first in list(self._fingerprints.items()):
            table, key = self._buffers[name]
            if _fingerprint(table.get(key)) != first:
                del self._fingerprints[name]
        changed = ((name, slot) for name, slot in self._buffers.items() if name not in self._fingerprints)
        return self._settings | {"buffers": {name: table.get(key) for name, (table, key) in sorted(changed)}}

    def restore_groups(self, values: Mapping[str, Any]) -> bool:
        """Comes before the optimizers are loaded. Returns whether there were any."""
        for number, index, names, labels in values.get("groups", ()):
            optimizer = self._optimizers[number]
            parameters = [table[key] for table, key in (self._find(self._parameters, name) for name in names)]
            if index == len(optimizer.param_groups):
                optimizer.add_param_group(
                    {"params": list(zip(labels, parameters, strict=True)) if labels else parameters}
                )
            else:
                optimizer.param_groups[index] |= {"params": parameters} | ({"param_names": labels} if labels else {})
        return bool(values.get("groups"))

    def restore(self, values: Mapping[str, Any], device: torch.device) -> None:
        """`device` is for buffers that have none yet."""
        for name, trains in values.get("training", {}).items():
            self._find(self._modules, name).training = trains
        for name, value in values.get("numbers", {}).items():
            key = name.rpartition(".")[2]
            vars(self._find(self._modules, name.removesuffix(key)))[key] = value
        for name, needs in values.get("requires_grad", {}).items():
            table, key = self._find(self._parameters, name)
            table[key].requires_grad_(needs)
        for name, saved in values.get("buffers", {}).items():
            table, key = self._find(self._buffers, name)
            self._fingerprints.pop(name, None)
            if saved is None or table[key] is None or table[key].is_meta:
                table[key] = saved if saved is None else saved.to(device)
            else:
                self.set_buffer(name, saved)
        self.note_step()

    def plain_buffers(self) -> dict[str, torch.Tensor]:
        buffers = ((name, table.get(key)) for name, (table, key) in self._all_buffers.items())
        return {name: each for name, each in buffers if type(each) is torch.Tensor}

    def set_buffer(self, name: str, saved: torch.Tensor) -> None:
        table, key = self._all_buffers[name]
        if (table[key].shape, table[key].dtype) == (saved.shape, saved.dtype):
            table[key].detach().copy_(saved)
        else:
            table[key] = saved.to(table[key].device)

    def restore_dtypes(self, values: Mapping[str, Any]) -> bool:
        """Comes before the weights are loaded. Returns whether there were any."""
        if not (changed := values.get("dtype")):
            return False
        wanted = self._flags()["dtype"] | changed
        # A module comes before its children, which it casts too.
        for name, (table, key) in self._parameters.items():
            if name in wanted and table[key].dtype != wanted[name]:
                self._modules[name.removesuffix(key)].to(wanted[name])
        return True

    def hold(self) -> Callable[[], None]:
        """Returns how to put all of it back as it is now, and the groups' settings too."""
        flags, device = self._flags(), torch.device("cpu")
        buffers = {name: fresh(table.get(key), clones=True) for name, (table, key) in self._buffers.items()}
        fingerprints = {name: _fingerprint(buffer) for name, buffer in buffers.items()}
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        settings = [fresh(_optimizer.settings_in(group), clones=True) for group in groups]

        def put_back() -> None:
            now = {name: _fingerprint(table.get(key)) for name, (table, key) in self._buffers.items()}
            changed = {name: fresh(buffers[name], clones=True) for name in now if now[name] != fingerprints[name]}
            present = self._flags()
            self.restore(
                {kind: dict(flags[kind].items() - present[kind].items()) for kind in flags} | {"buffers": changed},
                device,
            )
            for group, own in zip(groups, settings, strict=True):
                group.update({key: assigned(group.get(key), value) for key, value in own.items()})

        return put_back

    def _flags(self) -> dict[str, dict[str, Any]]:
        slots = self._parameters.items()
        tensors = [(name, tensor) for name, (table, key) in slots if (tensor := table.get(key)) is not None]
        return {
            "training": {name: module.training for name, module in self._modules.items()},
            "numbers": {
                name + key: value
                for name, module in self._modules.items()
                for key, value in vars(module).items()
                if type(value) in (int, float) and key[0] != "_"
            },
            "requires_grad": {name: tensor.requires_grad for name, tensor in tensors},
            "dtype": {
                name: (
                    found.sharded if (found := fsdp_param_of(tensor)) and found.sharded is not None else tensor
                ).dtype
                for name, tensor in tensors
            },
        }

    def _groups(self) -> list[list[list[str | None]]]:
        """The names of the parameters, for each group of each optimizer."""
        names = {id(table.get(key)): name for name, (table, key) in self._parameters.items()}
        return [
            [[names.get(id(each)) for each in group["params"]] for group in optimizer.param_groups]
            for optimizer in self._optimizers
        ]

    def _changed_groups(self) -> Iterator[tuple[int, int, list[str | None], list[str]]]:
        for number, (groups, first) in enumerate(zip(self._groups(), self._first_groups, strict=True)):
            for index, names in enumerate(groups):
                if first[index : index + 1] != [names]:
                    labels = self._optimizers[number].param_groups[index].get("param_names", ())
                    yield number, index, names, list(labels)

    @staticmethod
    def _find(among: Mapping[str, Any], name: str | None) -> Any:
        if name is None or name not in among:
            what = name or "a parameter that it added"
            raise CheckpointError(f"the run had changed {what}, which the model that protect was given lacks")
        return among[name]


def settings_of(optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> dict[str, str]:
    """What the program chose, by name, without what a scheduler moves."""
    found: dict[str, Any] = {}
    for number, optimizer in enumerate(optimizers):
        for index, group in enumerate(optimizer.param_groups):
            settings = _optimizer.settings_in(group)
            if "initial_lr" in settings:
                settings["lr"] = settings.pop("initial_lr")
            place = f"optimizer {number}, " * (len(optimizers) > 1) + f"group {index}"
            found |= {f"{key} of {place}": value for key, value in settings.items()}
    for scheduler in schedulers:
        settings = {key: value for key, value in scheduler.state_dict().items() if key != "last_epoch"}
        found |= {f"{key} of {type(scheduler).__name__}": value for key, value in settings.items()}
    is_setting = (name[0] != "_" and isinstance(value, int | float | str | tuple) for name, value in found.items())
    return {name: repr(value) for (name, value), is_so in zip(found.items(), is_setting, strict=True) if is_so}
