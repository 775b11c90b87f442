"""Views of a unit that answer for FSDP2's private state, which frameworks and pipeline schedules read.

Each attribute is read from the unit, or set there. What a unit has no answer to raises AttributeError, and so does
setting what would have no effect.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shoal._torch import private
from shoal._torch.composable import state_of
from shoal.fsdp._mesh import Groups
from shoal.fsdp._model import model_of
from shoal.fsdp._unit import Unit


def _lacks(name: str) -> NoReturn:
    raise AttributeError(f"shoal: this needs {name} of FSDP2's private state, which a module sharded by Shoal lacks")


class _View:
    """It passes for torch's class in `isinstance`, but inherits none of its methods, which would drive FSDP2."""

    __slots__ = ("__weakref__", "_unit")

    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    def __getattr__(self, name: str) -> Any:
        _lacks(name)

    def __deepcopy__(self, memo: object) -> _View:
        return self  # The copy of a module gets its own when it is sharded.

    @property
    def _module(self) -> Any:
        return self._unit.modules[0]

    @property
    def _training_state(self) -> Any:
        if private.current_graph_task_id() != -1 and self._unit.core.is_running():
            return private.TrainingState.PRE_BACKWARD
        return private.TrainingState.FORWARD if self._unit.open_calls else private.TrainingState.IDLE

    @_training_state.setter
    def _training_state(self, state: Any) -> None:
        """FSDP2 stays in a pass that raised until it is told otherwise. A unit has left it already."""
        if state is not self._training_state:
            raise AttributeError(f"shoal: {self._unit.name} is in {self._training_state}, which only a pass changes")


class Context(NamedTuple):
    all_states: list[Any]


class State(_View):
    """`FSDPState`."""

    __slots__ = ()
    _modules_to_run_forward: frozenset[nn.Module] = frozenset()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return cast(type, private.ReplicateState if self._unit.settings.replicated else private.FSDPState)

    @property
    def _modules(self) -> tuple[nn.Module, ...]:
        return tuple(self._unit.modules)

    @property
    def _device(self) -> torch.device:
        return self._unit.groups.device

    @property
    def _mp_policy(self) -> Any:
        return self._unit.settings.mp_policy

    @property
    def _is_root(self) -> bool | None:
        """None before the first pass."""
        model = model_of(self._unit)
        return self._unit is model.units[0] if model.core.is_started() else None

    @property
    def _state_ctx(self) -> Context:
        units = () if self._is_root is None else model_of(self._unit).units
        return Context([state_of(each.modules[0]) for each in units])

    @property
    def _comm_ctx(self) -> object:
        """Only its identity is read."""
        return self._unit.model

    @property
    def _auto_reshard_after_forward(self) -> bool:
        return self._unit.core.controls.reshard_after_forward is None

    @_auto_reshard_after_forward.setter
    def _auto_reshard_after_forward(self, automatic: bool) -> None:
        self._unit.core.controls.reshard_after_forward = None if automatic else _reshards(self._unit)

    @property
    def _fsdp_param_groups(self) -> list[ParamGroup]:
        """One for each mesh that has parameters."""
        used = {(each.placing.groups.shard, each.placing.groups.replicas) for each in self._unit.parameters}
        return [ParamGroup(self._unit, groups) for key, groups in self._unit.comms.meshes.items() if key in used]

    @property
    def _fsdp_param_group(self) -> ParamGroup | None:
        if len(groups := self._fsdp_param_groups) > 1:
            raise AssertionError(f"shoal: {self._unit.name} has several meshes. Read _fsdp_param_groups.")
        return groups[0] if groups else None

    def _lazy_init(self) -> None:
        model_of(self._unit).start()

    def _root_post_backward_final_callback(self) -> None:
        self._module.finalize_backward()


def _reshards(unit: Unit) -> bool:
    """Until the first pass any unit may turn out not to be the root."""
    if not model_of(unit).core.is_started():
        return unit.core.controls.reshard_after_forward is not False
    return unit.core.reshards_after_forward()


def _control(name: str) -> Any:
    return property(
        lambda self: getattr(self._unit.core.controls, name),
        lambda self, value: setattr(self._unit.core.controls, name, value),
    )


class ParamGroup(_View):
    """`FSDPParamGroup`."""

    __slots__ = ("_groups",)

    all_reduce_grads = _control("requires_all_reduce")
    force_sum_reduction_for_comms = _control("force_sum_reduction")
    gradient_divide_factor = _control("gradient_divide_factor")
    reduce_grads = _control("requires_gradient_sync")
    reshard_after_backward = _control("reshard_after_backward")
    unshard_async_op = _control("unshard_in_current_stream")
    unshard_in_backward = _control("unshard_in_backward")

    def __init__(self, unit: Unit, groups: Groups) -> None:
        super().__init__(unit)
        self._groups = groups

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return cast(type, private.FSDPParamGroup)

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        return tuple(self._unit.modules)

    @property
    def device(self) -> torch.device:
        return self._groups.device

    @property
    def mp_policy(self) -> Any:
        return self._unit.settings.mp_policy

    @property
    def offload_policy(self) -> Any:
        return self._unit.settings.offload_policy

    @property
    def mesh_info(self) -> Any:
        mesh = self._groups.mesh
        if self._groups.shard is None:
            return private.DDPMeshInfo(
                mesh if mesh.ndim == 1 else self._mesh_of(self._groups.replicas), replicate_mesh_dim=0
            )
        return private.FSDPMeshInfo(mesh, 0) if mesh.ndim == 1 else private.HSDPMeshInfo(mesh, 1, replicate_mesh_dim=0)

    @property
    def post_forward_mesh_info(self) -> Any:
        """The ranks that the weights are sharded over between forward and backward. None if they are kept."""
        if self._groups.shard is None or not _reshards(self._unit):
            return None
        return (
            self.mesh_info
            if self._groups.reshard is None
            else private.FSDPMeshInfo(self._mesh_of(self._groups.reshard), 0)
        )

    @post_forward_mesh_info.setter
    def post_forward_mesh_info(self, info: Any) -> None:
        if info is not None and info.shard_mesh_size not in (self._groups.shard_size, self._unit.settings.reshard_size):
            raise AttributeError("shoal: a group size for reshard_after_forward can only be given to fully_shard")
        self._unit.core.controls.reshard_after_forward = info is not None

    @property
    def _all_reduce_hook(self) -> Callable[[torch.Tensor], None] | None:
        return self._unit.comms.all_reduce_hook

    @_all_reduce_hook.setter
    def _all_reduce_hook(self, hook: Callable[[torch.Tensor], None]) -> None:
        self._module.set_all_reduce_hook(hook)

    def post_backward(self) -> None:
        """The engine reduces all units that owe gradients at once."""
        self._module.finalize_backward()

    def _mesh_of(self, group: Any) -> DeviceMesh:
        return DeviceMesh.from_group(group, self._groups.mesh.device_type)
